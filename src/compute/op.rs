//! The calls that only enqueue, as values, so that one definition serves a context and a recording.

use std::borrow::Cow;

use super::Launch;
use crate::backend::{Activation, Gemm, MapFloats, RawStream, Span, Transfer, VectorOp};
use crate::context::Submit;
use crate::dtype::DType;
use crate::error::{Error, Result, ensure};
use crate::memory::{Buffer, Heap, Use};

/// Its shapes and types have been checked. Each address in it lies in one of the buffers that it comes with.
#[derive(Clone)]
pub(crate) enum Op<'a> {
    Gemm(Gemm),
    /// Not one that gives a number.
    Vector {
        op: VectorOp,
        dtype: DType,
        x: u64,
        elements: u64,
    },
    Map(MapFloats),
    /// What is left of a fused product whose inputs cannot matter.
    ScaleAndMap(f64, MapFloats),
    Copy(Transfer),
    Zero(Span),
    Launch(Cow<'a, Launch>),
}

/// Where calls go: to a context, or into a recording.
pub(crate) trait Target: Sync {
    fn take(&self, uses: &[Use<'_>], op: Op<'_>) -> Result<()>;
    /// For a `call` that waits for its answer.
    fn context(&self, call: &str) -> Result<&dyn Submit>;
}

impl<T: Submit> Target for T {
    fn take(&self, uses: &[Use<'_>], op: Op<'_>) -> Result<()> {
        self.run(&mut |work| {
            let workspace = work.scratch(op.prepare(work.heap())?)?;
            work.submit(uses, |stream| op.enqueue(work.heap(), stream, workspace, &|address| address))
        })
    }

    fn context(&self, _: &str) -> Result<&dyn Submit> {
        Ok(self)
    }
}

impl Op<'_> {
    /// A copy within one device, which converts between F32, F16 and BF16.
    pub fn copy(from: &Buffer, to: &Buffer) -> Result<Op<'static>> {
        let (source, target, types) = (from.span(), to.span(), [from.dtype(), to.dtype()]);
        ensure!(
            from.elements() == to.elements()
                && (types[0] == types[1] || types.iter().all(|it| it.converts())),
            InvalidArgument,
            "cannot copy {from} to {to}: they need the same type and number of elements, though F32, F16 and BF16 \
             convert"
        );
        ensure!(!source.overlaps(target), InvalidArgument, "cannot copy {from} to {to}: they overlap");
        let (elements, from, to) = (from.elements(), source.address, target.address);
        Ok(match types[0] == types[1] {
            true => Op::Copy(Transfer { from, to, bytes: source.bytes }),
            false => Op::Map(MapFloats {
                from,
                to,
                types,
                elements,
                bias: 0,
                columns: 0,
                activation: Activation::None,
            }),
        })
    }

    pub fn scale(alpha: f64, dtype: DType, x: Span) -> Op<'static> {
        match alpha == 0.0 {
            true => Op::Zero(x),
            false => Op::Vector {
                op: VectorOp::Scale { alpha },
                dtype,
                x: x.address,
                elements: x.bytes / dtype.size(),
            },
        }
    }

    pub fn into_owned(self) -> Op<'static> {
        match self {
            Op::Gemm(gemm) => Op::Gemm(gemm),
            Op::Vector { op, dtype, x, elements } => Op::Vector { op, dtype, x, elements },
            Op::Map(job) => Op::Map(job),
            Op::ScaleAndMap(beta, job) => Op::ScaleAndMap(beta, job),
            Op::Copy(copy) => Op::Copy(copy),
            Op::Zero(span) => Op::Zero(span),
            Op::Launch(launch) => Op::Launch(Cow::Owned(launch.into_owned())),
        }
    }

    pub fn takes_a_handle(&self) -> bool {
        matches!(self, Op::Vector { .. }) || matches!(self, Op::Gemm(gemm) if gemm.is_large())
    }

    /// Makes the checks that need the open device, and returns the workspace that it wants there.
    pub fn prepare(&self, heap: &Heap) -> Result<u64> {
        match self {
            Op::Gemm(gemm) => heap.driver().gemm_workspace(heap.index, gemm),
            Op::Launch(launch) => launch.check_on(heap).map(|()| 0),
            _ => Ok(0),
        }
    }

    /// Enqueues it, with each of its buffers' addresses put through `at`.
    pub fn enqueue(
        &self,
        heap: &Heap,
        stream: RawStream,
        workspace: Span,
        at: &dyn Fn(u64) -> u64,
    ) -> Result<()> {
        let driver = heap.driver();
        match *self {
            Op::Vector { elements: 0, .. }
            | Op::Map(MapFloats { elements: 0, .. })
            | Op::Copy(Transfer { bytes: 0, .. })
            | Op::Zero(Span { bytes: 0, .. }) => Ok(()),
            Op::Gemm(gemm) => driver.gemm(stream, &gemm.moved(at), workspace),
            Op::Vector { mut op, dtype, x, elements } => {
                if let VectorOp::Axpy { y, .. } = &mut op {
                    *y = at(*y);
                }
                driver.vector(stream, op, dtype, at(x), elements)
            }
            Op::Map(job) => driver.map_floats(
                stream,
                &MapFloats { from: at(job.from), to: at(job.to), bias: at(job.bias), ..job },
            ),
            Op::ScaleAndMap(beta, job) => {
                let c = Span { address: job.to, bytes: job.elements * job.types[1].size() };
                Op::scale(beta, job.types[1], c).enqueue(heap, stream, workspace, at)?;
                Op::Map(job).enqueue(heap, stream, workspace, at).map_err(Error::midway)
            }
            Op::Copy(copy) => driver.copy(stream, Transfer { from: at(copy.from), to: at(copy.to), ..copy }),
            Op::Zero(span) => driver.zero(stream, Span { address: at(span.address), ..span }),
            Op::Launch(ref launch) => launch.enqueue(heap, stream, at),
        }
    }
}
