//! cuBLASLt: one handle for each device, which all threads use at once, and a cache of plans by shape.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::ptr::null_mut;
use std::sync::Arc;

use dashmap::DashMap;

use self::sys::{
    cublasLtHandle_t as RawHandle, cublasLtMatmulDesc_t as Operation,
    cublasLtMatmulPreference_t as Preference, cublasLtMatrixLayout_t as Layout,
};
use super::api::CUstream;
use super::bound::Bound;
use super::cublas::{Scalar, check, type_names};
use super::exit;
use super::handles::HandleTarget;
use super::library::functions;
use super::toolkit::{PerToolkit, Toolkit};
use crate::backend::{Activation, Gemm, Operand, Span};
use crate::dtype::DType;
use crate::error::Result;

mod sys {
    pub use cudarc::cublaslt::sys::{cublasStatus_t as Code, *};
}

const MOST_PLANS: usize = 4096;
const BIAS_ALIGNMENT: u64 = 16;

functions! {
    /// The functions of `libcublasLt`.
    struct Functions;
    in sys {
        fn cublasLtCreate(handle: *mut RawHandle);
        fn cublasLtDestroy(handle: RawHandle);
        fn cublasLtMatmulDescCreate(
            operation: *mut Operation, compute: sys::cublasComputeType_t, scale: sys::cudaDataType);
        fn cublasLtMatmulDescSetAttribute(
            operation: Operation, attribute: sys::cublasLtMatmulDescAttributes_t, value: *const c_void,
            bytes: usize);
        fn cublasLtMatmulDescDestroy(operation: Operation);
        fn cublasLtMatrixLayoutCreate(
            layout: *mut Layout, dtype: sys::cudaDataType, rows: u64, columns: u64, stride: i64);
        fn cublasLtMatrixLayoutSetAttribute(
            layout: Layout, attribute: sys::cublasLtMatrixLayoutAttribute_t, value: *const c_void, bytes: usize);
        fn cublasLtMatrixLayoutDestroy(layout: Layout);
        fn cublasLtMatmulPreferenceCreate(preference: *mut Preference);
        fn cublasLtMatmulPreferenceSetAttribute(
            preference: Preference, attribute: sys::cublasLtMatmulPreferenceAttributes_t, value: *const c_void,
            bytes: usize);
        fn cublasLtMatmulPreferenceDestroy(preference: Preference);
        fn cublasLtMatmulAlgoGetHeuristic(
            handle: RawHandle, operation: Operation, a: Layout, b: Layout, c: Layout, d: Layout,
            preference: Preference, wanted: c_int, results: *mut sys::cublasLtMatmulHeuristicResult_t,
            found: *mut c_int);
        fn cublasLtMatmul(
            handle: RawHandle, operation: Operation, alpha: *const c_void, a: *const c_void, a_layout: Layout,
            b: *const c_void, b_layout: Layout, beta: *const c_void, c: *const c_void, c_layout: Layout,
            d: *mut c_void, d_layout: Layout, algorithm: *const sys::cublasLtMatmulAlgo_t,
            workspace: *mut c_void, workspace_bytes: usize, stream: sys::cudaStream_t);
    }
}

type_names!();

pub(super) fn get(toolkit: Toolkit) -> Result<&'static Functions> {
    static FUNCTIONS: PerToolkit<Result<Functions>> = PerToolkit::new();
    let load = || toolkit.keep("cublasLt").map(Functions::resolve);
    FUNCTIONS.get_or_init(toolkit, load).as_ref().map_err(Clone::clone)
}

/// All that the choice of an algorithm depends on.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Key {
    types: (DType, DType, bool),
    sizes: [u64; 4],
    /// With each address replaced by its alignment.
    operands: [Operand; 3],
    /// Whether there is a bias.
    epilogue: (bool, Activation),
    workspace_limit: u64,
}

impl Key {
    fn of(gemm: &Gemm, workspace_limit: u64) -> Self {
        // No algorithm wants more than 16, and telling larger ones apart would make results depend on addresses.
        let aligned =
            |operand: Operand| Operand { address: 1 << (operand.address | 16).trailing_zeros(), ..operand };
        Self {
            types: (gemm.input, gemm.output, gemm.tf32),
            sizes: [gemm.m, gemm.n, gemm.k, gemm.batch],
            operands: [gemm.a, gemm.b, gemm.c].map(aligned),
            epilogue: (gemm.bias != 0, gemm.activation),
            workspace_limit,
        }
    }
}

/// Sets an attribute, whose value must have its documented type.
macro_rules! set {
    ($cu:expr, $lib:ident.$setter:ident, $target:expr, $attribute:expr, $value:expr) => {{
        let value = $value;
        check($cu, $lib.$setter($target, $attribute, (&raw const value).cast(), size_of_val(&value)))?
    }};
}

struct Descriptor(&'static Functions, Operation);

impl Drop for Descriptor {
    fn drop(&mut self) {
        if let Ok(_in_flight) = exit::enter() {
            // SAFETY: the descriptor is our own, and launches have copied what they need.
            let _ = unsafe { self.0.cublasLtMatmulDescDestroy(self.1) };
        }
    }
}

pub(super) struct Plan {
    lib: &'static Functions,
    key: Key,
    operation: Descriptor,
    /// Of `a`, `b` and `c`.
    layouts: [Layout; 3],
    preference: Preference,
    algorithm: sys::cublasLtMatmulAlgo_t,
    pub workspace: u64,
}

// SAFETY: the descriptors are plain host memory that is only read once the plan is made.
unsafe impl Send for Plan {}
// SAFETY: as above.
unsafe impl Sync for Plan {}

pub(super) struct Lt {
    lib: &'static Functions,
    handle: u64,
    /// The size of the device if it is a partition, else 0.
    units: u32,
    /// `None` where the library has no algorithm.
    plans: DashMap<Key, Option<Arc<Plan>>>,
}

impl Lt {
    pub fn new(cu: &Bound, HandleTarget { units, toolkit }: HandleTarget) -> Result<Self> {
        let (lib, mut handle) = (get(toolkit)?, null_mut());
        // SAFETY: this only writes the handle.
        check(cu, unsafe { lib.cublasLtCreate(&mut handle) })?;
        exit::watch();
        Ok(Self { lib, handle: handle as u64, units, plans: DashMap::new() })
    }

    pub fn destroy(self) {
        self.plans.clear();
        // SAFETY: the handle is out of use.
        let _ = unsafe { self.lib.cublasLtDestroy(self.handle as _) };
    }

    pub fn plan(&self, cu: &Bound, gemm: &Gemm, workspace_limit: u64) -> Result<Option<Arc<Plan>>> {
        if !gemm.bias.is_multiple_of(BIAS_ALIGNMENT) {
            return Ok(None);
        }
        let key = Key::of(gemm, workspace_limit);
        if let Some(plan) = self.plans.get(&key) {
            return Ok(plan.clone());
        }
        let plan = self.make_plan(cu, &key)?.map(Arc::new);
        if self.plans.len() >= MOST_PLANS {
            // An arbitrary half goes. A plan takes microseconds to make again, and comes out the same.
            let mut keep = false;
            self.plans.retain(|_, _| {
                keep = !keep;
                keep
            });
        }
        self.plans.insert(key, plan.clone());
        Ok(plan)
    }

    fn describe(&self, cu: &Bound, key: &Key, bias: u64) -> Result<Descriptor> {
        use sys::cublasLtEpilogue_t::*;
        use sys::cublasLtMatmulDescAttributes_t::*;
        let (lib, (input, _, tf32), [a, b, _], mut operation) =
            (self.lib, key.types, key.operands, null_mut());
        let epilogue = match key.epilogue {
            (false, Activation::None) => CUBLASLT_EPILOGUE_DEFAULT,
            (false, Activation::Relu) => CUBLASLT_EPILOGUE_RELU,
            (false, Activation::Gelu) => CUBLASLT_EPILOGUE_GELU,
            (true, Activation::None) => CUBLASLT_EPILOGUE_BIAS,
            (true, Activation::Relu) => CUBLASLT_EPILOGUE_RELU_BIAS,
            (true, Activation::Gelu) => CUBLASLT_EPILOGUE_GELU_BIAS,
        };
        // SAFETY: each attribute has its documented type.
        unsafe {
            check(
                cu,
                lib.cublasLtMatmulDescCreate(&mut operation, compute_type(input, tf32), scalar_type(input)),
            )?;
            let made = Descriptor(lib, operation);
            for (attribute, value) in [
                (CUBLASLT_MATMUL_DESC_TRANSA, i32::from(b.transposed)),
                (CUBLASLT_MATMUL_DESC_TRANSB, i32::from(a.transposed)),
                (CUBLASLT_MATMUL_DESC_SM_COUNT_TARGET, self.units as i32),
            ] {
                set!(cu, lib.cublasLtMatmulDescSetAttribute, operation, attribute, value);
            }
            if epilogue != CUBLASLT_EPILOGUE_DEFAULT {
                set!(
                    cu,
                    lib.cublasLtMatmulDescSetAttribute,
                    operation,
                    CUBLASLT_MATMUL_DESC_EPILOGUE,
                    epilogue as u32
                );
            }
            if key.epilogue.0 {
                set!(
                    cu,
                    lib.cublasLtMatmulDescSetAttribute,
                    operation,
                    CUBLASLT_MATMUL_DESC_BIAS_POINTER,
                    bias
                );
            }
            Ok(made)
        }
    }

    /// The library is column-major, so it is asked for the transpose of the result: its A is our `b`.
    fn make_plan(&self, cu: &Bound, key: &Key) -> Result<Option<Plan>> {
        use sys::cublasLtMatmulPreferenceAttributes_t::*;
        use sys::cublasLtMatrixLayoutAttribute_t::*;
        let (lib, (input, output, _), [m, n, k, batch], [a, b, c]) =
            (self.lib, key.types, key.sizes, key.operands);
        let mut plan = Plan {
            lib,
            key: *key,
            // Only the alignment of the bias counts here.
            operation: self.describe(cu, key, BIAS_ALIGNMENT)?,
            layouts: [null_mut(); 3],
            preference: null_mut(),
            algorithm: sys::cublasLtMatmulAlgo_t { data: [0; 8] },
            workspace: 0,
        };
        let (mut best, mut found) = (MaybeUninit::<sys::cublasLtMatmulHeuristicResult_t>::zeroed(), 0);
        // SAFETY: each attribute has its documented type, and the plan destroys whatever has been made. Of the
        // result only plain numbers are read.
        unsafe {
            let shapes = [(a, input, m, k), (b, input, k, n), (c, output, m, n)];
            for (layout, (operand, dtype, rows, columns)) in plan.layouts.iter_mut().zip(shapes) {
                let (run, runs) = if operand.transposed { (rows, columns) } else { (columns, rows) };
                check(
                    cu,
                    lib.cublasLtMatrixLayoutCreate(
                        layout,
                        data_type(dtype),
                        run,
                        runs,
                        operand.stride as i64,
                    ),
                )?;
                if batch > 1 {
                    let (count, step) =
                        (CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET);
                    set!(cu, lib.cublasLtMatrixLayoutSetAttribute, *layout, count, batch as i32);
                    set!(
                        cu,
                        lib.cublasLtMatrixLayoutSetAttribute,
                        *layout,
                        step,
                        operand.batch_stride as i64
                    );
                }
            }
            check(cu, lib.cublasLtMatmulPreferenceCreate(&mut plan.preference))?;
            let limit = CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES;
            set!(cu, lib.cublasLtMatmulPreferenceSetAttribute, plan.preference, limit, key.workspace_limit);
            // Partial sums are never rounded to half precision.
            let reductions = match output.size() {
                2 => sys::cublasLtReductionScheme_t::CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE,
                _ => sys::cublasLtReductionScheme_t::CUBLASLT_REDUCTION_SCHEME_MASK,
            };
            for (attribute, value) in [
                (CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, reductions as u32),
                (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, b.address as u32),
                (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, a.address as u32),
                (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, c.address as u32),
                (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, c.address as u32),
            ] {
                set!(cu, lib.cublasLtMatmulPreferenceSetAttribute, plan.preference, attribute, value);
            }
            let ([a, b, c], best) = (plan.layouts, best.as_mut_ptr());
            let status = lib.cublasLtMatmulAlgoGetHeuristic(
                self.handle as _,
                plan.operation.1,
                b,
                a,
                c,
                c,
                plan.preference,
                1,
                best,
                &mut found,
            );
            if status.code == sys::Code::CUBLAS_STATUS_NOT_SUPPORTED as i32 || (status.is_ok() && found == 0)
            {
                return Ok(None);
            }
            check(cu, status)?;
            (plan.algorithm, plan.workspace) = ((*best).algo, (*best).workspaceSize as u64);
        }
        Ok(Some(plan))
    }

    pub fn gemm(
        &self,
        cu: &Bound,
        stream: CUstream,
        plan: &Plan,
        gemm: &Gemm,
        workspace: Span,
    ) -> Result<()> {
        let [alpha, beta] = [gemm.alpha, gemm.beta].map(|value| Scalar::new(gemm.input, value));
        let ([a, b, c], result) = (plan.layouts, gemm.c.address as *mut c_void);
        // Threads share a plan, and a descriptor holds the address of its bias.
        let own = (gemm.bias != 0).then(|| self.describe(cu, &plan.key, gemm.bias)).transpose()?;
        let operation = own.as_ref().unwrap_or(&plan.operation).1;
        // SAFETY: the plan is for this shape, and by the driver's contract all the memory is mapped.
        #[rustfmt::skip]
        let status = unsafe {
            self.lib.cublasLtMatmul(
                self.handle as _, operation, alpha.pointer(), gemm.b.address as _, b, gemm.a.address as _, a,
                beta.pointer(), result, c, result, c, &plan.algorithm, workspace.address as _,
                plan.workspace as usize, stream.cast(),
            )
        };
        check(cu, status)
    }
}

impl Drop for Plan {
    fn drop(&mut self) {
        let Ok(_in_flight) = exit::enter() else { return };
        // SAFETY: the descriptors are this plan's own, and launches have copied what they need.
        unsafe {
            for layout in self.layouts.into_iter().filter(|layout| !layout.is_null()) {
                let _ = self.lib.cublasLtMatrixLayoutDestroy(layout);
            }
            if !self.preference.is_null() {
                let _ = self.lib.cublasLtMatmulPreferenceDestroy(self.preference);
            }
        }
    }
}
