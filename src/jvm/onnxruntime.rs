//! `NativeOrt`, of the module `ctxpool-onnxruntime`: the parts of ONNX Runtime's C API that its Java binding lacks.
//!
//! Java passes the addresses of that library's objects, and vouches for them. Nothing here links against it.

use std::cell::Cell;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use parking_lot::Mutex;

use super::convert::Shape;
use crate::allocator::{self, Allotment};
use crate::error::{Result, err};

/// Places in the `OrtApi` table, which only ever grows at its end.
const GET_ERROR_MESSAGE: usize = 2;
const CLONE_SESSION_OPTIONS: usize = 12;
const RUN_OPTIONS_SET_TERMINATE: usize = 46;
const CREATE_TENSOR_WITH_DATA: usize = 49;
const CREATE_MEMORY_INFO: usize = 68;
const RELEASE_STATUS: usize = 93;
const RELEASE_SESSION_OPTIONS: usize = 100;
const REGISTER_ALLOCATOR: usize = 176;
const UNREGISTER_ALLOCATOR: usize = 177;

/// The last version of `OrtAllocator` that has only these three functions.
const ALLOCATOR_VERSION: u32 = 17;

/// The address of one of the library's objects. For a status, 0 is success.
type Pointer = usize;

/// Calls the function at a place in the table, as one with these parameters.
macro_rules! call {
    ($api:expr, $place:expr, ($($argument:expr => $type:ty),*) -> $result:ty) => {{
        let place = ($api as *const unsafe extern "C" fn($($type),*) -> $result).wrapping_add($place);
        // SAFETY: Java passes the table and live objects, and the types are those of onnxruntime_c_api.h.
        unsafe { (*place)($($argument),*) }
    }};
}

/// An `OrtAllocator`, and our own fields after it.
#[repr(C)]
struct Adapter {
    version: u32,
    allocate: unsafe extern "C-unwind" fn(&Adapter, usize) -> *mut c_void,
    free: extern "C" fn(&Adapter, *mut c_void),
    info: extern "C" fn(&Adapter) -> Pointer,
    memory_info: Pointer,
    allocator: AtomicU64,
}

/// The adapters of closed sessions. A result calls its session's when it is closed, however late, so none is freed.
/// That call needs no particular allocator.
static SPARE: Mutex<Vec<&'static Adapter>> = Mutex::new(Vec::new());

/// The run that a thread is in.
#[derive(Clone, Copy)]
struct CurrentRun {
    api: u64,
    options: Pointer,
    overdrawn: bool,
}

thread_local! {
    static CURRENT_RUN: Cell<Option<CurrentRun>> = const { Cell::new(None) };
}

unsafe extern "C-unwind" fn allocate(adapter: &Adapter, bytes: usize) -> *mut c_void {
    match (allocator::allocate_or_overdraw(adapter.allocator.load(SeqCst), bytes), CURRENT_RUN.get()) {
        (Allotment::Overdrawn(address), Some(run)) => {
            CURRENT_RUN.set(Some(CurrentRun { overdrawn: true, ..run }));
            // It only sets a flag, and cannot fail.
            call!(run.api, RUN_OPTIONS_SET_TERMINATE, (run.options => Pointer) -> Pointer);
            address as *mut c_void
        }
        (Allotment::Given(address) | Allotment::Overdrawn(address), _) => address as *mut c_void,
        // SAFETY: this frame has nothing to drop, and ONNX Runtime turns the exception into a status.
        (Allotment::Refused, _) => unsafe { allocator::throw_bad_alloc() },
    }
}

extern "C" fn free(adapter: &Adapter, block: *mut c_void) {
    allocator::free(adapter.allocator.load(SeqCst), block);
}

extern "C" fn info(adapter: &Adapter) -> Pointer {
    adapter.memory_info
}

fn check(api: u64, status: Pointer) -> Result<()> {
    if status == 0 {
        return Ok(());
    }
    let message = call!(api, GET_ERROR_MESSAGE, (status => Pointer) -> *const c_char);
    // SAFETY: the text lasts as long as the status.
    let error = err!(Driver, "ONNX Runtime: {}", unsafe { CStr::from_ptr(message) }.to_string_lossy());
    call!(api, RELEASE_STATUS, (status => Pointer) -> ());
    Err(error)
}

fn adapter_at(address: u64) -> &'static Adapter {
    // SAFETY: Java passes back what `adapter` gave it, and that is never freed.
    unsafe { &*(address as *const Adapter) }
}

natives! { onnxruntime_NativeOrt;
    /// An `OrtMemoryInfo` for a GPU, or with a negative `ordinal` for the CPU.
    plain fn memoryInfo(api: u64, ordinal: i32) -> u64 {
        let (name, mut made) = (if ordinal < 0 { c"Cpu" } else { c"Cuda" }, 0);
        // The zeros are OrtDeviceAllocator and OrtMemTypeDefault.
        let status = call!(api, CREATE_MEMORY_INFO, (name.as_ptr() => *const c_char, 0 => c_int,
            ordinal.max(0) => c_int, 0 => c_int, &mut made => &mut Pointer) -> Pointer);
        check(api, status).map(|()| made as u64)
    }

    plain fn adapter(memory_info: u64, allocator: u64) -> u64 {
        let (memory_info, mut spare) = (memory_info as Pointer, SPARE.lock());
        let adapter = match spare.iter().rposition(|adapter| adapter.memory_info == memory_info) {
            Some(at) => spare.swap_remove(at),
            None => {
                let (version, allocator) = (ALLOCATOR_VERSION, AtomicU64::new(0));
                Box::leak(Box::new(Adapter { version, allocate, free, info, memory_info, allocator }))
            }
        };
        adapter.allocator.store(allocator, SeqCst);
        Ok(std::ptr::from_ref(adapter) as u64)
    }

    plain fn recycle(adapter: u64) {
        SPARE.lock().push(adapter_at(adapter));
        Ok(())
    }

    plain fn register(api: u64, environment: u64, adapter: u64) {
        check(api, call!(api, REGISTER_ALLOCATOR, (environment as Pointer => Pointer, adapter as Pointer => Pointer) -> Pointer))
    }

    plain fn unregister(api: u64, environment: u64, adapter: u64) {
        let memory_info = adapter_at(adapter).memory_info;
        check(api, call!(api, UNREGISTER_ALLOCATOR, (environment as Pointer => Pointer, memory_info => Pointer) -> Pointer))
    }

    /// Has an overdraft on this thread stop the run that has these `OrtRunOptions`.
    plain fn beginRun(api: u64, options: u64) {
        CURRENT_RUN.set(Some(CurrentRun { api, options: options as Pointer, overdrawn: false }));
        Ok(())
    }

    /// Whether the run was overdrawn.
    plain fn endRun() -> bool {
        Ok(CURRENT_RUN.take().is_some_and(|run| run.overdrawn))
    }

    /// An `OrtValue` over memory that it does not own.
    plain fn tensor(api: u64, memory_info: u64, address: u64, bytes: u64, shape: Shape, element_type: i32) -> u64 {
        let mut made = 0;
        let status = call!(api, CREATE_TENSOR_WITH_DATA, (memory_info as Pointer => Pointer, address as Pointer => Pointer,
            bytes as usize => usize, shape.0.as_ptr() => *const u64, shape.0.len() => usize, element_type => c_int,
            &mut made => &mut Pointer) -> Pointer);
        check(api, status).map(|()| made as u64)
    }

    /// Copies session options, and releases those that the copy is to replace.
    plain fn copyOptions(api: u64, options: u64, replaced: u64) -> u64 {
        let mut made = 0;
        check(api, call!(api, CLONE_SESSION_OPTIONS, (options as Pointer => Pointer, &mut made => &mut Pointer) -> Pointer))?;
        call!(api, RELEASE_SESSION_OPTIONS, (replaced as Pointer => Pointer) -> ());
        Ok(made as u64)
    }
}
