//! BLAS, solvers, kernels and interop: everything that a context computes.
//!
//! The checks, and the translation from row-major, are here rather than in the back ends, so that both refuse
//! the same things and most of the logic is tested without a GPU.

mod blas;
mod interop;
mod kernel;
#[allow(unsafe_code)]
mod launch;
mod op;
mod ptx;
mod recording;
mod solver;
mod steps;

pub use blas::{Blas, GemmOptions};
#[cfg(feature = "jvm")]
pub(crate) use interop::Handles;
pub use interop::Interop;
pub(crate) use interop::interop;
pub(crate) use kernel::Kernels;
pub use kernel::{Kernel, KernelSource};
pub use launch::Launch;
pub(crate) use op::{Op, Target};
pub use recording::{Recorder, Recording};
pub use solver::Solver;

use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::memory::Buffer;

/// A buffer with the name that the call's documentation gives it.
type Named<'a> = (&'static str, &'a Buffer);

const FLOATS: &[DType] = &[DType::F32, DType::F64, DType::F16, DType::BF16];
const WIDE_FLOATS: &[DType] = &[DType::F32, DType::F64];

/// The type that all the buffers must share.
fn common_type(call: &str, allowed: &[DType], buffers: &[Named<'_>]) -> Result<DType> {
    let (first_name, first) = buffers[0];
    ensure!(
        allowed.contains(&first.dtype()),
        InvalidArgument,
        "{call} takes one of the types {allowed:?}, but {first_name} is {first}"
    );
    for &(name, buffer) in &buffers[1..] {
        ensure!(
            buffer.dtype() == first.dtype(),
            InvalidArgument,
            "{call} needs one type throughout, but {first_name} is {first} and {name} is {buffer}"
        );
    }
    Ok(first.dtype())
}

fn check_shape(call: &str, (name, buffer): Named<'_>, shape: &[u64]) -> Result<()> {
    ensure!(
        buffer.shape() == shape,
        InvalidArgument,
        "{call} needs {name} to have the shape {shape:?}, not {buffer}"
    );
    Ok(())
}

fn check_apart(call: &str, (name, output): Named<'_>, others: &[Named<'_>]) -> Result<()> {
    for &(other_name, other) in others {
        ensure!(
            !(output.shares_memory_with(other) && output.span().overlaps(other.span())),
            InvalidArgument,
            "{call} writes {name}, which overlaps {other_name}, {other}; give it a buffer of its own"
        );
    }
    Ok(())
}

fn matrix(call: &str, (name, buffer): Named<'_>) -> Result<(u64, u64)> {
    ensure!(buffer.shape().len() == 2, InvalidArgument, "{call} needs {name} to be a matrix, not {buffer}");
    Ok((buffer.shape()[0], buffer.shape()[1]))
}

/// A little-endian F32 or F64.
fn float_from(bytes: &[u8]) -> f64 {
    match bytes.len() {
        8 => bytemuck::pod_read_unaligned(bytes),
        _ => bytemuck::pod_read_unaligned::<f32>(bytes).into(),
    }
}
