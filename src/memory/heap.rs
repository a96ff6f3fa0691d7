//! One device's allocator.
//!
//! Named buffers have an arena at a fixed base, so that a new process gets the same addresses. Each evictable scope
//! has one of its own, and everything else shares another. Freed blocks wait in a *lane*, chosen by the caller that
//! allocated them, where the next request of that size finds them without touching anything shared. They
//! go back to their arena before it maps more memory.
//!
//! While memory is *ample*, which it never is under a limit, anonymous blocks are rounded up to [classes](super::classes),
//! and some may go on waiting while more is mapped. So requests of all sizes find one, and a program that fills the
//! card or its limit loses next to nothing to that.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};

use crossbeam_utils::CachePadded;
use parking_lot::{Mutex, MutexGuard};

use super::arena::{Arena, Grid};
use super::backing::{Backing, LARGEST_PIECE};
use super::budget::Budget;
use super::classes::{FreedBlocks, class_of};
use super::raw::RunFigures;
use super::region_arenas::RegionArenas;
use super::retained::Retainers;
use super::{Share, Shared};
use crate::backend::{DeviceInfo, Driver, GRANULE, Span, StreamPriority};
use crate::error::{ErrorKind, Result, ensure, err};
use crate::gate::Caller;
use crate::stream::{Marks, Stream, Streams};
use crate::sync::BriefLock;

/// Where device 0's named buffers live. Further devices go downwards, away from executables.
const NAMED_BASE: u64 = 0x5000_0000_0000;
const LARGEST_ARENA: u64 = 512 << 30;
/// What CUDA libraries expect of a pointer from `cudaMalloc`.
const ALIGNMENT: u64 = 256;
/// Memory is ample while the heap has mapped less than this part of the card.
const AMPLE_DIVISOR: u64 = 4;
/// This part of the card may then wait in lanes while more is mapped.
const WAITING_DIVISOR: u64 = 64;
pub(super) const LANES: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Named,
    /// Named, in the region with this id.
    Evictable(u64),
    Anonymous,
    /// The library's own workspace: outside the limit and the figures.
    Scratch,
}

/// What an anonymous block may cost while memory is ample.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Fit {
    /// It is rounded up to a class, and others may wait in their lanes while it is mapped.
    Roomy,
    /// Neither. For a framework's runs, whose large blocks would otherwise pile up in every caller's lane.
    Tight,
}

pub(crate) struct Heap {
    pub shared: Arc<Shared>,
    pub index: usize,
    open: AtomicBool,
    /// As of the last block that was carved.
    is_ample: AtomicBool,
    pub(super) core: Mutex<HeapCore>,
    lanes: [CachePadded<BriefLock<LaneCache>>; LANES],
    pub streams: Streams,
    mapped: Arc<AtomicU64>,
    /// What the regions that are on this device have. It grows only under the core's lock.
    pub(super) resident: BriefLock<Share>,
    /// The largest part of a region that has ever left this device.
    pub(super) largest_evicted: AtomicU64,
    /// A region has freed a block, and may have a piece to give back.
    pub(super) untidy: AtomicBool,
    pub(super) budget: Mutex<Budget>,
    /// Device memory that checkpoints have borrowed. See [`super::ladder`].
    pub(super) lent: AtomicU64,
    /// A copy of the backing's, for those who must not wait for the core.
    pub(super) peers: Mutex<Vec<usize>>,
    /// The buffers that the embedder has found unreachable and still open.
    pub(super) leaks: AtomicU64,
    pub(super) retainers: Mutex<Retainers>,
    pub runs: RunFigures,
}

pub(super) struct HeapCore {
    /// Named, then the rest.
    pub arenas: Option<[Arena; 2]>,
    pub regions: RegionArenas,
    pub backing: Backing,
    /// Bytes out of those two arenas for buffers, those that wait in lanes included.
    pub held: u64,
    /// Bytes that waking regions have yet to map.
    pub promised: u64,
    /// When the driver last said that the card had far more room than the limit, and how much.
    pub ample_room: Option<(std::time::Instant, u64)>,
    closed: bool,
}

#[derive(Default)]
struct LaneCache {
    /// Freed anonymous blocks.
    cached: FreedBlocks,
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
    /// How many have ever been freed.
    pub frees: u64,
}

/// The current caller's lane.
#[inline]
pub(super) fn own_lane() -> usize {
    Caller::current().id as usize % LANES
}

#[inline]
pub(crate) fn block_size(bytes: u64) -> u64 {
    bytes.max(1).next_multiple_of(ALIGNMENT)
}

impl Heap {
    pub(super) fn new(shared: Arc<Shared>, index: usize) -> Arc<Heap> {
        let mapped = Arc::<AtomicU64>::default();
        let backing = Backing::new(shared.driver.clone(), index, mapped.clone());
        let core = HeapCore {
            arenas: None,
            regions: RegionArenas::default(),
            backing,
            held: 0,
            promised: 0,
            ample_room: None,
            closed: false,
        };
        Arc::new(Heap {
            streams: Streams::new(shared.driver.clone(), index),
            shared,
            index,
            open: AtomicBool::new(false),
            is_ample: AtomicBool::new(false),
            core: Mutex::new(core),
            lanes: std::array::from_fn(|_| CachePadded::default()),
            mapped,
            resident: BriefLock::default(),
            largest_evicted: AtomicU64::new(0),
            untidy: AtomicBool::new(false),
            budget: Mutex::default(),
            lent: AtomicU64::new(0),
            peers: Mutex::default(),
            leaks: AtomicU64::new(0),
            retainers: Mutex::default(),
            runs: RunFigures::default(),
        })
    }

    pub fn driver(&self) -> &dyn Driver {
        &*self.shared.driver
    }

    pub fn info(&self) -> &DeviceInfo {
        &self.driver().devices()[self.index]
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
            let bytes = self
                .info()
                .total_memory
                .saturating_mul(4)
                .clamp(LARGEST_PIECE, LARGEST_ARENA)
                .next_power_of_two();
            let base = NAMED_BASE.saturating_sub(self.index as u64 * LARGEST_ARENA);
            let reserve =
                |hint| driver.reserve(self.index, hint, bytes).map(|address| Span { address, bytes });
            let named = reserve(base)?;
            let other = reserve(0).inspect_err(|_| driver.unreserve(self.index, named))?;
            // A survivor keeps its whole piece from going back, so a limit on those needs small ones.
            let unit = if self.shared.limits.mapped.is_some() { GRANULE } else { LARGEST_PIECE };
            core.arenas = Some([named, other].map(|range| {
                let mut arena = Arena::new(Grid { origin: range.address, unit, largest: unit });
                arena.extend(range);
                arena
            }));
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
        fit: Fit,
    ) -> Result<(Span, Marks)> {
        let mut last_uses = Marks::default();
        if kind == Kind::Anonymous
            && let Some(block) = self.reuse(lane, bytes, &mut last_uses)
        {
            return Ok((block, last_uses));
        }
        let mut core = self.open_core()?;
        let limits = &self.shared.limits;
        let is_ample = limits.buffers.or(limits.mapped).is_none()
            && self.mapped_bytes().saturating_add(bytes) < self.info().total_memory / AMPLE_DIVISOR;
        self.is_ample.store(is_ample, SeqCst);
        let roomy = (is_ample && kind == Kind::Anonymous && fit == Fit::Roomy)
            .then(|| self.carve_class(&mut core, bytes));
        let block = match roomy.transpose()?.flatten() {
            Some(block) => Ok(block),
            None => self.carve(&mut core, kind, bytes, wanted),
        };
        drop(core);
        if block.is_ok() {
            self.lanes[lane].lock().usage.add(kind, bytes);
        }
        block
    }

    /// Takes an anonymous block that waits in the lane, and its `last_uses`. Such a block still counts as occupied,
    /// so a suspension keeps it too, and this need not enter the gate.
    #[inline]
    pub(super) fn reuse(&self, lane: usize, bytes: u64, last_uses: &mut Marks) -> Option<Span> {
        let (size, mut lane) = (block_size(bytes), self.lanes[lane].lock());
        let roomy =
            if self.is_ample.load(SeqCst) { lane.cached.take(class_of(size), last_uses) } else { None };
        let block = roomy.or_else(|| lane.cached.take(size, last_uses))?;
        lane.usage.add(Kind::Anonymous, bytes);
        Some(block)
    }

    /// `None` if the card turns out to be short.
    fn carve_class(&self, core: &mut HeapCore, bytes: u64) -> Result<Option<(Span, Marks)>> {
        let size = class_of(block_size(bytes));
        let is_mapped =
            core.place(Kind::Anonymous, size, None).is_some_and(|(_, missing)| missing.is_empty());
        if !is_mapped
            && core.held.saturating_sub(self.usage().bytes()) + size
                > self.info().total_memory / WAITING_DIVISOR
        {
            self.drain_lanes(core, true);
        }
        let Some((span, _)) = core.place(Kind::Anonymous, size, None) else { return Ok(None) };
        let marks = super::unless_short(self.take(core, Kind::Anonymous, span))?;
        core.held += if marks.is_some() { size } else { 0 };
        Ok(marks.map(|marks| (span, marks)))
    }

    fn carve(
        &self,
        core: &mut HeapCore,
        kind: Kind,
        bytes: u64,
        wanted: Option<u64>,
    ) -> Result<(Span, Marks)> {
        let size = block_size(bytes);
        let counted = if kind == Kind::Scratch { 0 } else { size };
        if counted > self.capacity() || size > self.info().total_memory {
            return Err(self.never_fits(core, bytes));
        }
        let fits = |core: &HeapCore| counted <= self.room_under_limit(core);
        let wanted = wanted
            .filter(|address| address.is_multiple_of(ALIGNMENT))
            .map(|address| Span { address, bytes: size });
        // Named placement must not depend on what happens to be waiting in the lanes.
        if matches!(kind, Kind::Named | Kind::Evictable(_)) {
            self.drain_lanes(core, false);
        }
        if let Kind::Evictable(region) = kind {
            self.extend_region(core, region, size, wanted)?;
        }
        let mut placed =
            core.place(kind, size, wanted).filter(|(_, missing)| missing.is_empty() && fits(core));
        if placed.is_none() {
            self.drain_lanes(core, true);
            placed = core.place(kind, size, wanted).filter(|_| fits(core));
        }
        let (span, _) = placed.ok_or_else(|| self.shortage(core, bytes))?;
        let marks = self.take(core, kind, span).map_err(|error| match error.kind() {
            ErrorKind::OutOfMemory => self.shortage(core, bytes),
            _ => error,
        })?;
        match kind {
            Kind::Evictable(_) => *self.resident.lock() += Share::of(bytes),
            _ => core.held += counted,
        }
        Ok((span, marks))
    }

    /// Takes a free span out of its arena, with memory behind it.
    pub(super) fn take(&self, core: &mut HeapCore, kind: Kind, span: Span) -> Result<Marks> {
        let arena = core.arena(kind);
        let (marks, grid) = (arena.free.take(span).expect("the span was found free"), arena.grid);
        match self.back(core, &core.backing.missing(grid, &[span])) {
            Ok(()) => Ok(marks),
            Err(error) => {
                core.arena(kind).free.give(span, marks);
                Err(error)
            }
        }
    }

    /// Maps pieces, giving up empty ones first where the device or a limit has no room for both.
    fn back(&self, core: &mut HeapCore, pieces: &[Span]) -> Result<()> {
        let needed: u64 = pieces.iter().map(|piece| piece.bytes).sum();
        if needed == 0 {
            return Ok(());
        }
        let map = |core: &mut HeapCore| {
            ensure!(needed <= self.room_to_map(core), OutOfMemory, "no room");
            // Finding out piece by piece would leave other libraries no memory meanwhile.
            let is_plain = pieces.len() == 1 && core.promised == 0;
            ensure!(is_plain || needed <= self.room_on_card(core)?, OutOfMemory, "no room");
            core.backing.map(pieces)
        };
        if self.mapped_bytes() + needed <= self.capacity().saturating_add(2 * LARGEST_PIECE) {
            match map(core) {
                Err(error) if error.kind() == ErrorKind::OutOfMemory => {}
                outcome => return outcome,
            }
        }
        self.trim_arenas(core)?;
        map(core)
    }

    /// Takes a block back. Makes no driver call and waits for no allocation.
    #[inline]
    pub(super) fn free(&self, lane: usize, kind: Kind, block: Span, bytes: u64, marks: &mut Marks) {
        let mut lane = self.lanes[lane].lock();
        lane.usage.remove(kind, bytes);
        match kind {
            Kind::Anonymous => lane.cached.give(block, marks),
            _ => lane.pending.push((kind, block, std::mem::take(marks))),
        }
    }

    /// Returns freed blocks to their arenas: the pending ones, and with `cached` the rest too.
    pub(super) fn drain_lanes(&self, core: &mut HeapCore, cached: bool) {
        for lane in &self.lanes {
            let mut lane = lane.lock();
            let mut blocks = std::mem::take(&mut lane.pending);
            let sizes = if cached { std::mem::take(&mut lane.cached) } else { FreedBlocks::default() };
            drop(lane);
            blocks.extend(sizes.into_blocks().map(|(span, marks)| (Kind::Anonymous, span, marks)));
            for (kind, span, marks) in blocks {
                match kind {
                    Kind::Named | Kind::Anonymous => core.held -= span.bytes,
                    Kind::Evictable(region) => self.mark_untidy(core, region),
                    Kind::Scratch => {}
                }
                core.arena(kind).free.give(span, marks);
            }
        }
    }

    /// Gives the driver every piece that holds nothing, and returns how many bytes that was.
    pub fn trim(&self) -> Result<u64> {
        let (mut core, before) = (self.core.lock(), self.mapped_bytes());
        if core.arenas.is_some() {
            self.drain_lanes(&mut core, true);
            self.trim_arenas(&mut core)?;
        }
        Ok(before.saturating_sub(self.mapped_bytes()))
    }

    /// [`Heap::trim`] for the plain arenas, as far as it needs no waiting.
    pub fn trim_finished(&self) -> Result<u64> {
        let (HeapCore { arenas, backing, .. }, before) = (&mut *self.core.lock(), self.mapped_bytes());
        arenas.iter().flatten().try_for_each(|arena| backing.trim(arena, false).map(drop))?;
        Ok(before - self.mapped_bytes())
    }

    fn trim_arenas(&self, core: &mut HeapCore) -> Result<()> {
        let HeapCore { arenas, backing, .. } = core;
        arenas.iter().flatten().try_for_each(|arena| backing.trim(arena, true).map(drop))?;
        self.tidy_regions(core, true)
    }

    /// Holds all the lanes at once, or memory that passed from one to another meanwhile would count twice.
    pub fn usage(&self) -> Usage {
        let lanes = self.lanes.each_ref().map(|lane| lane.lock());
        let Share { bytes, buffers, .. } = *self.resident.lock();
        lanes.iter().map(|lane| lane.usage).fold(
            Usage { named_bytes: bytes, buffers, ..Usage::default() },
            |sum, lane| Usage {
                named_bytes: sum.named_bytes + lane.named_bytes,
                anonymous_bytes: sum.anonymous_bytes + lane.anonymous_bytes,
                buffers: sum.buffers + lane.buffers,
                frees: sum.frees + lane.frees,
            },
        )
    }

    pub fn leaks(&self) -> u64 {
        self.leaks.load(SeqCst)
    }

    pub fn mapped_bytes(&self) -> u64 {
        self.mapped.load(SeqCst)
    }

    pub(super) fn close(&self, driver_usable: bool) {
        let mut core = self.core.lock();
        core.closed = true;
        let (arenas, regions) = (core.arenas.take(), std::mem::take(&mut core.regions));
        self.lanes.iter().for_each(|lane| lane.lock().cached = FreedBlocks::default());
        self.streams.destroy(driver_usable);
        let reservations =
            arenas.into_iter().flatten().flat_map(|arena| arena.extents).chain(regions.reservation());
        core.backing.destroy(reservations, driver_usable);
        if self.open.swap(false, SeqCst) && driver_usable {
            self.driver().close(self.index);
        }
    }
}

impl HeapCore {
    pub fn arena(&mut self, kind: Kind) -> &mut Arena {
        match kind {
            Kind::Evictable(region) => {
                self.regions.arenas.get_mut(&region).expect("an arena outlasts its blocks")
            }
            _ => &mut self.arenas.as_mut().expect("the heap is open")[usize::from(kind != Kind::Named)],
        }
    }

    /// Where a block would go, and the pieces that it would need.
    pub fn place(&mut self, kind: Kind, bytes: u64, wanted: Option<Span>) -> Option<(Span, Vec<Span>)> {
        let Arena { free, grid, .. } = &*self.arena(kind);
        let wanted = wanted.filter(|&span| free.containing(span).is_some());
        let (span, grid) = (wanted.or_else(|| Some(Span { address: free.best_fit(bytes)?, bytes }))?, *grid);
        Some((span, self.backing.missing(grid, &[span])))
    }
}

impl Usage {
    pub fn bytes(&self) -> u64 {
        self.named_bytes + self.anonymous_bytes
    }

    #[inline]
    fn counter(&mut self, kind: Kind) -> Option<&mut u64> {
        match kind {
            Kind::Named => Some(&mut self.named_bytes),
            Kind::Anonymous => Some(&mut self.anonymous_bytes),
            Kind::Evictable(_) | Kind::Scratch => None,
        }
    }

    #[inline]
    fn add(&mut self, kind: Kind, bytes: u64) {
        if let Some(counter) = self.counter(kind) {
            *counter += bytes;
            self.buffers += 1;
        }
    }

    #[inline]
    fn remove(&mut self, kind: Kind, bytes: u64) {
        self.frees += u64::from(kind != Kind::Scratch);
        if let Some(counter) = self.counter(kind) {
            *counter -= bytes;
            self.buffers -= 1;
        }
    }
}
