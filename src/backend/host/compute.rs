//! The host's maths, each call a job on its stream. It has no way to run GPU code.

use super::{Host, blas, solver};
use crate::backend::*;
use crate::dtype::DType;
use crate::error::{Error, Result, err};

fn no_kernels() -> Error {
    err!(Unsupported, "the host back end cannot run CUDA kernels: they need the CUDA back end and a GPU")
}

impl Compute for Host {
    fn gemm_workspace(&self, device: usize, _: &Gemm) -> Result<u64> {
        self.usable(device).map(|()| 0)
    }

    fn gemm(&self, stream: RawStream, &gemm: &Gemm, _: Span) -> Result<()> {
        for operand in [gemm.a, gemm.b, gemm.c] {
            self.memory
                .check_reachable(self.card(stream.device), Span { address: operand.address, bytes: 1 })?;
        }
        // SAFETY: by the driver's contract the memory stays mapped until the stream has passed this job.
        self.enqueue(stream, move || unsafe { blas::gemm(&gemm) })
    }

    fn map_floats(&self, stream: RawStream, &job: &MapFloats) -> Result<()> {
        // SAFETY: as in `gemm`.
        self.enqueue(stream, move || unsafe { blas::map_floats(&job) })
    }

    fn vector(&self, stream: RawStream, op: VectorOp, dtype: DType, x: u64, elements: u64) -> Result<()> {
        // SAFETY: as in `gemm`.
        self.enqueue(stream, move || unsafe { blas::vector(op, dtype, x, elements as usize) })
    }

    fn rearrange(&self, stream: RawStream, &job: &Rearrange) -> Result<()> {
        // SAFETY: as in `gemm`.
        self.enqueue(stream, move || unsafe { blas::rearrange(&job) })
    }

    fn solver_workspace(&self, stream: RawStream, _: &Routine) -> Result<u64> {
        self.usable(stream.device).map(|()| 0)
    }

    fn solve(&self, stream: RawStream, &routine: &Routine, _: Span) -> Result<()> {
        // SAFETY: as in `gemm`.
        self.enqueue(stream, move || unsafe { solver::solve(&routine) })
    }

    fn compile(&self, _: usize, _: &str, _: &str) -> Result<KernelImage> {
        Err(no_kernels())
    }

    fn load_kernel(&self, _: usize, _: &KernelImage, _: &str) -> Result<RawKernel> {
        Err(no_kernels())
    }

    fn launch(&self, _: RawStream, _: RawKernel, _: &Geometry, _: &[&[u8]]) -> Result<()> {
        Err(no_kernels())
    }

    fn lend_handle(&self, _: RawStream, _: Library) -> Result<u64> {
        Err(err!(Unsupported, "the host back end has no cuBLAS or cuSOLVER handles: they need a GPU"))
    }

    fn return_handle(&self, _: RawStream, _: Library, _: u64) {}
}
