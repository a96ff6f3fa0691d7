//! Classic cuBLAS: large products, vector operations and triangular solves.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;

use self::sys::{cublasComputeType_t, cublasHandle_t, cublasMath_t, cublasOperation_t, cudaDataType};
use super::api::CUstream;
use super::bound::Bound;
use super::handles::{Handle, HandleTarget};
use super::library::{Status, functions};
use super::toolkit::{PerToolkit, Toolkit};
use crate::backend::{Gemm, Operand, Routine, VectorOp};
use crate::dtype::DType;
use crate::error::{Result, err};

mod sys {
    pub use cudarc::cublas::sys::{cublasStatus_t as Code, *};
}

/// What NVIDIA recommends from Hopper on, and what a handle would take for itself there.
const WORKSPACE: usize = 32 << 20;

functions! {
    /// The functions of `libcublas`.
    struct Functions;
    in sys {
        fn cublasCreate_v2(handle: *mut cublasHandle_t);
        fn cublasDestroy_v2(handle: cublasHandle_t);
        fn cublasSetStream_v2(handle: cublasHandle_t, stream: sys::cudaStream_t);
        fn cublasSetWorkspace_v2(handle: cublasHandle_t, workspace: *mut c_void, bytes: usize);
        fn cublasSetMathMode(handle: cublasHandle_t, mode: cublasMath_t);
        fn cublasSetPointerMode_v2(handle: cublasHandle_t, mode: sys::cublasPointerMode_t);
        fn cublasSetAtomicsMode(handle: cublasHandle_t, mode: sys::cublasAtomicsMode_t);
        fn cublasSetSmCountTarget(handle: cublasHandle_t, units: c_int);
        fn cublasSgemm_v2(
            handle: cublasHandle_t, a_op: cublasOperation_t, b_op: cublasOperation_t, m: c_int, n: c_int,
            k: c_int, alpha: *const f32, a: *const f32, lda: c_int, b: *const f32, ldb: c_int,
            beta: *const f32, c: *mut f32, ldc: c_int);
        fn cublasGemmEx(
            handle: cublasHandle_t, a_op: cublasOperation_t, b_op: cublasOperation_t, m: c_int, n: c_int,
            k: c_int, alpha: *const c_void, a: *const c_void, a_type: cudaDataType, lda: c_int,
            b: *const c_void, b_type: cudaDataType, ldb: c_int, beta: *const c_void, c: *mut c_void,
            c_type: cudaDataType, ldc: c_int, compute: cublasComputeType_t, algorithm: sys::cublasGemmAlgo_t);
        fn cublasGemmStridedBatchedEx(
            handle: cublasHandle_t, a_op: cublasOperation_t, b_op: cublasOperation_t, m: c_int, n: c_int,
            k: c_int, alpha: *const c_void, a: *const c_void, a_type: cudaDataType, lda: c_int, a_step: i64,
            b: *const c_void, b_type: cudaDataType, ldb: c_int, b_step: i64, beta: *const c_void,
            c: *mut c_void, c_type: cudaDataType, ldc: c_int, c_step: i64, batch: c_int,
            compute: cublasComputeType_t, algorithm: sys::cublasGemmAlgo_t);
        fn cublasAxpyEx_64(
            handle: cublasHandle_t, n: i64, alpha: *const c_void, alpha_type: cudaDataType, x: *const c_void,
            x_type: cudaDataType, x_step: i64, y: *mut c_void, y_type: cudaDataType, y_step: i64,
            compute: cudaDataType);
        fn cublasScalEx_64(
            handle: cublasHandle_t, n: i64, alpha: *const c_void, alpha_type: cudaDataType, x: *mut c_void,
            x_type: cudaDataType, x_step: i64, compute: cudaDataType);
        fn cublasDotEx_64(
            handle: cublasHandle_t, n: i64, x: *const c_void, x_type: cudaDataType, x_step: i64,
            y: *const c_void, y_type: cudaDataType, y_step: i64, result: *mut c_void,
            result_type: cudaDataType, compute: cudaDataType);
        fn cublasNrm2Ex_64(
            handle: cublasHandle_t, n: i64, x: *const c_void, x_type: cudaDataType, x_step: i64,
            result: *mut c_void, result_type: cudaDataType, compute: cudaDataType);
        fn cublasStrsm_v2(
            handle: cublasHandle_t, side: sys::cublasSideMode_t, fill: sys::cublasFillMode_t,
            op: cublasOperation_t, diagonal: sys::cublasDiagType_t, m: c_int, n: c_int, alpha: *const f32,
            a: *const f32, lda: c_int, b: *mut f32, ldb: c_int);
        fn cublasDtrsm_v2(
            handle: cublasHandle_t, side: sys::cublasSideMode_t, fill: sys::cublasFillMode_t,
            op: cublasOperation_t, diagonal: sys::cublasDiagType_t, m: c_int, n: c_int, alpha: *const f64,
            a: *const f64, lda: c_int, b: *mut f64, ldb: c_int);
    }
}

pub(super) fn get(toolkit: Toolkit) -> Result<&'static Functions> {
    static FUNCTIONS: PerToolkit<Result<Functions>> = PerToolkit::new();
    let load = || {
        // Loaded first, so that cuBLAS finds it wherever the two are.
        super::lt::get(toolkit)?;
        toolkit.keep("cublas").map(Functions::resolve)
    };
    FUNCTIONS.get_or_init(toolkit, load).as_ref().map_err(Clone::clone)
}

/// Checks a call into cuBLAS or cuBLASLt.
#[inline]
pub(super) fn check(cu: &Bound, status: Status) -> Result<()> {
    const ALLOC_FAILED: i32 = 3;
    const NOT_SUPPORTED: i32 = 15;
    match status.code {
        0 => Ok(()),
        Status::MISSING | NOT_SUPPORTED => {
            Err(err!(Unsupported, "this cuBLAS cannot do this {}", status.call))
        }
        code => Err(cu.library_failure(status, code == ALLOC_FAILED)),
    }
}

/// A scale factor in the type that the arithmetic is done in.
pub(super) struct Scalar(u64);

impl Scalar {
    pub fn new(dtype: DType, value: f64) -> Self {
        Self(if dtype == DType::F64 { value.to_bits() } else { (value as f32).to_bits().into() })
    }

    pub fn pointer<T>(&self) -> *const T {
        (&raw const self.0).cast()
    }
}

/// Each of cudarc's modules has its own copy of these enums.
macro_rules! type_names {
    () => {
        fn data_type(dtype: DType) -> sys::cudaDataType {
            match dtype {
                DType::F64 => sys::cudaDataType::CUDA_R_64F,
                DType::F16 => sys::cudaDataType::CUDA_R_16F,
                DType::BF16 => sys::cudaDataType::CUDA_R_16BF,
                _ => sys::cudaDataType::CUDA_R_32F,
            }
        }

        fn scalar_type(dtype: DType) -> sys::cudaDataType {
            data_type(if dtype == DType::F64 { dtype } else { DType::F32 })
        }

        fn compute_type(dtype: DType, tf32: bool) -> sys::cublasComputeType_t {
            match dtype {
                DType::F64 => sys::cublasComputeType_t::CUBLAS_COMPUTE_64F,
                DType::F32 if tf32 => sys::cublasComputeType_t::CUBLAS_COMPUTE_32F_FAST_TF32,
                _ => sys::cublasComputeType_t::CUBLAS_COMPUTE_32F,
            }
        }
    };
}

pub(super) use type_names;

type_names!();

/// A handle with a workspace of its own. The default one is shared out by what happens to be in flight, which
/// can change the algorithm, and with it the result's last bits.
pub(super) struct Cublas {
    lib: &'static Functions,
    handle: cublasHandle_t,
    workspace: u64,
    units: u32,
}

impl Handle for Cublas {
    fn create(cu: &Bound, HandleTarget { units, toolkit }: HandleTarget) -> Result<Self> {
        let mut new = Self { lib: get(toolkit)?, handle: null_mut(), workspace: 0, units };
        // SAFETY: these only write their results.
        let made = unsafe {
            check(cu, new.lib.cublasCreate_v2(&mut new.handle))?;
            cu.check_allocation(cu.cuMemAlloc_v2(&mut new.workspace, WORKSPACE), WORKSPACE as u64)
        };
        match made.and_then(|()| new.reset(cu)) {
            Ok(()) => Ok(new),
            Err(error) => {
                new.destroy(cu);
                Err(error)
            }
        }
    }

    fn raw(&self) -> u64 {
        self.handle as u64
    }

    fn attach(&self, cu: &Bound, stream: CUstream) -> Result<()> {
        // SAFETY: all three are alive. Setting the stream resets the workspace, so that comes second.
        unsafe {
            check(cu, self.lib.cublasSetStream_v2(self.handle, stream.cast()))?;
            check(cu, self.lib.cublasSetWorkspace_v2(self.handle, self.workspace as _, WORKSPACE))
        }
    }

    fn reset(&self, cu: &Bound) -> Result<()> {
        let Self { lib, handle, .. } = *self;
        // SAFETY: the handle is alive.
        unsafe {
            check(
                cu,
                lib.cublasSetPointerMode_v2(handle, sys::cublasPointerMode_t::CUBLAS_POINTER_MODE_HOST),
            )?;
            check(cu, lib.cublasSetMathMode(handle, cublasMath_t::CUBLAS_DEFAULT_MATH))?;
            check(
                cu,
                lib.cublasSetAtomicsMode(handle, sys::cublasAtomicsMode_t::CUBLAS_ATOMICS_NOT_ALLOWED),
            )?;
            check(cu, lib.cublasSetSmCountTarget(handle, self.units as i32))
        }
    }

    fn destroy(self, cu: &Bound) {
        // SAFETY: both are out of use. Freeing address 0 does nothing.
        let _ = unsafe { (self.lib.cublasDestroy_v2(self.handle), cu.cuMemFree_v2(self.workspace)) };
    }
}

impl Cublas {
    /// cuBLAS is column-major, so it is asked for the transpose of the result: `b` goes first.
    pub fn gemm(&self, cu: &Bound, gemm: &Gemm) -> Result<()> {
        use cublasOperation_t::{CUBLAS_OP_N, CUBLAS_OP_T};
        let (&Self { lib, handle, .. }, &Gemm { a, b, c, .. }) = (self, gemm);
        let op = |operand: Operand| if operand.transposed { CUBLAS_OP_T } else { CUBLAS_OP_N };
        let [m, n, k, lda, ldb, ldc] =
            [gemm.m, gemm.n, gemm.k, a.stride, b.stride, c.stride].map(|size| size as i32);
        let [alpha, beta] = [gemm.alpha, gemm.beta].map(|value| Scalar::new(gemm.input, value));
        let (input, output) = (data_type(gemm.input), data_type(gemm.output));
        let (compute, algorithm) =
            (compute_type(gemm.input, gemm.tf32), sys::cublasGemmAlgo_t::CUBLAS_GEMM_DFALT);
        let halves = gemm.output.size() == 2;
        // SAFETY: by the driver's contract the operands are mapped, and as large as they are said to be.
        #[rustfmt::skip]
        let status = unsafe {
            if halves {
                let mode = cublasMath_t::CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION;
                check(cu, lib.cublasSetMathMode(handle, mode))?;
            }
            if gemm.batch > 1 {
                lib.cublasGemmStridedBatchedEx(
                    handle, op(b), op(a), n, m, k, alpha.pointer(),
                    b.address as _, input, ldb, b.batch_stride as i64,
                    a.address as _, input, lda, a.batch_stride as i64, beta.pointer(),
                    c.address as _, output, ldc, c.batch_stride as i64, gemm.batch as i32, compute, algorithm,
                )
            } else if compute == cublasComputeType_t::CUBLAS_COMPUTE_32F && gemm.input == DType::F32 {
                lib.cublasSgemm_v2(
                    handle, op(b), op(a), n, m, k, alpha.pointer(), b.address as _, ldb, a.address as _, lda,
                    beta.pointer(), c.address as _, ldc,
                )
            } else {
                lib.cublasGemmEx(
                    handle, op(b), op(a), n, m, k, alpha.pointer(), b.address as _, input, ldb,
                    a.address as _, input, lda, beta.pointer(), c.address as _, output, ldc, compute, algorithm,
                )
            }
        };
        if halves {
            self.reset(cu)?;
        }
        check(cu, status)
    }

    pub fn vector(&self, cu: &Bound, op: VectorOp, dtype: DType, x: u64, elements: u64) -> Result<()> {
        let Self { lib, handle, .. } = *self;
        let (n, data, scalar) = (elements as i64, data_type(dtype), scalar_type(dtype));
        // A result in host memory would keep the handle until the GPU had caught up.
        let to_device = |call: &dyn Fn() -> Status| {
            let mode = sys::cublasPointerMode_t::CUBLAS_POINTER_MODE_DEVICE;
            // SAFETY: the handle is alive.
            check(cu, unsafe { lib.cublasSetPointerMode_v2(handle, mode) })?;
            check(cu, call()).and(self.reset(cu))
        };
        // SAFETY: by the driver's contract the vectors and the result are mapped.
        unsafe {
            match op {
                VectorOp::Axpy { alpha, y } => {
                    let alpha = Scalar::new(dtype, alpha);
                    let alpha = alpha.pointer();
                    check(
                        cu,
                        lib.cublasAxpyEx_64(
                            handle, n, alpha, scalar, x as _, data, 1, y as _, data, 1, scalar,
                        ),
                    )
                }
                VectorOp::Scale { alpha } => {
                    let alpha = Scalar::new(dtype, alpha);
                    check(
                        cu,
                        lib.cublasScalEx_64(handle, n, alpha.pointer(), scalar, x as _, data, 1, scalar),
                    )
                }
                VectorOp::Dot { y, result } => to_device(&|| {
                    lib.cublasDotEx_64(handle, n, x as _, data, 1, y as _, data, 1, result as _, data, scalar)
                }),
                VectorOp::Norm { result } => {
                    to_device(&|| lib.cublasNrm2Ex_64(handle, n, x as _, data, 1, result as _, data, scalar))
                }
            }
        }
    }

    /// Solves with the upper triangle of a routine's `a`, in the first `n` rows of its `b`.
    pub fn back_substitute(&self, cu: &Bound, routine: &Routine) -> Result<()> {
        let (side, fill) =
            (sys::cublasSideMode_t::CUBLAS_SIDE_LEFT, sys::cublasFillMode_t::CUBLAS_FILL_MODE_UPPER);
        let (op, diagonal) = (cublasOperation_t::CUBLAS_OP_N, sys::cublasDiagType_t::CUBLAS_DIAG_NON_UNIT);
        let (&Self { lib, handle, .. }, &Routine { a, b, .. }) = (self, routine);
        let [m, n, sides] = [routine.m, routine.n, routine.right_sides].map(|size| size as i32);
        // SAFETY: by the driver's contract both matrices are mapped, with `m` rows each.
        check(cu, unsafe {
            match routine.dtype {
                DType::F64 => {
                    lib.cublasDtrsm_v2(handle, side, fill, op, diagonal, n, sides, &1.0, a as _, m, b as _, m)
                }
                _ => {
                    lib.cublasStrsm_v2(handle, side, fill, op, diagonal, n, sides, &1.0, a as _, m, b as _, m)
                }
            }
        })
    }
}
