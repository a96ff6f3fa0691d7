//! `cedanagpu.CedanaGPU`. Its clients read a reason only from a status, so `success` is never false.

use std::sync::Arc;

use tonic::{Request, Response, Status};

use super::operations::Operations;
use super::proto::cedana::cedana_gpu_server::CedanaGpu;
use super::proto::cedana::*;
use crate::checkpoint::{CheckpointOptions, RestoreOptions};
use crate::store::directory::MANIFEST;

#[tonic::async_trait]
impl CedanaGpu for Arc<Operations> {
    async fn checkpoint(
        &self,
        request: Request<CheckpointRequest>,
    ) -> Result<Response<CheckpointResponse>, Status> {
        let directory = request.into_inner().directory;
        let mut call =
            Operations::checkpoint(self, directory, String::new(), false, CheckpointOptions::new())?;
        let path = call.outcome().await?.path;
        Ok(Response::new(CheckpointResponse {
            success: true,
            mem_path: path.display().to_string(),
            // A URL is no absolute path, and has no manifest of that name.
            ckpt_path: if path.is_absolute() { path.join(MANIFEST) } else { path }.display().to_string(),
        }))
    }

    async fn restore(&self, request: Request<RestoreRequest>) -> Result<Response<RestoreResponse>, Status> {
        let directory = request.into_inner().directory;
        let mut call = Operations::restore(self, directory, String::new(), RestoreOptions::new())?;
        let restored = call.outcome().await?;
        let stats = GpuRestoreStats {
            copy_mem_time: restored.copy_time.as_millis() as i64,
            replay_calls_time: restored.replay_time.as_millis() as i64,
        };
        Ok(Response::new(RestoreResponse { success: true, gpu_restore_stats: Some(stats) }))
    }

    async fn startup_poll(
        &self,
        _: Request<StartupPollRequest>,
    ) -> Result<Response<StartupPollResponse>, Status> {
        self.health().map(|_| Response::new(StartupPollResponse { success: true }))
    }

    async fn health_check(
        &self,
        _: Request<HealthCheckRequest>,
    ) -> Result<Response<HealthCheckResponse>, Status> {
        let health = self.health()?;
        if let Some(problem) = health.problem() {
            return Err(Status::internal(problem));
        }
        Ok(Response::new(HealthCheckResponse {
            success: true,
            version: health.version.into(),
            device_count: health.devices.len() as i32,
            available_cudaap_is: Some(AvailableCudaapIs {
                cu_dnn_version: health.cudnn.number as i32,
                cu_blas_version: health.cublas.number as i32,
                nccl_version: health.nccl.number as i32,
                driver_version: health.driver.number as i32,
                runtime_version: health.cuda_runtime.number as i32,
            }),
        }))
    }
}
