//! The half of the driver that computes, and the descriptions that it takes.

use super::{RawStream, Span};
use crate::dtype::DType;
use crate::error::Result;

/// Maths and kernels, under the contract of [`Driver`](super::Driver).
///
/// The caller has checked types and shapes. No size is zero, every matrix dimension and stride fits an
/// `i32`, and no output overlaps an input. A description always gives the same bits on the same kind of
/// device with the same libraries: nothing is chosen by timing.
pub(crate) trait Compute {
    /// The workspace with which this product runs fastest. Often 0.
    fn gemm_workspace(&self, device: usize, gemm: &Gemm) -> Result<u64>;
    /// Multiplies. `workspace` is aligned to 256 and serves only this stream; it may be empty.
    fn gemm(&self, stream: RawStream, gemm: &Gemm, workspace: Span) -> Result<()>;
    /// Works on `elements` values from `x` on.
    fn vector(&self, stream: RawStream, op: VectorOp, dtype: DType, x: u64, elements: u64) -> Result<()>;
    /// Converts floats, with a bias and an activation on the way.
    fn map_floats(&self, stream: RawStream, job: &MapFloats) -> Result<()>;
    /// Copies a matrix into or out of the form that a [`Routine`] takes.
    fn rearrange(&self, stream: RawStream, job: &Rearrange) -> Result<()>;
    /// The workspace that a routine needs. Ignores its addresses.
    fn solver_workspace(&self, stream: RawStream, routine: &Routine) -> Result<u64>;
    /// Runs a routine, and may wait for it.
    fn solve(&self, stream: RawStream, routine: &Routine, workspace: Span) -> Result<()>;

    /// Compiles CUDA C for a device, which need not be open.
    fn compile(&self, device: usize, name: &str, source: &str) -> Result<KernelImage>;
    /// Loads a kernel, which stays until the device is closed.
    fn load_kernel(&self, device: usize, image: &KernelImage, name: &str) -> Result<RawKernel>;
    /// Launches a kernel of the stream's device, with the bytes of each of its parameters.
    fn launch(&self, stream: RawStream, kernel: RawKernel, shape: &Geometry, values: &[&[u8]]) -> Result<()>;

    /// Makes a graph of what `enqueue` puts on the stream that it is given, and runs none of it. That may be copies,
    /// zeros and any of the above but solvers, reductions and [large](Gemm::is_large) products. `None` means not now.
    fn capture(&self, _device: usize, _enqueue: Enqueue<'_>) -> Result<Option<RawGraph>> {
        Ok(None)
    }
    /// Enqueues a graph of the stream's device. Its launches run one after another, whatever their streams.
    fn launch_graph(&self, _stream: RawStream, _graph: RawGraph) -> Result<()> {
        unreachable!("this back end makes no graphs")
    }
    /// Destroys a graph, once its launches have finished. Does not wait for them.
    fn destroy_graph(&self, _device: usize, _graph: RawGraph) {}

    /// Takes a handle off the pool, set to this stream, for the application's own code.
    fn lend_handle(&self, stream: RawStream, library: Library) -> Result<u64>;
    /// Resets a lent handle's modes and puts it back.
    fn return_handle(&self, stream: RawStream, library: Library, handle: u64);
}

pub(crate) type Enqueue<'a> = &'a dyn Fn(RawStream) -> Result<()>;

/// On CUDA, a `CUgraphExec`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct RawGraph(pub u64);

/// Synchronizing a whole device fails, and breaks the capture, if any of its streams is being captured as a graph. So a
/// capture takes this to write, and whatever may synchronize takes it to read. A capture only tries the lock, so
/// readers can nest.
pub(crate) static CAPTURES: parking_lot::RwLock<()> = parking_lot::RwLock::new(());

/// What a product applies to each element of its result, after any bias.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Activation {
    /// Nothing.
    #[default]
    None,
    /// `max(x, 0)`.
    Relu,
    /// GELU in its tanh form, `x/2·(1 + tanh(√(2/π)·(x + 0.044715·x³)))`, which is within 0.0005 of the form with erf.
    Gelu,
}

/// `to = activation(from + bias)`, rounded to the nearest. Both are F64, or neither is. They are one range, or apart.
#[derive(Clone, Copy, Debug)]
pub(crate) struct MapFloats {
    pub from: u64,
    pub to: u64,
    pub types: [DType; 2],
    pub elements: u64,
    /// If not 0, the address of `columns` values of the type of `to`, which repeat.
    pub bias: u64,
    pub columns: u64,
    pub activation: Activation,
}

/// One row-major operand of a product. Strides count elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Operand {
    pub address: u64,
    /// From one stored row to the next: the leading dimension.
    pub stride: u64,
    /// From one matrix of a batch to the next. 0 uses the same one throughout.
    pub batch_stride: u64,
    /// Whether the product takes the transpose of what is stored. Never so for the result.
    pub transposed: bool,
}

impl Operand {
    pub fn new(address: u64, stride: u64) -> Self {
        Self { address, stride, batch_stride: 0, transposed: false }
    }
}

/// `c = activation(alpha·a·b + beta·c + bias)`, where `c` is `m` by `n`. With a `beta` of 0, `c` is not read.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Gemm {
    /// Of `a` and `b`: F32, F64, F16 or BF16. The last two are accumulated in F32.
    pub input: DType,
    /// Of `c`: the same, or F32 for half-precision input.
    pub output: DType,
    pub m: u64,
    pub n: u64,
    pub k: u64,
    pub batch: u64,
    pub a: Operand,
    pub b: Operand,
    pub c: Operand,
    pub alpha: f64,
    pub beta: f64,
    /// Lets the device round F32 input to TF32.
    pub tf32: bool,
    /// If not 0, the address of one row of the output's type. With it or an activation, `c` has no gaps.
    pub bias: u64,
    pub activation: Activation,
}

impl Gemm {
    /// A plain `c = a·b`.
    pub fn new(dtype: DType, [m, n, k]: [u64; 3], a: Operand, b: Operand, c: Operand) -> Self {
        let (alpha, beta, tf32, bias, activation) = (1.0, 0.0, false, 0, Activation::None);
        Self { input: dtype, output: dtype, m, n, k, batch: 1, a, b, c, alpha, beta, tf32, bias, activation }
    }

    /// With each address put through `at`.
    pub fn moved(&self, at: &dyn Fn(u64) -> u64) -> Gemm {
        let [a, b, c] = [self.a, self.b, self.c].map(|it| Operand { address: at(it.address), ..it });
        Gemm { a, b, c, bias: at(self.bias), ..*self }
    }

    /// Whether it fills a GPU by itself.
    pub fn is_large(&self) -> bool {
        self.batch == 1 && self.m.min(self.n).min(self.k) >= 512
    }

    /// Its bias and activation as a pass of their own, if it has either.
    pub fn epilogue(&self) -> Option<MapFloats> {
        let Gemm { bias, activation, n: columns, c: Operand { address, .. }, .. } = *self;
        let (types, elements) = ([self.output; 2], self.batch * self.m * self.n);
        let job = MapFloats { from: address, to: address, types, elements, bias, columns, activation };
        (bias != 0 || activation != Activation::None).then_some(job)
    }
}

/// The first two take any type that a product does. The others take F32 or F64, and write one such value
/// to the device address `result`.
#[derive(Clone, Copy, Debug)]
pub(crate) enum VectorOp {
    Axpy { alpha: f64, y: u64 },
    Scale { alpha: f64 },
    Dot { y: u64, result: u64 },
    Norm { result: u64 },
}

/// A copy of a row-major F32 or F64 matrix into packed rows. `cuda/builtin.cu` has the same layout.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub(crate) struct Rearrange {
    pub from: u64,
    /// In elements.
    pub from_stride: u64,
    pub to: u64,
    /// Of the source.
    pub rows: u64,
    pub columns: u64,
    /// If not 0, the address of a `u32` that is set to 1 if a kept element is infinite or NaN.
    pub flag: u64,
    /// F64 rather than F32.
    pub wide: bool,
    pub transpose: bool,
    /// Whether the source's elements on each side of its diagonal are kept, or become zeros.
    pub keep_below: bool,
    pub keep_above: bool,
}

/// What a [`Routine`] does, in LAPACK's conventions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Method {
    /// `potrf` on the lower triangle of `a`.
    Cholesky,
    /// `potrs`: `b` becomes the solution.
    CholeskySolve,
    /// `getrf`, with the pivots in `side`.
    Lu,
    /// `getrs`: `b` becomes the solution.
    LuSolve,
    /// `gels` for `m >= n`: `a` gets R's diagonal, and the first `n` rows of `b` the solution.
    LeastSquares,
    /// Thin `gesvd` for `m >= n`, with the values in `side`.
    Svd { vectors: bool },
    /// `syevd` on the lower triangle, with the values in `side` and the vectors in `a`.
    Eigen { vectors: bool },
}

/// A solver call on packed, column-major F32 or F64 matrices, of at most `i32::MAX` finite elements each.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Routine {
    pub method: Method,
    pub dtype: DType,
    pub m: u64,
    pub n: u64,
    pub right_sides: u64,
    /// `m` by `n`, and overwritten unless it is a factor already.
    pub a: u64,
    /// `m` by `right_sides`.
    pub b: u64,
    /// A vector as long as the diagonal of `a`.
    pub side: u64,
    /// `m` by `n`.
    pub u: u64,
    /// `n` by `n`.
    pub vt: u64,
    /// An `i32` that is 0 beforehand, and becomes positive if the method breaks down.
    pub info: u64,
}

/// Compiled device code.
#[derive(Default)]
pub(crate) struct KernelImage {
    pub ptx: String,
    /// Machine code for one kind of GPU, or nothing. Unlike PTX it may come from a toolkit newer than the driver.
    pub cubin: Vec<u8>,
}

/// A loaded kernel, and the most that a block of it can have. On CUDA `handle` is the `CUfunction`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct RawKernel {
    pub handle: u64,
    pub max_threads: u32,
    pub max_shared_bytes: u32,
}

/// The extent of a launch.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Geometry {
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub shared_bytes: u32,
}

/// A library whose handles are lent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Library {
    Cublas,
    Cusolver,
}
