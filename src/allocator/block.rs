//! A block that a library has been given.

use std::alloc::Layout;
use std::sync::LazyLock;

use dashmap::DashMap;

use crate::error::{Bytes, Result, err};
use crate::memory::RawBlock;

/// What a device's blocks are aligned to.
const ALIGNMENT: usize = 256;

/// Host memory that the library has, and no allocator counts any more.
static DETACHED: LazyLock<DashMap<u64, HostBytes>> = LazyLock::new(DashMap::new);

pub(super) struct Block {
    pub raw: RawBlock,
    /// On the host back end, the memory that the library really gets, while `raw` only counts against the limits. A
    /// run's results stay in their blocks there, and may be read even while the runtime is suspended or after it has
    /// closed.
    pub host: Option<HostBytes>,
    /// The run that it counts towards, and whether that run's own thread took it.
    pub run: u64,
    pub by_own_thread: bool,
}

pub(super) struct HostBytes {
    address: u64,
    layout: Layout,
}

impl Block {
    pub fn address(&self) -> u64 {
        self.host.as_ref().map_or(self.raw.span().address, |host| host.address)
    }

    pub fn bytes(&self) -> u64 {
        self.raw.span().bytes
    }
}

impl HostBytes {
    pub fn new(bytes: u64) -> Result<HostBytes> {
        let short = || err!(OutOfMemory, "the host has no room for {}", Bytes(bytes));
        let layout = Layout::from_size_align(bytes.max(1) as usize, ALIGNMENT).map_err(|_| short())?;
        // SAFETY: the size is not zero.
        let address = unsafe { std::alloc::alloc(layout) } as u64;
        (address != 0).then(|| HostBytes { address, layout }).ok_or_else(short)
    }

    /// Leaves it to [`free_detached`].
    pub fn detach(self) -> u64 {
        let address = self.address;
        DETACHED.insert(address, self);
        address
    }
}

impl Drop for HostBytes {
    fn drop(&mut self) {
        // SAFETY: `new` allocated it with this layout.
        unsafe { std::alloc::dealloc(self.address as *mut u8, self.layout) }
    }
}

pub(super) fn free_detached(address: u64) {
    DETACHED.remove(&address);
}
