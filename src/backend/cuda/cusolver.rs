//! cuSOLVER's dense routines.

use std::ffi::c_int;
use std::ptr::null_mut;

use self::sys::{
    cublasFillMode_t as Fill, cublasOperation_t as Op, cublasSideMode_t as Side,
    cusolverDnHandle_t as RawHandle, cusolverEigMode_t as Job,
};
use super::api::CUstream;
use super::bound::Bound;
use super::handles::{Handle, HandleTarget};
use super::library::{Status, functions};
use super::toolkit::{PerToolkit, Toolkit};
use crate::backend::{Method, Routine, Span};
use crate::dtype::DType;
use crate::error::{Result, ensure, err};

mod sys {
    pub use cudarc::cusolver::sys::{cusolverStatus_t as Code, *};
}

functions! {
    /// The functions of `libcusolver`.
    struct Functions;
    in sys {
        fn cusolverDnCreate(handle: *mut RawHandle);
        fn cusolverDnDestroy(handle: RawHandle);
        fn cusolverDnSetStream(handle: RawHandle, stream: sys::cudaStream_t);
        fn cusolverDnSetDeterministicMode(handle: RawHandle, mode: sys::cusolverDeterministicMode_t);
        fn cusolverDnSetMathMode(handle: RawHandle, mode: sys::cusolverMathMode_t);

        fn cusolverDnSpotrf_bufferSize(
            handle: RawHandle, fill: Fill, n: c_int, a: *mut f32, lda: c_int, size: *mut c_int);
        fn cusolverDnSpotrf(
            handle: RawHandle, fill: Fill, n: c_int, a: *mut f32, lda: c_int, work: *mut f32, size: c_int,
            info: *mut c_int);
        fn cusolverDnSpotrs(
            handle: RawHandle, fill: Fill, n: c_int, sides: c_int, a: *const f32, lda: c_int, b: *mut f32,
            ldb: c_int, info: *mut c_int);
        fn cusolverDnSgetrf_bufferSize(
            handle: RawHandle, m: c_int, n: c_int, a: *mut f32, lda: c_int, size: *mut c_int);
        fn cusolverDnSgetrf(
            handle: RawHandle, m: c_int, n: c_int, a: *mut f32, lda: c_int, work: *mut f32, pivots: *mut c_int,
            info: *mut c_int);
        fn cusolverDnSgetrs(
            handle: RawHandle, op: Op, n: c_int, sides: c_int, a: *const f32, lda: c_int, pivots: *const c_int,
            b: *mut f32, ldb: c_int, info: *mut c_int);
        fn cusolverDnSgeqrf_bufferSize(
            handle: RawHandle, m: c_int, n: c_int, a: *mut f32, lda: c_int, size: *mut c_int);
        fn cusolverDnSgeqrf(
            handle: RawHandle, m: c_int, n: c_int, a: *mut f32, lda: c_int, tau: *mut f32, work: *mut f32,
            size: c_int, info: *mut c_int);
        fn cusolverDnSormqr_bufferSize(
            handle: RawHandle, side: Side, op: Op, m: c_int, n: c_int, k: c_int, a: *const f32, lda: c_int,
            tau: *const f32, c: *const f32, ldc: c_int, size: *mut c_int);
        fn cusolverDnSormqr(
            handle: RawHandle, side: Side, op: Op, m: c_int, n: c_int, k: c_int, a: *const f32, lda: c_int,
            tau: *const f32, c: *mut f32, ldc: c_int, work: *mut f32, size: c_int, info: *mut c_int);
        fn cusolverDnSgesvd_bufferSize(handle: RawHandle, m: c_int, n: c_int, size: *mut c_int);
        fn cusolverDnSgesvd(
            handle: RawHandle, u_job: i8, vt_job: i8, m: c_int, n: c_int, a: *mut f32, lda: c_int,
            values: *mut f32, u: *mut f32, ldu: c_int, vt: *mut f32, ldvt: c_int, work: *mut f32, size: c_int,
            unconverged: *mut f32, info: *mut c_int);
        fn cusolverDnSsyevd_bufferSize(
            handle: RawHandle, job: Job, fill: Fill, n: c_int, a: *const f32, lda: c_int, values: *const f32,
            size: *mut c_int);
        fn cusolverDnSsyevd(
            handle: RawHandle, job: Job, fill: Fill, n: c_int, a: *mut f32, lda: c_int, values: *mut f32,
            work: *mut f32, size: c_int, info: *mut c_int);

        fn cusolverDnDpotrf_bufferSize(
            handle: RawHandle, fill: Fill, n: c_int, a: *mut f64, lda: c_int, size: *mut c_int);
        fn cusolverDnDpotrf(
            handle: RawHandle, fill: Fill, n: c_int, a: *mut f64, lda: c_int, work: *mut f64, size: c_int,
            info: *mut c_int);
        fn cusolverDnDpotrs(
            handle: RawHandle, fill: Fill, n: c_int, sides: c_int, a: *const f64, lda: c_int, b: *mut f64,
            ldb: c_int, info: *mut c_int);
        fn cusolverDnDgetrf_bufferSize(
            handle: RawHandle, m: c_int, n: c_int, a: *mut f64, lda: c_int, size: *mut c_int);
        fn cusolverDnDgetrf(
            handle: RawHandle, m: c_int, n: c_int, a: *mut f64, lda: c_int, work: *mut f64, pivots: *mut c_int,
            info: *mut c_int);
        fn cusolverDnDgetrs(
            handle: RawHandle, op: Op, n: c_int, sides: c_int, a: *const f64, lda: c_int, pivots: *const c_int,
            b: *mut f64, ldb: c_int, info: *mut c_int);
        fn cusolverDnDgeqrf_bufferSize(
            handle: RawHandle, m: c_int, n: c_int, a: *mut f64, lda: c_int, size: *mut c_int);
        fn cusolverDnDgeqrf(
            handle: RawHandle, m: c_int, n: c_int, a: *mut f64, lda: c_int, tau: *mut f64, work: *mut f64,
            size: c_int, info: *mut c_int);
        fn cusolverDnDormqr_bufferSize(
            handle: RawHandle, side: Side, op: Op, m: c_int, n: c_int, k: c_int, a: *const f64, lda: c_int,
            tau: *const f64, c: *const f64, ldc: c_int, size: *mut c_int);
        fn cusolverDnDormqr(
            handle: RawHandle, side: Side, op: Op, m: c_int, n: c_int, k: c_int, a: *const f64, lda: c_int,
            tau: *const f64, c: *mut f64, ldc: c_int, work: *mut f64, size: c_int, info: *mut c_int);
        fn cusolverDnDgesvd_bufferSize(handle: RawHandle, m: c_int, n: c_int, size: *mut c_int);
        fn cusolverDnDgesvd(
            handle: RawHandle, u_job: i8, vt_job: i8, m: c_int, n: c_int, a: *mut f64, lda: c_int,
            values: *mut f64, u: *mut f64, ldu: c_int, vt: *mut f64, ldvt: c_int, work: *mut f64, size: c_int,
            unconverged: *mut f64, info: *mut c_int);
        fn cusolverDnDsyevd_bufferSize(
            handle: RawHandle, job: Job, fill: Fill, n: c_int, a: *const f64, lda: c_int, values: *const f64,
            size: *mut c_int);
        fn cusolverDnDsyevd(
            handle: RawHandle, job: Job, fill: Fill, n: c_int, a: *mut f64, lda: c_int, values: *mut f64,
            work: *mut f64, size: c_int, info: *mut c_int);
    }
}

const LOWER: Fill = Fill::CUBLAS_FILL_MODE_LOWER;
const LEFT: Side = Side::CUBLAS_SIDE_LEFT;

fn get(toolkit: Toolkit) -> Result<&'static Functions> {
    static FUNCTIONS: PerToolkit<Result<Functions>> = PerToolkit::new();
    let load = || {
        // Loaded first, so that cuSOLVER finds it wherever the two are.
        super::cublas::get(toolkit)?;
        toolkit.keep("cusolver").map(Functions::resolve)
    };
    FUNCTIONS.get_or_init(toolkit, load).as_ref().map_err(Clone::clone)
}

fn check(cu: &Bound, status: Status) -> Result<()> {
    const ALLOC_FAILED: i32 = 2;
    const NOT_SUPPORTED: i32 = 9;
    match status.code {
        0 => Ok(()),
        Status::MISSING | NOT_SUPPORTED => {
            Err(err!(Unsupported, "this cuSOLVER cannot do this {}", status.call))
        }
        code => Err(cu.library_failure(status, code == ALLOC_FAILED)),
    }
}

fn eigen_job(vectors: bool) -> Job {
    if vectors { Job::CUSOLVER_EIG_MODE_VECTOR } else { Job::CUSOLVER_EIG_MODE_NOVECTOR }
}

pub(super) struct Cusolver {
    lib: &'static Functions,
    handle: RawHandle,
}

impl Handle for Cusolver {
    fn create(cu: &Bound, target: HandleTarget) -> Result<Self> {
        let (lib, mut handle) = (get(target.toolkit)?, null_mut());
        // SAFETY: this only writes the handle.
        check(cu, unsafe { lib.cusolverDnCreate(&mut handle) })?;
        Ok(Self { lib, handle })
    }

    fn raw(&self) -> u64 {
        self.handle as u64
    }

    fn attach(&self, cu: &Bound, stream: CUstream) -> Result<()> {
        // SAFETY: both are alive.
        check(cu, unsafe { self.lib.cusolverDnSetStream(self.handle, stream.cast()) })
    }

    fn reset(&self, cu: &Bound) -> Result<()> {
        let deterministic = sys::cusolverDeterministicMode_t::CUSOLVER_DETERMINISTIC_RESULTS;
        // SAFETY: the handle is alive.
        let statuses = unsafe {
            [
                self.lib.cusolverDnSetDeterministicMode(self.handle, deterministic),
                self.lib.cusolverDnSetMathMode(self.handle, sys::cusolverMathMode_t::CUSOLVER_DEFAULT_MATH),
            ]
        };
        // A library too old to have a mode cannot have had it changed.
        statuses
            .into_iter()
            .filter(|status| status.code != Status::MISSING)
            .try_for_each(|status| check(cu, status))
    }

    fn destroy(self, _: &Bound) {
        // SAFETY: the handle is out of use.
        let _ = unsafe { self.lib.cusolverDnDestroy(self.handle) };
    }
}

/// Calls the single- or double-precision form of a function, as the routine's type says.
macro_rules! call {
    ($self:ident, $cu:ident, $routine:ident: $single:ident | $double:ident($($argument:expr),*)) => {
        check($cu, match $routine.dtype {
            DType::F64 => $self.lib.$double($self.handle, $($argument),*),
            _ => $self.lib.$single($self.handle, $($argument),*),
        })
    };
}

impl Cusolver {
    pub fn workspace(&self, cu: &Bound, r: &Routine) -> Result<u64> {
        let [m, n, sides] = [r.m, r.n, r.right_sides.max(1)].map(|size| size as i32);
        let (mut size, mut second) = (0, 0);
        // SAFETY: these only write the size, and do not look at the matrices.
        unsafe {
            match r.method {
                Method::CholeskySolve | Method::LuSolve => Ok(()),
                Method::Cholesky => call!(self, cu, r:
                    cusolverDnSpotrf_bufferSize | cusolverDnDpotrf_bufferSize(LOWER, n, null_mut(), n, &mut size)),
                Method::Lu => call!(self, cu, r:
                    cusolverDnSgetrf_bufferSize | cusolverDnDgetrf_bufferSize(m, n, null_mut(), m, &mut size)),
                Method::LeastSquares => {
                    call!(self, cu, r:
                        cusolverDnSgeqrf_bufferSize | cusolverDnDgeqrf_bufferSize(m, n, null_mut(), m, &mut size))?;
                    call!(self, cu, r: cusolverDnSormqr_bufferSize | cusolverDnDormqr_bufferSize(
                        LEFT, Op::CUBLAS_OP_T, m, sides, n, null_mut(), m, null_mut(), null_mut(), m, &mut second))
                }
                Method::Svd { .. } => call!(self, cu, r:
                    cusolverDnSgesvd_bufferSize | cusolverDnDgesvd_bufferSize(m, n, &mut size)),
                Method::Eigen { vectors } => call!(self, cu, r:
                    cusolverDnSsyevd_bufferSize | cusolverDnDsyevd_bufferSize(
                        eigen_job(vectors), LOWER, n, null_mut(), n, null_mut(), &mut size)),
            }?;
        }
        ensure!(
            size.min(second) >= 0,
            InvalidArgument,
            "a {m} by {n} matrix overflows cuSOLVER's 32-bit workspace"
        );
        Ok(size.max(second).max(1) as u64 * r.dtype.size())
    }

    /// Least squares still lacks its back substitution after this.
    pub fn solve(&self, cu: &Bound, r: &Routine, workspace: Span) -> Result<()> {
        let [m, n, sides] = [r.m, r.n, r.right_sides].map(|size| size as i32);
        let (Routine { a, b, side, u, vt, .. }, info) = (*r, r.info as *mut c_int);
        let (work, size) = (workspace.address, (workspace.bytes / r.dtype.size()) as i32);
        // SAFETY: by the driver's contract all the memory is mapped, and as large as the routine says.
        unsafe {
            match r.method {
                Method::Cholesky => call!(self, cu, r:
                    cusolverDnSpotrf | cusolverDnDpotrf(LOWER, n, a as _, n, work as _, size, info)),
                Method::CholeskySolve => call!(self, cu, r:
                    cusolverDnSpotrs | cusolverDnDpotrs(LOWER, n, sides, a as _, n, b as _, n, info)),
                Method::Lu => call!(self, cu, r:
                    cusolverDnSgetrf | cusolverDnDgetrf(m, n, a as _, m, work as _, side as _, info)),
                Method::LuSolve => call!(self, cu, r: cusolverDnSgetrs | cusolverDnDgetrs(
                    Op::CUBLAS_OP_N, n, sides, a as _, n, side as _, b as _, n, info)),
                Method::LeastSquares => {
                    call!(self, cu, r:
                        cusolverDnSgeqrf | cusolverDnDgeqrf(m, n, a as _, m, side as _, work as _, size, info))?;
                    call!(self, cu, r: cusolverDnSormqr | cusolverDnDormqr(
                        LEFT, Op::CUBLAS_OP_T, m, sides, n, a as _, m, side as _, b as _, m, work as _, size, info))
                }
                Method::Svd { vectors } => {
                    let job = if vectors { b'S' } else { b'N' } as i8;
                    call!(self, cu, r: cusolverDnSgesvd | cusolverDnDgesvd(
                        job, job, m, n, a as _, m, side as _, u as _, m, vt as _, n, work as _, size, null_mut(), info))
                }
                Method::Eigen { vectors } => call!(self, cu, r: cusolverDnSsyevd | cusolverDnDsyevd(
                    eigen_job(vectors), LOWER, n, a as _, n, side as _, work as _, size, info)),
            }
        }
    }
}
