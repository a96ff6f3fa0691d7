//! One device's allocator.
//!
//! There are two arenas: named buffers have one at a fixed base, so that a new process gets the same
//! addresses, and everything else shares the other. Freed blocks wait in a *lane*, chosen by the caller that
//! allocated them, where the next request of that size finds them without touching anything shared. They
//! go back to their arena before it maps more memory.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};

use crossbeam_utils::CachePadded;
use parking_lot::{Mutex, MutexGuard};

use super::arena::{Arena, BACKING};
use super::{BriefLock, Shared};
use crate::backend::{DeviceInfo, Driver, Span, StreamPriority};
use crate::error::{Bytes, Detail, Error, ErrorKind, Result, ensure, err};
use crate::gate::Caller;
use crate::stream::{Marks, Stream, Streams};

/// Where device 0's named buffers live. Further devices go downwards, away from executables.
const NAMED_BASE: u64 = 0x5000_0000_0000;
const LARGEST_ARENA: u64 = 512 << 30;
/// What CUDA libraries expect of a pointer from `cudaMalloc`.
const ALIGNMENT: u64 = 256;
pub(super) const LANES: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Named,
    Anonymous,
    /// The library's own workspace: outside the limit and the figures.
    Scratch,
}

pub(crate) struct Heap {
    pub shared: Arc<Shared>,
    pub index: usize,
    pub limit: Option<u64>,
    open: AtomicBool,
    pub(super) core: Mutex<HeapCore>,
    lanes: [CachePadded<BriefLock<LaneCache>>; LANES],
    pub streams: Streams,
    mapped: AtomicU64,
    /// Device memory that checkpoints have borrowed. See [`super::ladder`].
    pub(super) lent: AtomicU64,
    /// The devices that may reach this one's buffers. Changed under the core's lock.
    pub(super) peers: Mutex<Vec<usize>>,
    /// The buffers that the embedder has found unreachable and still open.
    pub(super) leaks: AtomicU64,
}

#[derive(Default)]
pub(super) struct HeapCore {
    /// Named, then the rest.
    pub arenas: Option<[Arena; 2]>,
    /// Bytes out of the arenas for buffers, those that wait in lanes included.
    held: u64,
    /// While above 0, freed named blocks are not reused.
    frozen: u32,
    closed: bool,
}

#[derive(Default)]
struct LaneCache {
    /// Freed anonymous blocks by size.
    cached: BTreeMap<u64, Vec<(u64, Marks)>>,
    /// Other freed blocks. They wait here so that freeing never waits for the core.
    pending: Vec<(Kind, Span, Marks)>,
    usage: Usage,
}

/// What is in live buffers.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Usage {
    pub named_bytes: u64,
    pub anonymous_bytes: u64,
    pub buffers: u64,
}

/// Keeps closed named buffers' memory from reuse, and so readable, until dropped.
pub(crate) struct Frozen(Arc<Heap>);

impl Drop for Frozen {
    fn drop(&mut self) {
        self.0.core.lock().frozen -= 1;
    }
}

/// The current caller's lane.
#[inline]
pub(super) fn own_lane() -> usize {
    Caller::current().id as usize % LANES
}

#[inline]
pub(super) fn block_size(bytes: u64) -> u64 {
    bytes.max(1).next_multiple_of(ALIGNMENT)
}

impl Heap {
    pub(super) fn new(shared: Arc<Shared>, index: usize, limit: Option<u64>) -> Arc<Heap> {
        Arc::new(Heap {
            streams: Streams::new(shared.driver.clone(), index),
            shared,
            index,
            limit,
            open: AtomicBool::new(false),
            core: Mutex::default(),
            lanes: std::array::from_fn(|_| CachePadded::default()),
            mapped: AtomicU64::new(0),
            lent: AtomicU64::new(0),
            peers: Mutex::default(),
            leaks: AtomicU64::new(0),
        })
    }

    pub fn driver(&self) -> &dyn Driver {
        &*self.shared.driver
    }

    pub fn info(&self) -> &DeviceInfo {
        &self.driver().devices()[self.index]
    }

    /// The most that buffers could ever take.
    pub fn capacity(&self) -> u64 {
        self.info().total_memory.min(self.limit.unwrap_or(u64::MAX))
    }

    pub fn is_open(&self) -> bool {
        self.open.load(SeqCst)
    }

    /// Opens the device on first use.
    pub fn open(&self) -> Result<()> {
        if self.is_open() { Ok(()) } else { self.open_core().map(drop) }
    }

    pub(super) fn open_core(&self) -> Result<MutexGuard<'_, HeapCore>> {
        let mut core = self.core.lock();
        if core.closed {
            return Err(err!(InvalidState, "the runtime is closed"));
        }
        if core.arenas.is_none() {
            let driver = self.driver();
            driver.open(self.index)?;
            self.open.store(true, SeqCst);
            // Several times the memory, so that addresses never run out before memory does.
            let bytes =
                self.info().total_memory.saturating_mul(4).clamp(BACKING, LARGEST_ARENA).next_power_of_two();
            let base = NAMED_BASE.saturating_sub(self.index as u64 * LARGEST_ARENA);
            let named = Arena::reserve(driver, self.index, base, bytes)?;
            match Arena::reserve(driver, self.index, 0, bytes) {
                Ok(other) => core.arenas = Some([named, other]),
                Err(error) => {
                    named.destroy(driver);
                    return Err(error);
                }
            }
        }
        Ok(core)
    }

    pub fn create_stream(&self, priority: StreamPriority) -> Result<Arc<Stream>> {
        self.open().and_then(|()| self.streams.create(priority))
    }

    /// See [`Streams::service`].
    pub fn service_stream(&self) -> Result<Arc<Stream>> {
        self.open().and_then(|()| self.streams.service(own_lane()))
    }

    /// Waits for all of this runtime's work on the device. Every mark made so far is then known finished.
    pub fn drain_own(&self) -> Result<()> {
        self.streams.marks().synchronize()
    }

    /// Takes a block for `bytes`, at `wanted` if that is free. Its marks must precede its first use.
    pub(super) fn allocate(
        &self,
        lane: usize,
        kind: Kind,
        bytes: u64,
        wanted: Option<u64>,
    ) -> Result<(u64, Marks)> {
        if let Some(block) = (kind == Kind::Anonymous).then(|| self.reuse(lane, bytes)).flatten() {
            return Ok(block);
        }
        let mut core = self.open_core()?;
        let block = self.carve(&mut core, kind, bytes, wanted);
        self.count_mapped(&core);
        drop(core);
        if block.is_ok() {
            self.lanes[lane].lock().usage.add(kind, bytes);
        }
        block
    }

    /// Takes an anonymous block that waits in the lane. Until it is drained such a block counts as occupied, so
    /// this needs no pass.
    #[inline]
    pub(super) fn reuse(&self, lane: usize, bytes: u64) -> Option<(u64, Marks)> {
        let mut lane = self.lanes[lane].lock();
        let block = lane.cached.get_mut(&block_size(bytes))?.pop()?;
        lane.usage.add(Kind::Anonymous, bytes);
        Some(block)
    }

    fn carve(
        &self,
        core: &mut HeapCore,
        kind: Kind,
        bytes: u64,
        wanted: Option<u64>,
    ) -> Result<(u64, Marks)> {
        let size = block_size(bytes);
        let counted = if kind == Kind::Scratch { 0 } else { size };
        if counted > self.capacity() || size > self.info().total_memory {
            return Err(self.shortage(bytes, Detail::None));
        }
        let short = Detail::Shortage { device: self.index, bytes };
        let fits =
            |core: &HeapCore| counted == 0 || core.held + self.lent.load(SeqCst) + counted <= self.capacity();
        let place = |core: &mut HeapCore| {
            let arena = core.arena(kind);
            let at = |address| Span { address, bytes: size };
            let wanted = wanted
                .filter(|&address| address % ALIGNMENT == 0 && arena.free.containing(at(address)).is_some());
            let span = at(wanted.or_else(|| arena.free.best_fit(size))?);
            Some((span, arena.missing(span)))
        };
        // Named placement must not depend on what happens to be waiting in the lanes.
        if kind == Kind::Named {
            self.drain_lanes(core, false);
        }
        let mut placed = place(core).filter(|(_, missing)| missing.is_empty() && fits(core));
        if placed.is_none() {
            self.drain_lanes(core, true);
            placed = place(core).filter(|_| fits(core));
        }
        let (span, missing) = placed.ok_or_else(|| self.shortage(bytes, short))?;

        let marks = core.arena(kind).free.take(span).expect("the span was found free");
        if !missing.is_empty()
            && let Err(error) = self.back(core, kind, &missing)
        {
            core.arena(kind).free.give(span, marks);
            self.count_mapped(core);
            return Err(if error.kind() == ErrorKind::OutOfMemory {
                self.shortage(bytes, short)
            } else {
                error
            });
        }
        core.held += counted;
        Ok((span.address, marks))
    }

    /// Maps pieces, giving up empty ones first where the device or the limit has no room for both.
    fn back(&self, core: &mut HeapCore, kind: Kind, pieces: &[u64]) -> Result<()> {
        let (driver, peers) = (self.driver(), self.peers.lock().clone());
        let needed = pieces.len() as u64 * BACKING;
        let map = |core: &mut HeapCore| {
            // Finding out piece by piece would leave other libraries no memory meanwhile.
            ensure!(pieces.len() == 1 || needed <= driver.free_memory(self.index)?, OutOfMemory, "no room");
            core.arena(kind).map(driver, pieces, &peers)
        };
        if self.mapped.load(SeqCst) + needed <= self.capacity().saturating_add(2 * BACKING) {
            match map(core) {
                Err(error) if error.kind() == ErrorKind::OutOfMemory => {}
                outcome => return outcome,
            }
        }
        core.arenas.iter_mut().flatten().try_for_each(|arena| arena.trim(driver))?;
        map(core)
    }

    /// Takes a block back. Makes no driver call and waits for no allocation.
    #[inline]
    pub(super) fn free(&self, lane: usize, kind: Kind, address: u64, bytes: u64, marks: Marks) {
        let size = block_size(bytes);
        let mut lane = self.lanes[lane].lock();
        lane.usage.remove(kind, bytes);
        match kind {
            Kind::Anonymous => lane.cached.entry(size).or_default().push((address, marks)),
            _ => lane.pending.push((kind, Span { address, bytes: size }, marks)),
        }
    }

    /// Returns freed blocks to their arenas: the pending ones, and with `cached` the rest too.
    pub(super) fn drain_lanes(&self, core: &mut HeapCore, cached: bool) {
        for lane in &self.lanes {
            let mut lane = lane.lock();
            let mut blocks: Vec<_> =
                lane.pending.extract_if(.., |block| core.frozen == 0 || block.0 != Kind::Named).collect();
            let sizes = if cached { std::mem::take(&mut lane.cached) } else { BTreeMap::new() };
            drop(lane);
            for (bytes, same_size) in sizes {
                let spans = same_size
                    .into_iter()
                    .map(|(address, marks)| (Kind::Anonymous, Span { address, bytes }, marks));
                blocks.extend(spans);
            }
            for (kind, span, marks) in blocks {
                core.held -= if kind == Kind::Scratch { 0 } else { span.bytes };
                core.arena(kind).free.give(span, marks);
            }
        }
    }

    pub(super) fn count_mapped(&self, core: &HeapCore) {
        let pieces: usize = core.arenas.iter().flatten().map(|arena| arena.mapped.len()).sum();
        self.mapped.store(pieces as u64 * BACKING, SeqCst);
    }

    /// Gives the driver every piece that holds nothing, and returns how many bytes that was.
    pub fn trim(&self) -> Result<u64> {
        let mut core = self.core.lock();
        if core.arenas.is_none() {
            return Ok(0);
        }
        let before = self.mapped_bytes();
        self.drain_lanes(&mut core, true);
        let outcome = core.arenas.iter_mut().flatten().try_for_each(|arena| arena.trim(self.driver()));
        self.count_mapped(&core);
        outcome.map(|()| before - self.mapped_bytes())
    }

    pub fn freeze(self: &Arc<Self>) -> Frozen {
        self.core.lock().frozen += 1;
        Frozen(self.clone())
    }

    /// Holds all the lanes at once, or memory that passed from one to another meanwhile would count twice.
    pub fn usage(&self) -> Usage {
        let lanes = self.lanes.each_ref().map(|lane| lane.lock());
        lanes.iter().map(|lane| lane.usage).fold(Usage::default(), |sum, lane| Usage {
            named_bytes: sum.named_bytes + lane.named_bytes,
            anonymous_bytes: sum.anonymous_bytes + lane.anonymous_bytes,
            buffers: sum.buffers + lane.buffers,
        })
    }

    pub fn leaks(&self) -> u64 {
        self.leaks.load(SeqCst)
    }

    pub fn mapped_bytes(&self) -> u64 {
        self.mapped.load(SeqCst)
    }

    fn shortage(&self, bytes: u64, detail: Detail) -> Error {
        let usage = self.usage();
        let limit =
            self.limit.map_or("no limit is set".into(), |limit| format!("the limit is {}", Bytes(limit)));
        let free =
            self.driver().free_memory(self.index).map_or("unknown".into(), |free| Bytes(free).to_string());
        let message = format!(
            "device {} has no room for {}: {} in {} live buffers ({} named), {limit}, and the device has {free} \
             free of {}. Close buffers, or ask for less",
            self.index,
            Bytes(bytes),
            Bytes(usage.bytes()),
            usage.buffers,
            Bytes(usage.named_bytes),
            Bytes(self.info().total_memory),
        );
        Error::detailed(ErrorKind::OutOfMemory, message, detail)
    }

    pub(super) fn close(&self, driver_usable: bool) {
        let mut core = self.core.lock();
        core.closed = true;
        let arenas = core.arenas.take();
        self.count_mapped(&core);
        self.lanes.iter().for_each(|lane| lane.lock().cached.clear());
        self.streams.destroy(driver_usable);
        if self.open.swap(false, SeqCst) && driver_usable {
            arenas.into_iter().flatten().for_each(|arena| arena.destroy(self.driver()));
            self.driver().close(self.index);
        }
    }
}

impl HeapCore {
    fn arena(&mut self, kind: Kind) -> &mut Arena {
        &mut self.arenas.as_mut().expect("the heap is open")[usize::from(kind != Kind::Named)]
    }
}

impl Usage {
    pub fn bytes(&self) -> u64 {
        self.named_bytes + self.anonymous_bytes
    }

    fn counter(&mut self, kind: Kind) -> Option<&mut u64> {
        match kind {
            Kind::Named => Some(&mut self.named_bytes),
            Kind::Anonymous => Some(&mut self.anonymous_bytes),
            Kind::Scratch => None,
        }
    }

    fn add(&mut self, kind: Kind, bytes: u64) {
        if let Some(counter) = self.counter(kind) {
            *counter += bytes;
            self.buffers += 1;
        }
    }

    fn remove(&mut self, kind: Kind, bytes: u64) {
        if let Some(counter) = self.counter(kind) {
            *counter -= bytes;
            self.buffers -= 1;
        }
    }
}
