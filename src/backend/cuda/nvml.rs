//! How much of a GPU's memory this process has, by NVML's account.
//!
//! NVML is locked along with CUDA during a full suspension, so it is asked only before one, and shut down again.

use std::ffi::{CString, c_char, c_uint, c_void};
use std::ptr::null_mut;
use std::sync::OnceLock;

use super::library::{self, functions};

/// `nvmlProcessInfo_v2_t`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(super) struct ProcessInfo {
    pid: c_uint,
    /// All ones where the driver does not know.
    used_bytes: u64,
    mig_instances: [c_uint; 2],
}

functions! {
    /// The functions of `libnvidia-ml`.
    struct Functions;
    unbound {
        fn nvmlInit_v2();
        fn nvmlShutdown();
        fn nvmlDeviceGetHandleByUUID(uuid: *const c_char, gpu: *mut *mut c_void);
        fn nvmlDeviceGetComputeRunningProcesses_v3(gpu: *mut c_void, count: *mut c_uint, all: *mut ProcessInfo);
    }
}

/// More than one GPU has contexts for.
const MOST_PROCESSES: usize = 1024;

/// For each GPU, the bytes that this process has there. `None` where NVML is absent or does not list it, which
/// also happens to a process that does have some: in a container, NVML may know it by the host's number.
pub(super) fn own_bytes(uuids: &[u128]) -> Vec<Option<u64>> {
    static FUNCTIONS: OnceLock<Option<Functions>> = OnceLock::new();
    let load = || library::keep(&["libnvidia-ml.so.1".into()]).ok().map(Functions::resolve);
    // SAFETY: this takes no arguments.
    let started = FUNCTIONS.get_or_init(load).as_ref().filter(|nvml| unsafe { nvml.nvmlInit_v2() }.is_ok());
    let Some(nvml) = started else { return vec![None; uuids.len()] };
    let bytes = uuids.iter().map(|&uuid| own_bytes_on(nvml, uuid)).collect();
    // SAFETY: NVML counts its users, so this ends only our own use.
    let _ = unsafe { nvml.nvmlShutdown() };
    bytes
}

fn own_bytes_on(nvml: &Functions, uuid: u128) -> Option<u64> {
    let hex = format!("{uuid:032x}");
    let name = ["GPU", &hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]].join("-");
    let (name, mut gpu) = (CString::new(name).ok()?, null_mut());
    let (mut all, mut count) = (vec![ProcessInfo::default(); MOST_PROCESSES], MOST_PROCESSES as c_uint);
    // SAFETY: the name is a C string, and the list has room for `count` entries.
    unsafe {
        nvml.nvmlDeviceGetHandleByUUID(name.as_ptr(), &mut gpu).ok().ok()?;
        nvml.nvmlDeviceGetComputeRunningProcesses_v3(gpu, &mut count, all.as_mut_ptr()).ok().ok()?;
    }
    let own = all.iter().take(count as usize).filter(|process| process.pid == std::process::id());
    own.map(|process| process.used_bytes).filter(|bytes| !matches!(*bytes, 0 | u64::MAX)).max()
}
