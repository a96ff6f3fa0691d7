//! The C functions. No panic leaves them, and an id that is stale or invented is harmless.

use std::ffi::c_void;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, LazyLock};

use dashmap::DashMap;

use super::Inner;
use super::block::free_detached;
use super::overdraft::Allotment;

/// What a library calls to use a [`ScopeAllocator`](super::ScopeAllocator), whose id is each one's first argument.
#[repr(C)]
#[derive(Debug)]
#[non_exhaustive]
pub struct AllocatorFunctions {
    /// `void *allocate(uint64_t id, size_t bytes)`: a block aligned to 256 bytes, or null if it is refused.
    pub allocate: extern "C" fn(u64, usize) -> *mut c_void,
    /// The same for C++ code that expects no null: a refusal throws `std::bad_alloc`, which the caller must catch.
    pub allocate_or_throw: unsafe extern "C-unwind" fn(u64, usize) -> *mut c_void,
    /// `void free(uint64_t id, void *block)`. The library's work on the block may still be queued.
    pub free: extern "C" fn(u64, *mut c_void),
}

pub(super) static FUNCTIONS: AllocatorFunctions = AllocatorFunctions { allocate, allocate_or_throw, free };

static ALLOCATORS: LazyLock<DashMap<u64, Arc<Inner>>> = LazyLock::new(DashMap::new);

/// libstdc++'s `std::__throw_bad_alloc()`, which a library that wants such an exception has loaded.
static THROW_BAD_ALLOC: LazyLock<Option<unsafe extern "C-unwind" fn()>> = LazyLock::new(|| {
    // SAFETY: the symbol has that type, and the library is never unloaded.
    unsafe {
        let library = Box::leak(Box::new(libloading::Library::new("libstdc++.so.6").ok()?));
        library.get(c"_ZSt17__throw_bad_allocv").ok().map(|symbol| *symbol)
    }
});

pub(super) fn register(allocator: &Arc<Inner>) {
    ALLOCATORS.insert(allocator.id, allocator.clone());
}

pub(super) fn unregister(id: u64) {
    ALLOCATORS.remove(&id);
}

fn find(id: u64) -> Option<Arc<Inner>> {
    ALLOCATORS.get(&id).map(|entry| entry.clone())
}

extern "C" fn allocate(id: u64, bytes: usize) -> *mut c_void {
    let address = catch_unwind(AssertUnwindSafe(|| find(id)?.allocate(bytes as u64)));
    address.ok().flatten().unwrap_or(0) as *mut c_void
}

pub(crate) fn allocate_or_overdraw(id: u64, bytes: usize) -> Allotment {
    let grant = catch_unwind(AssertUnwindSafe(|| Some(find(id)?.allocate_or_overdraw(bytes as u64))));
    grant.ok().flatten().unwrap_or(Allotment::Refused)
}

unsafe extern "C-unwind" fn allocate_or_throw(id: u64, bytes: usize) -> *mut c_void {
    let block = allocate(id, bytes);
    // SAFETY: this frame has nothing to drop, and the caller vouches for the rest.
    if block.is_null() { unsafe { throw_bad_alloc() } } else { block }
}

/// Returns null if the process has no libstdc++.
///
/// # Safety
///
/// The frames between this and the C++ code that catches the exception have nothing to drop.
pub(crate) unsafe extern "C-unwind" fn throw_bad_alloc() -> *mut c_void {
    if let Some(throw) = *THROW_BAD_ALLOC {
        // SAFETY: this frame has nothing to drop, and the caller vouches for the others.
        unsafe { throw() }
    }
    std::ptr::null_mut()
}

pub(crate) extern "C" fn free(id: u64, block: *mut c_void) {
    let _ = catch_unwind(AssertUnwindSafe(|| {
        if !block.is_null() && !find(id).is_some_and(|allocator| allocator.free(block as u64)) {
            free_detached(block as u64);
        }
    }));
}
