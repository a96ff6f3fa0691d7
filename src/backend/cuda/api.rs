//! The driver API, and what its result codes mean.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::sync::OnceLock;

pub(super) use cudarc::driver::sys::{CUcontext, CUdevice, CUevent, CUfunction, CUmodule, CUstream};

use super::library::{self, Status, Unloadable, functions};
use crate::error::{Error, err};

pub(super) mod sys {
    pub use cudarc::driver::sys::{CUresult as Code, *};
}

pub(super) const INVALID_VALUE: i32 = 1;
pub(super) const OUT_OF_MEMORY: i32 = 2;
pub(super) const STUB_LIBRARY: i32 = 34;
pub(super) const NO_DEVICE: i32 = 100;
pub(super) const NOT_READY: i32 = 600;
pub(super) const NOT_SUPPORTED: i32 = 801;

/// Whether a code leaves the context unusable: hardware faults, faults in a kernel, and a context that was
/// destroyed or cut off from outside.
pub(super) fn is_sticky(code: i32) -> bool {
    matches!(code, 214 | 220 | 226 | 700 | 702 | 709 | 710 | 714..=719 | 721 | 810 | 911)
}

functions! {
    /// The functions of `libcuda`.
    struct Functions;
    in sys {
        fn cuInit(flags: c_uint);
        fn cuDriverGetVersion(version: *mut c_int);
        fn cuDeviceGetCount(count: *mut c_int);
        fn cuDeviceGet(device: *mut CUdevice, ordinal: c_int);
        fn cuDeviceGetName(name: *mut c_char, length: c_int, device: CUdevice);
        fn cuDeviceGetUuid_v2(uuid: *mut sys::CUuuid, device: CUdevice);
        fn cuDeviceTotalMem_v2(bytes: *mut usize, device: CUdevice);
        fn cuDeviceGetAttribute(value: *mut c_int, attribute: sys::CUdevice_attribute, device: CUdevice);
        fn cuDeviceCanAccessPeer(can: *mut c_int, device: CUdevice, peer: CUdevice);
        fn cuDevicePrimaryCtxRetain(context: *mut CUcontext, device: CUdevice);
        fn cuDevicePrimaryCtxRelease_v2(device: CUdevice);
        fn cuDevicePrimaryCtxGetState(device: CUdevice, flags: *mut c_uint, active: *mut c_int);
        fn cuCtxGetCurrent(context: *mut CUcontext);
        fn cuCtxSetCurrent(context: CUcontext);
        fn cuCtxPushCurrent_v2(context: CUcontext);
        fn cuCtxPopCurrent_v2(context: *mut CUcontext);
        fn cuCtxSynchronize();
        fn cuCtxGetStreamPriorityRange(least: *mut c_int, greatest: *mut c_int);

        fn cuDeviceGetDevResource(device: CUdevice, all: *mut sys::CUdevResource, kind: sys::CUdevResourceType);
        fn cuDevSmResourceSplitByCount(
            groups: *mut sys::CUdevResource, count: *mut c_uint, input: *const sys::CUdevResource,
            remainder: *mut sys::CUdevResource, flags: c_uint, size: c_uint);
        fn cuDevResourceGenerateDesc(
            description: *mut sys::CUdevResourceDesc, resources: *mut sys::CUdevResource, count: c_uint);
        fn cuGreenCtxCreate(
            green: *mut sys::CUgreenCtx, description: sys::CUdevResourceDesc, device: CUdevice, flags: c_uint);
        fn cuGreenCtxDestroy(green: sys::CUgreenCtx);
        fn cuGreenCtxStreamCreate(stream: *mut CUstream, green: sys::CUgreenCtx, flags: c_uint, priority: c_int);

        fn cuMemGetInfo_v2(free: *mut usize, total: *mut usize);
        fn cuMemAddressReserve(address: *mut u64, bytes: usize, alignment: usize, hint: u64, flags: u64);
        fn cuMemAddressFree(address: u64, bytes: usize);
        fn cuMemCreate(memory: *mut u64, bytes: usize, properties: *const sys::CUmemAllocationProp, flags: u64);
        fn cuMemRetainAllocationHandle(memory: *mut u64, address: *mut c_void);
        fn cuMemRelease(memory: u64);
        fn cuMemMap(address: u64, bytes: usize, offset: usize, memory: u64, flags: u64);
        fn cuMemUnmap(address: u64, bytes: usize);
        fn cuMemSetAccess(address: u64, bytes: usize, access: *const sys::CUmemAccessDesc, count: usize);
        fn cuMemAlloc_v2(address: *mut u64, bytes: usize);
        fn cuMemFree_v2(address: u64);
        fn cuMemHostAlloc(address: *mut *mut c_void, bytes: usize, flags: c_uint);
        fn cuMemFreeHost(address: *mut c_void);
        fn cuMemHostRegister_v2(address: *mut c_void, bytes: usize, flags: c_uint);
        fn cuMemHostGetDevicePointer_v2(alias: *mut u64, address: *mut c_void, flags: c_uint);
        fn cuMemHostUnregister(address: *mut c_void);
        fn cuPointerGetAttribute(value: *mut c_void, attribute: sys::CUpointer_attribute, address: u64);
        fn cuMemcpyAsync(to: u64, from: u64, bytes: usize, stream: CUstream);
        fn cuMemcpy2DAsync_v2(copy: *const sys::CUDA_MEMCPY2D, stream: CUstream);
        fn cuMemsetD8Async(address: u64, value: u8, bytes: usize, stream: CUstream);

        fn cuStreamCreateWithPriority(stream: *mut CUstream, flags: c_uint, priority: c_int);
        fn cuStreamDestroy_v2(stream: CUstream);
        fn cuStreamQuery(stream: CUstream);
        fn cuStreamSynchronize(stream: CUstream);
        fn cuStreamWaitEvent(stream: CUstream, event: CUevent, flags: c_uint);
        fn cuEventCreate(event: *mut CUevent, flags: c_uint);
        fn cuEventDestroy_v2(event: CUevent);
        fn cuEventRecord(event: CUevent, stream: CUstream);
        fn cuEventQuery(event: CUevent);
        fn cuEventSynchronize(event: CUevent);

        fn cuStreamBeginCapture_v2(stream: CUstream, mode: sys::CUstreamCaptureMode);
        fn cuStreamEndCapture(stream: CUstream, graph: *mut sys::CUgraph);
        fn cuGraphInstantiateWithFlags(runnable: *mut sys::CUgraphExec, graph: sys::CUgraph, flags: u64);
        fn cuGraphDestroy(graph: sys::CUgraph);
        fn cuGraphLaunch(runnable: sys::CUgraphExec, stream: CUstream);
        fn cuGraphExecDestroy(runnable: sys::CUgraphExec);

        fn cuModuleLoadDataEx(
            module: *mut CUmodule, image: *const c_void, count: c_uint, options: *mut sys::CUjit_option,
            values: *mut *mut c_void);
        fn cuModuleUnload(module: CUmodule);
        fn cuModuleGetFunction(function: *mut CUfunction, module: CUmodule, name: *const c_char);
        fn cuFuncGetAttribute(value: *mut c_int, attribute: sys::CUfunction_attribute, function: CUfunction);
        fn cuFuncSetAttribute(function: CUfunction, attribute: sys::CUfunction_attribute, value: c_int);
        fn cuLaunchKernel(
            function: CUfunction, grid_x: c_uint, grid_y: c_uint, grid_z: c_uint, block_x: c_uint,
            block_y: c_uint, block_z: c_uint, shared_bytes: c_uint, stream: CUstream,
            parameters: *mut *mut c_void, extra: *mut *mut c_void);
    }
    unbound {
        fn cuEventElapsedTime(milliseconds: *mut f32, start: CUevent, end: CUevent);
        fn cuGetErrorName(code: c_int, name: *mut *const c_char);
        fn cuGetErrorString(code: c_int, text: *mut *const c_char);
        fn cuCheckpointProcessGetState(pid: c_int, state: *mut c_int);
        fn cuCheckpointProcessLock(pid: c_int, arguments: *mut [u64; 8]);
        fn cuCheckpointProcessCheckpoint(pid: c_int, arguments: *mut [u64; 8]);
        fn cuCheckpointProcessRestore(pid: c_int, arguments: *mut [u64; 8]);
        fn cuCheckpointProcessUnlock(pid: c_int, arguments: *mut [u64; 8]);
    }
}

/// The loaded driver.
pub(super) struct Api {
    functions: Functions,
    /// The newest CUDA that it serves, as 1000 × major + 10 × minor.
    pub version: u32,
}

impl std::ops::Deref for Api {
    type Target = Functions;

    fn deref(&self) -> &Functions {
        &self.functions
    }
}

/// Loads the driver, without initialising it.
pub(super) fn get() -> Result<&'static Api, &'static Unloadable> {
    static API: OnceLock<Result<Api, Unloadable>> = OnceLock::new();
    let load = || {
        // The unversioned name can be the toolkit's stub.
        let functions = Functions::resolve(library::keep(&["libcuda.so.1".into()])?);
        let mut version = 0;
        // SAFETY: this only writes the number. A driver that cannot tell it fails in cuInit too.
        let _ = unsafe { functions.cuDriverGetVersion(&mut version) };
        Ok(Api { functions, version: version as u32 })
    };
    API.get_or_init(load).as_ref()
}

impl Api {
    /// The newest CUDA that it serves, such as "12.4".
    pub fn release(&self) -> String {
        format!("{}.{}", self.version / 1000, self.version % 1000 / 10)
    }

    /// Whether anyone in the process has the card's primary context open.
    pub fn is_active(&self, card: CUdevice) -> Result<bool, Error> {
        let mut active = 0;
        // SAFETY: this only writes the state.
        self.check(unsafe { self.cuDevicePrimaryCtxGetState(card, &mut 0, &mut active) })?;
        Ok(active != 0)
    }

    /// A failed call in the driver's own words.
    pub fn describe(&self, status: Status) -> String {
        let Status { code, call } = status;
        if code == Status::MISSING {
            return format!("the NVIDIA driver, made for CUDA {}, has no {call}; update it", self.release());
        }
        let (mut name, mut text) = (std::ptr::null(), std::ptr::null());
        // SAFETY: on success each call gives a static C string.
        unsafe {
            if self.cuGetErrorName(code, &mut name).is_ok() && self.cuGetErrorString(code, &mut text).is_ok()
            {
                let [name, text] = [name, text].map(|words| CStr::from_ptr(words).to_string_lossy());
                return format!("{call} failed with {name} ({text})");
            }
        }
        format!("{call} failed with code {code}")
    }

    /// The error for a failed call that concerns no open device.
    pub fn error(&self, status: Status) -> Error {
        match status.code {
            Status::MISSING | NOT_SUPPORTED => err!(Unsupported, "{}", self.describe(status)),
            OUT_OF_MEMORY => err!(OutOfMemory, "{}", self.describe(status)),
            _ => err!(Driver, "{}", self.describe(status)),
        }
    }

    pub fn check(&self, status: Status) -> Result<(), Error> {
        status.ok().map_err(|status| self.error(status))
    }

    pub fn attribute(&self, device: CUdevice, attribute: sys::CUdevice_attribute) -> Result<u32, Error> {
        let mut value = 0;
        // SAFETY: this only writes the number.
        self.check(unsafe { self.cuDeviceGetAttribute(&mut value, attribute, device) })?;
        Ok(value as u32)
    }
}
