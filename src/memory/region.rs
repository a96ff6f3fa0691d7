//! The memory of an evictable scope, and who is keeping it on the device.
//!
//! # Note: residency
//!
//! ```text
//! Resident <-> Draining -> Leaving -> Away -> Arriving -> Resident
//! ```
//!
//! A lease that names the scope, and each call that uses one of its buffers, *pins* the region. It starts to leave
//! only when it has no pin, and a pin is refused from then until it is resident again. Whoever is refused lets go
//! of everything, makes a [`RoomRequest`](super::RoomRequest), and tries again. A draining region takes only the
//! pins that its leases may be waiting for, so that it comes to have none.
//!
//! Only the planner, in [`crate::residency`], changes the phase. A move that fails goes back to where it began.

use std::ops::{AddAssign, SubAssign};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use smallvec::SmallVec;

use super::heap::block_size;
use super::{Buffer, Heap, Need, Residency, ResidencyStats, RoomRequests};
use crate::error::{Detail, Error, ErrorKind, Result, err};
use crate::gate::fresh_id;
use crate::stream::{Mark, Marks};
use crate::sync::BriefLock;

pub(crate) type Regions = SmallVec<[Arc<Region>; 1]>;

pub(crate) struct Region {
    pub id: u64,
    pub prefix: Arc<str>,
    requests: Arc<RoomRequests>,
    state: BriefLock<State>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Phase {
    #[default]
    Resident,
    Draining,
    Leaving,
    Away,
    Arriving,
}

/// What may be happening through raw pointers that were handed out, from nothing to the least controlled.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Exposure {
    #[default]
    None,
    /// Whoever has it has promised to declare all work through it.
    Declared,
    /// It may have been written unseen, but such work has finished when its lease ends.
    Ordered,
    /// That work may still be running, on any stream.
    Unordered,
}

/// A region's buffers on one device.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Share {
    pub bytes: u64,
    /// What counts against the limit: each buffer rounded up to its block.
    pub blocks: u64,
    pub buffers: u64,
}

#[derive(Default)]
struct State {
    phase: Phase,
    leases: u32,
    calls: u32,
    /// The acquires that are waiting for it. They keep a closed region's buffers open, as its leases do.
    waiters: u32,
    /// The application has pinned it, so it is never evicted.
    kept: bool,
    last_used: u64,
    shares: SmallVec<[(Arc<Heap>, Share); 1]>,
    /// The end of its declared uses, and whether any since its last copy has written.
    marks: Marks,
    dirty: bool,
    exposure: Exposure,
    on_disk: bool,
    /// Once its scope has closed: the buffers that are to close with its last lease.
    closing: Option<Vec<Buffer>>,
    ended: bool,
    counts: ResidencyStats,
}

/// What the planner needs to know of a region.
#[derive(Clone, Copy)]
pub(crate) struct RegionStatus {
    pub phase: Phase,
    pub busy: bool,
    /// An acquire is waiting for it, or for a context to use it with.
    pub awaited: bool,
    pub kept: bool,
    pub ended: bool,
    pub last_used: u64,
}

/// What a region that is leaving has been through since its last copy.
pub(crate) struct Departure {
    pub marks: Marks,
    pub dirty: bool,
    pub exposure: Exposure,
}

/// Keeps a region on the device for one call or operation.
pub(crate) struct Pin {
    region: Arc<Region>,
    /// Where a use ends, and whether it wrote.
    used: Option<(Option<Mark>, bool)>,
}

impl Region {
    pub fn new(prefix: Arc<str>, requests: Arc<RoomRequests>) -> Arc<Region> {
        let state = State { last_used: requests.stamp(0), dirty: true, ..State::default() };
        let region = Arc::new(Region { id: fresh_id(), prefix, requests, state: BriefLock::new(state) });
        region.requests.report(&region);
        region
    }

    pub fn name(&self) -> &str {
        &self.prefix[..self.prefix.len() - 1]
    }

    pub fn status(&self) -> RegionStatus {
        let State { phase, leases, calls, waiters, kept, ended, last_used, .. } = *self.state.lock();
        RegionStatus { phase, busy: leases + calls > 0, awaited: waiters > 0, kept, ended, last_used }
    }

    pub(super) fn is_open_to(&self, nested: bool) -> bool {
        let state = self.state.lock();
        !state.ended && (nested || state.closing.is_none())
    }

    pub fn closed(&self) -> Error {
        err!(InvalidState, "scope {:?} is closed", self.name())
    }

    // Pins.

    /// Returns false if the lease has to wait. A draining region admits only a `nested` lease, whose caller holds
    /// another already: that other may be what the drain is waiting for. A closing region admits only a lease that
    /// `has_queued`, since that passed [`super::ScopeSet::check_open`] before the close.
    #[inline]
    pub(super) fn pin_for_lease(&self, nested: bool, has_queued: bool, is_hit: bool) -> bool {
        let mut state = self.state.lock();
        let pinned = state.admits_lease(nested) && (has_queued || state.closing.is_none());
        if pinned {
            state.leases += 1;
            state.counts.hits += u64::from(is_hit);
            state.last_used = self.requests.stamp(state.last_used);
        }
        pinned
    }

    pub(super) fn admits_lease(&self, nested: bool) -> bool {
        self.state.lock().admits_lease(nested)
    }

    #[inline]
    pub(super) fn unpin_for_lease(self: &Arc<Self>, uncount_hit: bool) {
        self.release(|state| {
            state.leases -= 1;
            state.counts.hits -= u64::from(uncount_hit);
        });
    }

    /// Counts as a use, so that its copy is not the next to be spilled.
    pub(super) fn touch(&self) {
        let mut state = self.state.lock();
        state.last_used = self.requests.stamp(state.last_used);
    }

    pub(super) fn add_waiter(&self) {
        self.state.lock().waiters += 1;
    }

    pub(super) fn remove_waiter(self: &Arc<Self>) {
        self.release(|state| state.waiters -= 1);
    }

    /// Pins all of these, or fails so that [`Heap::with_retry`] wakes them.
    pub fn pin_all<'a>(regions: impl Iterator<Item = &'a Arc<Region>> + Clone) -> Result<SmallVec<[Pin; 1]>> {
        let pin = |region: &Arc<Region>| {
            let mut state = region.state.lock();
            let admitted =
                state.phase == Phase::Resident || (state.phase == Phase::Draining && state.leases > 0);
            if !admitted {
                let message = format!("scope {:?} is not on the device", region.name());
                drop(state);
                return Err(Need::attach(
                    &Error::detailed(ErrorKind::InvalidState, message, Detail::Evicted),
                    regions.clone(),
                ));
            }
            (state.calls, state.last_used) = (state.calls + 1, region.requests.stamp(state.last_used));
            Ok(Pin { region: region.clone(), used: None })
        };
        regions.clone().map(pin).collect()
    }

    /// Keeps it where it is, if its bytes are still on the device. That calls off an eviction under way, and does
    /// not count as a use.
    pub fn pin_to_read(self: &Arc<Self>) -> Option<Pin> {
        let mut state = self.state.lock();
        let readable = !matches!(state.phase, Phase::Away | Phase::Arriving);
        state.calls += u32::from(readable);
        readable.then(|| Pin { region: self.clone(), used: None })
    }

    #[inline]
    fn release(self: &Arc<Self>, change: impl FnOnce(&mut State)) {
        let mut state = self.state.lock();
        change(&mut state);
        let is_idle = state.leases + state.calls == 0;
        let ends = state.closing.is_some() && state.leases + state.waiters == 0;
        if !ends {
            drop(state);
            return if is_idle {
                self.requests.room_may_have_grown()
            };
        }
        state.ended = true;
        let buffers = state.closing.take();
        drop(state);
        buffers.iter().flatten().for_each(Buffer::close_memory);
        self.requests.report(self);
    }

    /// Pins it for good, or undoes that.
    pub fn keep(&self, kept: bool) {
        self.state.lock().kept = kept;
        self.requests.room_may_have_grown();
    }

    // Its buffers.

    /// Adds a new buffer to its share of a device. The caller has pinned the region, and the heap has counted the
    /// buffer already.
    pub(super) fn add(&self, heap: &Arc<Heap>, bytes: u64) {
        let mut state = self.state.lock();
        state.dirty = true;
        match state.shares.iter_mut().find(|(other, _)| other.index == heap.index) {
            Some((_, share)) => *share += Share::of(bytes),
            None => state.shares.push((heap.clone(), Share::of(bytes))),
        }
    }

    pub(super) fn remove(&self, heap: &Heap, bytes: u64) {
        let mut state = self.state.lock();
        if state.phase != Phase::Away {
            *heap.resident.lock() -= Share::of(bytes);
        }
        let own = state.shares.iter_mut().filter(|(other, _)| other.index == heap.index);
        own.for_each(|(_, share)| *share -= Share::of(bytes));
        state.shares.retain(|(_, share)| share.buffers > 0);
        heap.untidy.store(true, SeqCst);
    }

    pub fn shares(&self) -> SmallVec<[(Arc<Heap>, Share); 1]> {
        self.state.lock().shares.clone()
    }

    pub fn share_on(&self, device: usize) -> Share {
        self.state
            .lock()
            .shares
            .iter()
            .find(|(heap, _)| heap.index == device)
            .map(|(_, share)| *share)
            .unwrap_or_default()
    }

    /// The device that has most of it.
    pub fn home(&self) -> Option<usize> {
        self.state.lock().shares.iter().rev().max_by_key(|(_, share)| share.bytes).map(|(heap, _)| heap.index)
    }

    pub(super) fn expose(&self, exposure: Exposure) {
        let mut state = self.state.lock();
        state.exposure = state.exposure.max(exposure);
    }

    /// Closes its buffers, which have lost their names, once no lease holds it or waits for it.
    pub(super) fn close(self: &Arc<Self>, buffers: Vec<Buffer>) {
        self.release(|state| state.closing = Some(buffers));
    }

    /// The buffers that a closed scope's last leases can still use.
    pub fn closing_buffers(&self) -> Option<Vec<Buffer>> {
        self.state.lock().closing.clone()
    }

    // The planner's side.

    pub fn set_draining(&self, draining: bool) {
        let mut state = self.state.lock();
        if matches!(state.phase, Phase::Resident | Phase::Draining) {
            state.phase = if draining { Phase::Draining } else { Phase::Resident };
        }
    }

    /// Starts an eviction, or gives `None` if the region is pinned. A suspension has stopped all work, so it is
    /// `forced` past any pins.
    pub fn begin_leaving(&self, forced: bool) -> Option<Departure> {
        let mut state = self.state.lock();
        let is_free = forced || (state.leases + state.calls == 0 && !state.kept);
        if !(is_free && matches!(state.phase, Phase::Resident | Phase::Draining)) {
            return None;
        }
        state.phase = Phase::Leaving;
        Some(Departure { marks: state.marks.clone(), dirty: state.dirty, exposure: state.exposure })
    }

    /// Ends an eviction, with the bytes that were `copied`, or `None` if that failed. Returns whether the region has
    /// left: a call that pinned it meanwhile keeps it resident.
    pub fn end_leaving(&self, copied: Option<u64>, forced: bool) -> bool {
        let mut state = self.state.lock();
        let leaves = copied.is_some() && (forced || state.calls == 0);
        if let Some(bytes) = copied {
            (state.dirty, state.marks) = (false, Marks::default());
            state.counts.copied_bytes += bytes;
        }
        state.counts.evictions += u64::from(leaves);
        state.set_phase(if leaves { Phase::Away } else { Phase::Resident });
        leaves
    }

    pub(super) fn begin_arriving(&self) {
        self.state.lock().set_phase(Phase::Arriving);
    }

    pub fn end_arriving(&self, arrived: bool) {
        let mut state = self.state.lock();
        state.counts.wakes += u64::from(arrived);
        state.last_used = self.requests.stamp(state.last_used);
        state.set_phase(if arrived { Phase::Resident } else { Phase::Away });
    }

    // Its figures.

    pub fn set_on_disk(&self, on_disk: bool) {
        self.state.lock().on_disk = on_disk;
    }

    pub(super) fn count_miss(&self, waited: Duration) {
        let counts = &mut self.state.lock().counts;
        counts.misses += 1;
        counts.wait_time += waited;
    }

    pub fn residency(&self) -> Residency {
        self.state.lock().residency()
    }

    pub fn stats(&self) -> ResidencyStats {
        let state = self.state.lock();
        let bytes = state.shares.iter().map(|(_, share)| share.bytes).sum();
        if state.ended { state.counts } else { state.counts.with_scope(state.residency(), bytes) }
    }
}

impl State {
    #[inline]
    fn admits_lease(&self, nested: bool) -> bool {
        !self.ended && (self.phase == Phase::Resident || (nested && self.phase == Phase::Draining))
    }

    /// Also keeps the heaps' counts, in which a region's bytes are unless it is away.
    fn set_phase(&mut self, phase: Phase) {
        for (heap, share) in &self.shares {
            match (self.phase == Phase::Away, phase == Phase::Away) {
                (true, false) => *heap.resident.lock() += *share,
                (false, true) => {
                    *heap.resident.lock() -= *share;
                    heap.largest_evicted.fetch_max(share.blocks, SeqCst);
                }
                _ => {}
            }
        }
        self.phase = phase;
    }

    fn residency(&self) -> Residency {
        match self.phase {
            Phase::Resident | Phase::Draining | Phase::Leaving => Residency::Device,
            Phase::Away | Phase::Arriving if self.on_disk => Residency::Disk,
            Phase::Away | Phase::Arriving => Residency::Host,
        }
    }
}

impl Pin {
    pub fn region(&self) -> &Arc<Region> {
        &self.region
    }

    /// Records a use, which ends at `mark` unless it has finished.
    pub fn note(&mut self, mark: Option<Mark>, writes: bool) {
        self.used = Some((mark, writes));
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        self.region.release(|state| {
            state.calls -= 1;
            if let Some((mark, writes)) = &self.used {
                mark.iter().for_each(|mark| state.marks.add(mark));
                state.dirty |= writes;
            }
        });
    }
}

impl Share {
    pub(super) fn of(bytes: u64) -> Share {
        Share { bytes, blocks: block_size(bytes), buffers: 1 }
    }
}

impl AddAssign for Share {
    fn add_assign(&mut self, other: Share) {
        *self = Share {
            bytes: self.bytes + other.bytes,
            blocks: self.blocks + other.blocks,
            buffers: self.buffers + other.buffers,
        };
    }
}

impl SubAssign for Share {
    fn sub_assign(&mut self, other: Share) {
        *self = Share {
            bytes: self.bytes - other.bytes,
            blocks: self.blocks - other.blocks,
            buffers: self.buffers - other.buffers,
        };
    }
}
