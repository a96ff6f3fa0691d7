//! `NativeCompute`: BLAS, solvers, kernels and interop.

use std::sync::Arc;

use jni::sys::jvalue;

use super::buffer::BUFFERS;
use super::convert::count;
use super::env::Object;
use super::handles::{Table, input_by_handle};
use super::pool::context;
use super::recording::RECORDERS;
use super::runtime::Hosted;
use crate::backend::Activation;
use crate::compute::{Blas, GemmOptions, Handles, KernelSource, Launch, Target};
use crate::error::{Result, err};
use crate::memory::Buffer;

/// The handles of the interop blocks that are running.
static BLOCKS: Table<Arc<Handles>> = Table::new("the interop block");

input_by_handle!(Arc<Handles>, BLOCKS);

/// `flags` has the bits that `GemmOptions` in Java gives it.
fn options(flags: i32, alpha: f64, beta: f64) -> GemmOptions {
    let activation = [Activation::None, Activation::Relu, Activation::Gelu][flags as usize >> 3];
    let options = GemmOptions::new().alpha(alpha).beta(beta).activation(activation);
    options.transpose_a(flags & 1 != 0).transpose_b(flags & 2 != 0).tf32(flags & 4 != 0)
}

/// A pool's context, or with no pool a recorder.
fn on_target<T>(pool: u64, token: u64, call: impl FnOnce(&dyn Target) -> Result<T>) -> Result<T> {
    if pool == 0 { call(&*RECORDERS.get(token)?) } else { call(&context(pool, token)?) }
}

/// Adds arguments as `Launch` in Java lists them: a letter for the kind, then the value.
fn with_arguments(mut launch: Launch, arguments: &[i64], mut structures: &[u8]) -> Result<Launch> {
    for &[kind, value] in arguments.as_chunks().0 {
        launch = match kind as u8 {
            b'r' => launch.reads(&BUFFERS.get(value as u64)?),
            b'w' => launch.writes(&BUFFERS.get(value as u64)?),
            b'B' => launch.value(value as i8),
            b'S' => launch.value(value as i16),
            b'I' => launch.value(value as i32),
            b'J' => launch.value(value),
            b'F' => launch.value(f32::from_bits(value as u32)),
            b'D' => launch.value(f64::from_bits(value as u64)),
            _ => launch.bytes(
                structures
                    .split_off(..value as usize)
                    .ok_or_else(|| err!(Internal, "a structure is cut short"))?,
            ),
        };
    }
    Ok(launch)
}

pub(super) fn buffers(handles: &[i64]) -> Result<Vec<Buffer>> {
    handles.iter().map(|&handle| BUFFERS.get(handle as u64)).collect()
}

natives! { NativeCompute;
    gated fn gemm(pool: u64, token: u64, a: Buffer, b: Buffer, c: Buffer, bias: u64, flags: i32, alpha: f64, beta: f64) {
        let bias = (bias != 0).then(|| BUFFERS.get(bias)).transpose()?;
        on_target(pool, token, |target| Blas(target).product([&a, &b, &c], bias.as_ref(), &options(flags, alpha, beta)))
    }

    gated fn gemv(pool: u64, token: u64, a: Buffer, x: Buffer, y: Buffer, flags: i32, alpha: f64, beta: f64) {
        on_target(pool, token, |target| Blas(target).gemv_with(&a, &x, &y, &options(flags, alpha, beta)))
    }

    gated fn axpy(pool: u64, token: u64, alpha: f64, x: Buffer, y: Buffer) {
        on_target(pool, token, |target| Blas(target).axpy(alpha, &x, &y))
    }

    gated fn scal(pool: u64, token: u64, alpha: f64, x: Buffer) {
        on_target(pool, token, |target| Blas(target).scal(alpha, &x))
    }

    /// Gives the bits of a `double`, as does `nrm2`.
    gated fn dot(pool: u64, token: u64, x: Buffer, y: Buffer) -> u64 {
        on_target(pool, token, |target| Blas(target).dot(&x, &y).map(f64::to_bits))
    }

    gated fn nrm2(pool: u64, token: u64, x: Buffer) -> u64 {
        on_target(pool, token, |target| Blas(target).nrm2(&x).map(f64::to_bits))
    }

    gated fn cholesky(pool: u64, token: u64, a: Buffer, l: Buffer) {
        context(pool, token)?.solver().cholesky(&a, &l)
    }

    gated fn choleskySolve(pool: u64, token: u64, l: Buffer, b: Buffer, x: Buffer) {
        context(pool, token)?.solver().cholesky_solve(&l, &b, &x)
    }

    gated fn lu(pool: u64, token: u64, a: Buffer, lu: Buffer, pivots: Buffer) {
        context(pool, token)?.solver().lu(&a, &lu, &pivots)
    }

    gated fn luSolve(pool: u64, token: u64, lu: Buffer, pivots: Buffer, b: Buffer, x: Buffer) {
        context(pool, token)?.solver().lu_solve(&lu, &pivots, &b, &x)
    }

    gated fn solve(pool: u64, token: u64, a: Buffer, b: Buffer, x: Buffer) {
        context(pool, token)?.solver().solve(&a, &b, &x)
    }

    gated fn leastSquares(pool: u64, token: u64, a: Buffer, b: Buffer, x: Buffer) {
        context(pool, token)?.solver().least_squares(&a, &b, &x)
    }

    gated fn svd(pool: u64, token: u64, a: Buffer, u: Buffer, s: Buffer, vt: Buffer) {
        context(pool, token)?.solver().svd(&a, &u, &s, &vt)
    }

    gated fn singularValues(pool: u64, token: u64, a: Buffer, s: Buffer) {
        context(pool, token)?.solver().singular_values(&a, &s)
    }

    gated fn symmetricEigen(pool: u64, token: u64, a: Buffer, values: Buffer, vectors: Buffer) {
        context(pool, token)?.solver().symmetric_eigen(&a, &values, &vectors)
    }

    gated fn symmetricEigenvalues(pool: u64, token: u64, a: Buffer, values: Buffer) {
        context(pool, token)?.solver().symmetric_eigenvalues(&a, &values)
    }

    gated fn loadKernel(hosted: Arc<Hosted>, name: String, ptx: bool, text: String) {
        let source = if ptx { KernelSource::Ptx(text) } else { KernelSource::Cuda(text) };
        hosted.runtime.load_kernel(&name, source).map(drop)
    }

    plain fn checkKernel(hosted: Arc<Hosted>, name: String) {
        hosted.runtime.kernel(&name).map(drop)
    }

    /// `geometry` is the grid, the block and the bytes of shared memory.
    gated fn launch(
        pool: u64,
        token: u64,
        hosted: Arc<Hosted>,
        name: String,
        geometry: Vec<i32>,
        arguments: Vec<i64>,
        structures: Vec<u8>,
    ) {
        let size = |at: usize| count("the size of a grid, a block or its shared memory", geometry[at]).map(|size| size as u32);
        let (grid, block) = ([size(0)?, size(1)?, size(2)?], [size(3)?, size(4)?, size(5)?]);
        let kernel = hosted.runtime.kernel(&name)?;
        // SAFETY: Java's `Launch` leaves a kernel's accesses to its author, as this does.
        let launch = unsafe { Launch::new(&kernel, grid, block) }.shared_bytes(size(6)?);
        on_target(pool, token, |target| with_arguments(launch, &arguments, &structures)?.run(target))
    }

    /// Calls back from inside, since a virtual thread keeps its carrier, and so the CUDA context, only there.
    gated fn interop[env](pool: u64, token: u64, reads: Vec<i64>, writes: Vec<i64>, block: Object) {
        let (reads, writes) = (buffers(&reads)?, buffers(&writes)?);
        let [reads, writes] = [&reads, &writes].map(|buffers| buffers.iter().collect::<Vec<_>>());
        context(pool, token)?.interop(&reads, &writes, |lent| {
            let handle = BLOCKS.insert(lent.handles().clone());
            let arguments = [handle, lent.stream_handle()].map(|value| jvalue { j: value as i64 });
            let outcome = env.call(block, c"enter", c"(JJ)Ljava/lang/Object;", &arguments);
            BLOCKS.remove(handle);
            outcome.map(drop)
        })
    }

    gated fn startWriting(handles: Arc<Handles>, written: Vec<i64>) {
        handles.start_writing(&buffers(&written)?.iter().collect::<Vec<_>>())
    }

    plain fn cublasHandle(handles: Arc<Handles>) -> u64 {
        handles.get(crate::backend::Library::Cublas)
    }

    plain fn cusolverHandle(handles: Arc<Handles>) -> u64 {
        handles.get(crate::backend::Library::Cusolver)
    }
}
