//! Device and pinned memory, and the order of its uses.
//!
//! Public methods pass the gate and retry a shortage through [`ladder`]. Crate-private ones do neither: their caller
//! holds a pass or the cut. Nothing calls the driver from `Drop`, because a drop can come at any time, suspension
//! included; what needs the driver waits for [`Memory::sweep`].
//!
//! Stream ordering is explained in [`ordering`], and lock order in [`crate::gate`].
//!
//! Three words recur. An *arena* is a range of reserved addresses. A *piece* is what one driver call maps in it. A
//! *region* is the memory of one evictable scope.

mod arena;
mod backing;
mod budget;
mod buffer;
mod classes;
mod copier;
mod device;
mod heap;
mod ladder;
mod limits;
#[allow(unsafe_code)]
mod mapping;
mod names;
mod ordering;
mod parking;
mod peer;
#[allow(unsafe_code)]
mod pinned;
mod ranges;
mod raw;
mod region;
mod region_arenas;
#[cfg(test)]
mod region_model;
mod region_stats;
mod requests;
mod retained;
mod scope_set;
mod staging;
mod temp;
mod torn;

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

pub(crate) use backing::LARGEST_PIECE;
pub use buffer::Buffer;
pub(crate) use copier::{Copier, Destination, ENGINE_BYTES, Gather, Route, enqueue};
pub(crate) use device::Init;
pub use device::{Device, MemoryStats};
pub(crate) use heap::{Heap, Kind, Usage, block_size};
pub(crate) use ladder::Loan;
pub(crate) use limits::Limits;
pub(crate) use mapping::{Mapping, available_memory};
pub(crate) use names::{Frozen, Names};
pub(crate) use ordering::{Use, lend, lend_again, submit};
pub(crate) use parking::{Placement, Transit};
pub use peer::PeerAccess;
pub use pinned::PinnedBuffer;
pub(crate) use pinned::{HostMemory, PinnedMemory};
pub(crate) use raw::RawBlock;
pub(crate) use region::{Departure, Exposure, Phase, Pin, Region, Regions, Share};
pub use region_stats::{Residency, ResidencyStats};
pub(crate) use requests::{
    Goal, Need, Pager, PressureStage, Queued, Readiness, RequestTerms, RoomRequest, RoomRequests, Verdict,
    is_impatient,
};
pub use retained::RetainedMemory;
pub(crate) use scope_set::{LeasedScopes, ScopeSet};
pub(crate) use staging::{Chunk, LONG_PIECE, PIECE, Staging};
pub(crate) use temp::{CachedPinned, PinnedCache, TempMemory, unless_short};
pub(crate) use torn::{Overwriter, TornScopes};

use crate::backend::Driver;
use crate::error::{Result, err};
use crate::gate::Gate;
use crate::stream::Poller;

/// What a runtime's devices have in common.
pub(crate) struct Shared {
    pub driver: Arc<dyn Driver>,
    pub gate: Arc<Gate>,
    pub limits: Limits,
    pub names: Names,
    pub torn: TornScopes,
    pub requests: Arc<RoomRequests>,
    pub host: Arc<HostMemory>,
    pub pinned_cache: PinnedCache,
    pub staging: Staging,
    pub poller: Arc<Poller>,
    /// How many loans of device memory are out, how many have ended, and how many callers are waiting for them.
    loans: AtomicU64,
    repaid: AtomicU64,
    loans_wanted: AtomicU64,
    /// How far each waiting Java thread's retries have got, by its id. See [`ladder`].
    ladders: parking_lot::Mutex<HashMap<u64, ladder::Ladder>>,
    /// Read by whoever relies on a peer grant, and written to revoke one. See [`peer`].
    grants: parking_lot::RwLock<()>,
}

/// All of a runtime's memory.
pub(crate) struct Memory {
    pub shared: Arc<Shared>,
    pub devices: Vec<Device>,
}

impl Memory {
    /// Opens no device.
    pub fn new(driver: Arc<dyn Driver>, gate: Arc<Gate>, limits: Limits) -> Memory {
        let host = HostMemory::new(driver.clone(), limits.host);
        let shared = Arc::new(Shared {
            staging: Staging::new(host.clone()),
            poller: Poller::new(gate.clone()),
            driver,
            gate,
            limits,
            host,
            names: Names::default(),
            torn: TornScopes::default(),
            requests: Arc::default(),
            pinned_cache: PinnedCache::default(),
            loans: AtomicU64::new(0),
            repaid: AtomicU64::new(0),
            loans_wanted: AtomicU64::new(0),
            ladders: Default::default(),
            grants: Default::default(),
        });
        let count = shared.driver.devices().len();
        let devices = (0..count).map(|index| Device::new(Heap::new(shared.clone(), index))).collect();
        Memory { shared, devices }
    }

    pub fn device(&self, index: usize) -> Result<&Device> {
        self.devices.get(index).ok_or_else(|| no_such_device(index, self.devices.len()))
    }

    /// The devices that have been opened.
    pub fn open_heaps(&self) -> impl Iterator<Item = &Arc<Heap>> {
        self.devices.iter().map(Device::heap).filter(|heap| heap.is_open())
    }

    /// Frees the streams, regions and pinned memory that were dropped and are no longer in use, if the gate allows.
    pub fn sweep(&self) {
        let dropped = self.shared.host.has_dropped()
            || self.open_heaps().any(|heap| heap.streams.has_retired() || heap.untidy.load(SeqCst));
        if dropped && let Some(_pass) = self.shared.gate.try_enter() {
            for heap in self.open_heaps() {
                heap.streams.sweep();
                heap.sweep_regions();
            }
            self.shared.host.sweep();
        }
    }

    /// Frees everything, once the gate is closed. With `driver_usable` false, leaks what needs the driver.
    pub fn close(&self, driver_usable: bool) {
        self.shared.names.close_under("");
        drop(std::mem::take(&mut *self.shared.ladders.lock()));
        self.shared.requests.take_news();
        if driver_usable {
            for heap in self.open_heaps() {
                if let Err(error) = heap.drain_own() {
                    log::debug!("closing a device that did not drain: {error}");
                }
            }
        }
        self.shared.poller.close();
        self.shared.staging.clear();
        self.shared.pinned_cache.release();
        self.shared.host.close(driver_usable);
        self.devices.iter().for_each(|device| device.heap().close_unless_retained(driver_usable));
    }
}

pub(crate) fn no_such_device(index: impl std::fmt::Display, count: usize) -> crate::Error {
    err!(InvalidArgument, "there is no device {index}: this runtime has devices 0 to {}", count - 1)
}
