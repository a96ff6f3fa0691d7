//! Sends each piece of maths to the library that does it best.
//!
//! Small and batched products go to cuBLASLt, which needs no lock and next to no memory. A large one fills the
//! GPU by itself, so loses nothing by taking turns at a classic handle, whose choice of kernel is the better.

use std::ffi::c_void;
use std::ptr::null_mut;

use parking_lot::{MappedRwLockReadGuard, Mutex, RwLock, RwLockReadGuard, RwLockWriteGuard};
use smallvec::SmallVec;

use super::api::{self, CUstream, sys};
use super::bound::Bound;
use super::cublas::Cublas;
use super::cusolver::Cusolver;
use super::handles::{HandlePool, HandleTarget};
use super::lt::Lt;
use super::{Cuda, builtin, graph, module, nvrtc};
use crate::backend::*;
use crate::dtype::DType;
use crate::error::{Error, Result, ensure};

/// A product with every dimension at most this gains nothing from a workspace.
const TINY: u64 = 128;
/// The most workspace that a plan may ask of a context.
const WORKSPACE_LIMIT: u64 = 8 << 20;

/// A device's library handles and modules, each made on first use.
pub(super) struct Libraries {
    target: HandleTarget,
    lt: RwLock<Option<Lt>>,
    cublas: HandlePool<Cublas>,
    /// One at most, for vector calls, which use no workspace.
    for_captures: HandlePool<Cublas>,
    cusolver: HandlePool<Cusolver>,
    modules: Mutex<Vec<u64>>,
}

impl Libraries {
    pub fn new(target: HandleTarget) -> Self {
        let (lt, modules) = Default::default();
        let [cublas, for_captures] = [(); 2].map(|()| HandlePool::new(target));
        Self { target, lt, cublas, for_captures, cusolver: HandlePool::new(target), modules }
    }

    fn lt(&self, cu: &Bound) -> Result<MappedRwLockReadGuard<'_, Lt>> {
        if let Ok(lt) = RwLockReadGuard::try_map(self.lt.read(), Option::as_ref) {
            return Ok(lt);
        }
        let mut lt = self.lt.write();
        if lt.is_none() {
            *lt = Some(Lt::new(cu, self.target)?);
        }
        Ok(RwLockReadGuard::map(RwLockWriteGuard::downgrade(lt), |lt| lt.as_ref().expect("it was just made")))
    }

    pub fn forget(&self, stream: CUstream) {
        self.cublas.forget(stream);
        self.for_captures.forget(stream);
        self.cusolver.forget(stream);
    }

    pub fn trim(&self, cu: &Bound) -> Result<()> {
        self.cusolver.trim(cu).and(self.cublas.trim(cu))
    }

    pub fn clear(&self, cu: &Bound) {
        self.cusolver.clear(cu);
        self.cublas.clear(cu);
        self.for_captures.clear(cu);
        self.lt.write().take().into_iter().for_each(Lt::destroy);
        // SAFETY: the device's streams are gone, so no kernel is running.
        self.modules.lock().drain(..).for_each(|module| _ = unsafe { cu.cuModuleUnload(module as _) });
    }
}

/// Only cuBLASLt has epilogues.
fn is_for_lt(gemm: &Gemm) -> bool {
    !gemm.is_large() || gemm.epilogue().is_some()
}

fn workspace_limit(gemm: &Gemm) -> u64 {
    if !is_for_lt(gemm) || gemm.m.max(gemm.n).max(gemm.k) <= TINY { 0 } else { WORKSPACE_LIMIT }
}

fn without_epilogue(gemm: &Gemm) -> Gemm {
    Gemm { bias: 0, activation: Activation::None, ..*gemm }
}

impl Cuda {
    fn libraries(&self, device: usize) -> Result<(Bound<'_>, &Libraries)> {
        Ok((self.bind(device)?, &self.devices[device].libraries))
    }
}

impl Compute for Cuda {
    fn gemm_workspace(&self, device: usize, gemm: &Gemm) -> Result<u64> {
        if workspace_limit(gemm) == 0 {
            return Ok(0);
        }
        let (cu, libraries) = self.libraries(device)?;
        let plan = libraries.lt(&cu)?.plan(&cu, gemm, WORKSPACE_LIMIT)?;
        match plan {
            None if gemm.epilogue().is_some() => self.gemm_workspace(device, &without_epilogue(gemm)),
            _ => Ok(plan.map_or(0, |plan| plan.workspace)),
        }
    }

    fn gemm(&self, stream: RawStream, gemm: &Gemm, workspace: Span) -> Result<()> {
        let (cu, libraries) = self.libraries(stream.device)?;
        if is_for_lt(gemm) {
            let lt = libraries.lt(&cu)?;
            let mut plan = lt.plan(&cu, gemm, workspace_limit(gemm))?;
            if plan.as_ref().is_some_and(|plan| plan.workspace > workspace.bytes) {
                plan = lt.plan(&cu, gemm, 0)?;
            }
            if let Some(plan) = plan {
                return lt.gemm(&cu, stream.cu(), &plan, gemm, workspace);
            }
        }
        if let Some(job) = gemm.epilogue() {
            self.gemm(stream, &without_epilogue(gemm), workspace)?;
            return self.map_floats(stream, &job).map_err(Error::midway);
        }
        ensure!(!graph::is_capturing(), Unsupported, "cuBLASLt has no algorithm for a product");
        libraries.cublas.borrow(&cu, stream.cu())?.gemm(&cu, gemm)
    }

    fn map_floats(&self, stream: RawStream, job: &MapFloats) -> Result<()> {
        self.card(stream.device).opened()?.builtin.map_floats(&self.bind(stream.device)?, stream.cu(), job)
    }

    fn capture(&self, device: usize, enqueue: Enqueue<'_>) -> Result<Option<RawGraph>> {
        graph::capture(self, device, enqueue)
    }

    fn launch_graph(&self, stream: RawStream, graph: RawGraph) -> Result<()> {
        let cu = self.bind(stream.device)?;
        // SAFETY: the graph is alive, and by the driver's contract the memory that it names is mapped.
        cu.check(unsafe { cu.cuGraphLaunch(graph.0 as _, stream.cu()) })
    }

    fn destroy_graph(&self, device: usize, graph: RawGraph) {
        // SAFETY: the graph is ours, and the driver keeps it for the launches in flight.
        self.dispose(device, |cu| unsafe { cu.cuGraphExecDestroy(graph.0 as _) });
    }

    fn vector(&self, stream: RawStream, op: VectorOp, dtype: DType, x: u64, elements: u64) -> Result<()> {
        let (cu, libraries) = self.libraries(stream.device)?;
        let handles = if graph::is_capturing() { &libraries.for_captures } else { &libraries.cublas };
        handles.borrow(&cu, stream.cu())?.vector(&cu, op, dtype, x, elements)
    }

    fn rearrange(&self, stream: RawStream, job: &Rearrange) -> Result<()> {
        let cu = self.bind(stream.device)?;
        let kernel = self.card(stream.device).opened()?.builtin.rearrange;
        let blocks = (job.rows.div_ceil(32) * job.columns.div_ceil(32)).min(1 << 16) as u32;
        // SAFETY: this is the kernel's argument, and by the driver's contract both matrices are mapped.
        unsafe { builtin::launch(&cu, stream.cu(), kernel, blocks, *job) }
    }

    fn solver_workspace(&self, stream: RawStream, routine: &Routine) -> Result<u64> {
        let (cu, libraries) = self.libraries(stream.device)?;
        libraries.cusolver.borrow(&cu, stream.cu())?.workspace(&cu, routine)
    }

    fn solve(&self, stream: RawStream, routine: &Routine, workspace: Span) -> Result<()> {
        let (cu, libraries) = self.libraries(stream.device)?;
        libraries.cusolver.borrow(&cu, stream.cu())?.solve(&cu, routine, workspace)?;
        if routine.method == Method::LeastSquares {
            libraries.cublas.borrow(&cu, stream.cu())?.back_substitute(&cu, routine)?;
        }
        Ok(())
    }

    fn compile(&self, device: usize, name: &str, source: &str) -> Result<KernelImage> {
        nvrtc::compile(self.infos[device].compute_capability, name, source)
    }

    fn load_kernel(&self, device: usize, image: &KernelImage, name: &str) -> Result<RawKernel> {
        let (cu, libraries) = self.libraries(device)?;
        let module = match &image.cubin[..] {
            [] => module::load(&cu, module::c_string(&image.ptx)?.as_bytes_with_nul()),
            cubin => module::load(&cu, cubin),
        }?;
        let kernel = prepare(&cu, self.card(device).handle, module, name);
        match kernel {
            Ok(_) => libraries.modules.lock().push(module as u64),
            // SAFETY: nothing of the module has run.
            Err(_) => _ = unsafe { cu.cuModuleUnload(module) },
        }
        kernel
    }

    fn launch(&self, stream: RawStream, kernel: RawKernel, shape: &Geometry, values: &[&[u8]]) -> Result<()> {
        let cu = self.bind(stream.device)?;
        let Geometry { grid: [x, y, z], block: [width, height, depth], shared_bytes } = *shape;
        let mut values: SmallVec<[*mut c_void; 16]> =
            values.iter().map(|value| value.as_ptr() as _).collect();
        let (function, values) = (kernel.handle as _, values.as_mut_ptr());
        // SAFETY: the caller has checked the values against the kernel's parameters, and they are only read.
        let status = unsafe {
            cu.cuLaunchKernel(
                function,
                x,
                y,
                z,
                width,
                height,
                depth,
                shared_bytes,
                stream.cu(),
                values,
                null_mut(),
            )
        };
        const OUT_OF_RESOURCES: i32 = 701;
        ensure!(
            !matches!(status.code, api::INVALID_VALUE | OUT_OF_RESOURCES),
            InvalidArgument,
            "the kernel cannot run in a grid of {:?} with blocks of {:?}: {}",
            shape.grid,
            shape.block,
            cu.describe(status)
        );
        cu.check(status)
    }

    fn lend_handle(&self, stream: RawStream, library: Library) -> Result<u64> {
        let (cu, libraries) = self.libraries(stream.device)?;
        match library {
            Library::Cublas => libraries.cublas.lend(&cu, stream.cu()),
            Library::Cusolver => libraries.cusolver.lend(&cu, stream.cu()),
        }
    }

    fn return_handle(&self, stream: RawStream, library: Library, handle: u64) {
        if let Ok((cu, libraries)) = self.libraries(stream.device) {
            match library {
                Library::Cublas => libraries.cublas.take_back(&cu, handle),
                Library::Cusolver => libraries.cusolver.take_back(&cu, handle),
            }
        }
    }
}

/// Finds a kernel, and lets it have all the shared memory that the card allows.
fn prepare(cu: &Bound, card: api::CUdevice, module: api::CUmodule, name: &str) -> Result<RawKernel> {
    use sys::CUfunction_attribute::*;
    let function = module::function(cu, module, name)?;
    let most =
        cu.attribute(card, sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?;
    let (mut threads, mut fixed, mut dynamic) = (0, 0, 0);
    // SAFETY: the function is loaded, and the getters only write their numbers.
    unsafe {
        cu.check(cu.cuFuncGetAttribute(&mut threads, CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK, function))?;
        cu.check(cu.cuFuncGetAttribute(&mut fixed, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function))?;
        // If the driver refuses, the default limit stands.
        let limit = CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        let _ = cu.cuFuncSetAttribute(function, limit, most as i32 - fixed);
        cu.check(cu.cuFuncGetAttribute(&mut dynamic, limit, function))?;
    }
    Ok(RawKernel { handle: function as u64, max_threads: threads as u32, max_shared_bytes: dynamic as u32 })
}
