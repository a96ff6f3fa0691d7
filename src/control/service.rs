//! `ctxpool.v1.Control`.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::{mpsc, oneshot};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status};

use super::operations::{Call, Operations, spawn};
use super::proto::v1::control_server::Control;
use super::proto::v1::{self, checkpoint_response, restore_response};
use crate::checkpoint::{CheckpointOptions, RestoreOptions, SuspendLevel, SuspendOptions};

const PROGRESS_PERIOD: Duration = Duration::from_millis(50);

type Events<T> = ReceiverStream<Result<T, Status>>;

#[tonic::async_trait]
impl Control for Arc<Operations> {
    type CheckpointStream = Events<v1::CheckpointResponse>;
    type RestoreStream = Events<v1::RestoreResponse>;

    async fn status(&self, _: Request<v1::StatusRequest>) -> Result<Response<v1::StatusResponse>, Status> {
        // The holders' names come from the JVM, which may be at a safepoint.
        let (this, turn) = (self.clone(), self.reporting.clone().lock_owned().await);
        let (send, answer) = oneshot::channel();
        spawn(move || {
            let _turn = turn;
            let _ = send.send(super::status::gather(&this));
        })?;
        answer.await.map_err(|_| Status::internal("gathering the status has failed"))?.map(Response::new)
    }

    async fn checkpoint(
        &self,
        request: Request<v1::CheckpointRequest>,
    ) -> Result<Response<Self::CheckpointStream>, Status> {
        use checkpoint_response::Event;
        let request = request.into_inner();
        let mut options = CheckpointOptions::new().overwrite(request.overwrite).keep(request.keep);
        options.control.timeout = request.cut_timeout_ms.map(Duration::from_millis);
        options.retain = request.retain.map(|generations| generations as usize);
        let call =
            Operations::checkpoint(self, request.directory, request.scope, request.continuing, options)?;
        Ok(report(call, |step| {
            let event = match step {
                Update::Moving(progress) => Event::Progress(progress),
                Update::Done(saved) => Event::Result(v1::CheckpointResult {
                    generation: saved.generation,
                    path: saved.path.display().to_string(),
                    buffers: saved.buffers as u64,
                    bytes: saved.bytes,
                    bytes_written: saved.bytes_written,
                    stall_ms: millis(saved.stall),
                    elapsed_ms: millis(saved.elapsed),
                }),
            };
            v1::CheckpointResponse { event: Some(event) }
        }))
    }

    async fn restore(
        &self,
        request: Request<v1::RestoreRequest>,
    ) -> Result<Response<Self::RestoreStream>, Status> {
        use restore_response::Event;
        let request = request.into_inner();
        let mut options = RestoreOptions { generation: request.generation, ..RestoreOptions::new() };
        options.control.timeout = request.cut_timeout_ms.map(Duration::from_millis);
        let call = Operations::restore(self, request.directory, request.scope, options)?;
        Ok(report(call, |step| {
            let event = match step {
                Update::Moving(progress) => Event::Progress(progress),
                Update::Done(restored) => Event::Result(v1::RestoreResult {
                    generation: restored.generation,
                    buffers: restored.buffers as u64,
                    bytes: restored.bytes,
                    copy_ms: millis(restored.copy_time),
                    replay_ms: millis(restored.replay_time),
                    relocated: restored.relocated.len() as u64,
                }),
            };
            v1::RestoreResponse { event: Some(event) }
        }))
    }

    async fn suspend(
        &self,
        request: Request<v1::SuspendRequest>,
    ) -> Result<Response<v1::SuspendResponse>, Status> {
        let (started, request) = (Instant::now(), request.into_inner());
        let level = match v1::SuspendLevel::try_from(request.level) {
            Ok(v1::SuspendLevel::Unspecified | v1::SuspendLevel::Memory) => SuspendLevel::Memory,
            Ok(v1::SuspendLevel::Full) => SuspendLevel::Full,
            Err(_) => {
                return Err(Status::invalid_argument(format!("{} is not a suspend level", request.level)));
            }
        };
        let mut options = SuspendOptions::new().resume_on_demand(request.resume_on_demand);
        options.control.timeout = request.cut_timeout_ms.map(Duration::from_millis);
        Operations::suspend(self, level, options)?.outcome().await?;
        Ok(Response::new(v1::SuspendResponse { elapsed_ms: millis(started.elapsed()) }))
    }

    async fn resume(&self, _: Request<v1::ResumeRequest>) -> Result<Response<v1::ResumeResponse>, Status> {
        let started = Instant::now();
        let was_suspended = Operations::resume(self)?.outcome().await?;
        Ok(Response::new(v1::ResumeResponse { was_suspended, elapsed_ms: millis(started.elapsed()) }))
    }
}

enum Update<T> {
    Moving(v1::Progress),
    Done(T),
}

/// Streams a call's progress and then its outcome. A client that reads slowly misses progress, and holds up
/// nothing.
fn report<T: Send + 'static, M: Send + 'static>(
    mut call: Call<T>,
    message: fn(Update<T>) -> M,
) -> Response<Events<M>> {
    let (events, stream) = mpsc::channel(2);
    tokio::spawn(async move {
        let mut told = v1::Progress::default();
        loop {
            let outcome = tokio::select! {
                () = events.closed() => return,
                outcome = tokio::time::timeout(PROGRESS_PERIOD, call.outcome()) => outcome.ok(),
            };
            let progress = call.progress();
            if std::mem::replace(&mut told, progress) != progress {
                let _ = events.try_send(Ok(message(Update::Moving(progress))));
            }
            if let Some(outcome) = outcome {
                let _ = events.send(outcome.map(Update::Done).map(message)).await;
                return;
            }
        }
    });
    Response::new(ReceiverStream::new(stream))
}

fn millis(duration: Duration) -> f64 {
    duration.as_micros() as f64 / 1000.0
}
