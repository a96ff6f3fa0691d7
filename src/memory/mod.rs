//! Device and pinned memory, and the order of its uses.
//!
//! Public methods pass the gate and climb the out-of-memory ladder. Crate-private ones do neither: their
//! caller holds a pass or the cut. Nothing calls the driver from `Drop`, because a drop can come at any time,
//! suspension included; what needs the driver waits for [`Memory::sweep`].
//!
//! Stream ordering is explained in [`ordering`], and lock order in [`crate::gate`].

mod arena;
mod buffer;
mod copier;
mod device;
mod heap;
mod ladder;
mod mapping;
mod names;
mod ordering;
mod parking;
mod peer;
mod pinned;
mod ranges;
mod staging;
mod temp;

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

pub(crate) use arena::BACKING;
pub use buffer::Buffer;
pub(crate) use copier::{Copier, Gather, Route, Target, enqueue};
pub(crate) use device::Init;
pub use device::{Device, MemoryStats};
pub(crate) use heap::{Frozen, Heap, Kind, Usage};
pub(crate) use ladder::Loan;
pub(crate) use mapping::{Mapping, available_memory};
pub(crate) use names::Names;
pub(crate) use ordering::{Use, lend, submit};
pub use peer::PeerAccess;
pub use pinned::PinnedBuffer;
pub(crate) use pinned::{HostMemory, PinnedMemory};
pub(crate) use staging::{Chunk, PIECE, Staging};
pub(crate) use temp::{CachedPinned, PinnedCache, TempMemory, unless_short};

use crate::backend::Driver;
use crate::error::{Result, err};
use crate::gate::Gate;
use crate::stream::Poller;

/// For data that one thread uses nearly always, and holds for a few instructions. Unlocking is a plain store,
/// which halves the cost of an ordinary mutex.
pub(crate) type BriefLock<T> = spin::mutex::SpinMutex<T, spin::Yield>;

/// What a runtime's devices have in common.
pub(crate) struct Shared {
    pub driver: Arc<dyn Driver>,
    pub gate: Arc<Gate>,
    pub names: Names,
    pub host: Arc<HostMemory>,
    pub staging: Staging,
    pub poller: Arc<Poller>,
    /// How many loans of device memory are out, and how many have ended.
    loans: AtomicU64,
    repaid: AtomicU64,
    /// Read by whoever relies on a peer grant, and written to revoke one. See [`peer`].
    grants: parking_lot::RwLock<()>,
}

/// All of a runtime's memory.
pub(crate) struct Memory {
    pub shared: Arc<Shared>,
    pub devices: Vec<Device>,
}

impl Memory {
    /// Opens no device. `limit` caps the bytes in each one's buffers.
    pub fn new(driver: Arc<dyn Driver>, gate: Arc<Gate>, limit: Option<u64>) -> Memory {
        let host = HostMemory::new(driver.clone());
        let (staging, poller) = (Staging::new(host.clone()), Poller::new(gate.clone()));
        let (names, loans, repaid, grants) = Default::default();
        let shared = Arc::new(Shared { driver, gate, names, host, staging, poller, loans, repaid, grants });
        let count = shared.driver.devices().len();
        let devices = (0..count).map(|index| Device::new(Heap::new(shared.clone(), index, limit))).collect();
        Memory { shared, devices }
    }

    pub fn device(&self, index: usize) -> Result<&Device> {
        self.devices.get(index).ok_or_else(|| no_such_device(index, self.devices.len()))
    }

    /// The devices that have been opened.
    pub fn open_heaps(&self) -> impl Iterator<Item = &Arc<Heap>> {
        self.devices.iter().map(Device::heap).filter(|heap| heap.is_open())
    }

    /// Frees the streams and pinned memory that were dropped and are no longer in use, if the gate allows.
    pub fn sweep(&self) {
        let dropped =
            self.shared.host.has_dropped() || self.open_heaps().any(|heap| heap.streams.has_retired());
        if let Some(_pass) = dropped.then(|| self.shared.gate.try_enter()).flatten() {
            self.open_heaps().for_each(|heap| heap.streams.sweep());
            self.shared.host.sweep();
        }
    }

    /// Frees everything, once the gate is closed. With `driver_usable` false, leaks what needs the driver.
    pub fn close(&self, driver_usable: bool) {
        self.shared.names.close_under("");
        if driver_usable {
            for heap in self.open_heaps() {
                if let Err(error) = heap.drain_own() {
                    log::debug!("closing a device that did not drain: {error}");
                }
            }
        }
        self.shared.poller.close();
        self.shared.staging.clear();
        self.shared.host.close(driver_usable);
        self.devices.iter().for_each(|device| device.heap().close(driver_usable));
    }
}

pub(crate) fn no_such_device(index: impl std::fmt::Display, count: usize) -> crate::Error {
    err!(InvalidArgument, "there is no device {index}: this runtime has devices 0 to {}", count - 1)
}
