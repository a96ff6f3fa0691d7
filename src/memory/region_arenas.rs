//! The arenas of evictable scopes on one device. Each takes its addresses, a slot at a time, from one reservation.

use std::collections::{HashMap, HashSet};
use std::sync::atomic::Ordering::SeqCst;

use super::arena::{Arena, Grid};
use super::backing::LARGEST_PIECE;
use super::heap::HeapCore;
use super::ranges::FreeRanges;
use super::{Heap, Kind};
use crate::backend::{GRANULE, Span};
use crate::error::{Bytes, Result, err};
use crate::stream::Marks;

/// Where device 0's reservation lies, so that a new process can give a restored buffer its old address. Further
/// devices go downwards.
const BASE: u64 = 40 << 40;
const RESERVATION: u64 = 4 << 40;
const SLOT: u64 = LARGEST_PIECE;

#[derive(Default)]
pub(super) struct RegionArenas {
    /// By region. One that is empty and has no memory is removed.
    pub arenas: HashMap<u64, Arena>,
    /// The reservation, once it is needed, and its slots that no arena has.
    slots: Option<(Span, FreeRanges)>,
    /// The regions that may have an empty piece.
    untidy: HashSet<u64>,
}

impl RegionArenas {
    pub fn reservation(&self) -> Option<Span> {
        self.slots.as_ref().map(|(range, _)| *range)
    }
}

impl Heap {
    /// Gives a region's arena the addresses for a block, those `wanted` if nobody has them.
    pub(super) fn extend_region(
        &self,
        core: &mut HeapCore,
        region: u64,
        bytes: u64,
        wanted: Option<Span>,
    ) -> Result<()> {
        let RegionArenas { arenas, slots, .. } = &mut core.regions;
        let (range, slots) = match slots {
            Some(reserved) => reserved,
            none => {
                let hint = BASE.saturating_sub(self.index as u64 * RESERVATION);
                let range = Span {
                    address: self.driver().reserve(self.index, hint, RESERVATION)?,
                    bytes: RESERVATION,
                };
                let mut slots = FreeRanges::default();
                slots.give(range, Marks::default());
                none.insert((range, slots))
            }
        };
        let grid = Grid { origin: range.address, unit: GRANULE, largest: SLOT };
        let arena = arenas.entry(region).or_insert_with(|| Arena::new(grid));
        let extents = arena.extents.len();
        let is_inside = |span: &Span| {
            span.address >= range.address && span.bytes <= range.end().saturating_sub(span.address)
        };
        if let Some(wanted) = wanted.filter(is_inside) {
            let first = wanted.address - (wanted.address - range.address) % SLOT;
            let covering =
                (first..wanted.end()).step_by(SLOT as usize).map(|address| Span { address, bytes: SLOT });
            for slot in covering {
                if slots.take(slot).is_some() {
                    arena.extend(slot);
                }
            }
        }
        let mut outcome = Ok(());
        if arena.free.best_fit(bytes).is_none() {
            let at = |address| Span { address, bytes: bytes.next_multiple_of(SLOT) };
            let next = arena
                .extents
                .last()
                .map(|last| at(last.end()))
                .filter(|&next| slots.containing(next).is_some());
            match next.or_else(|| slots.best_fit(at(0).bytes).map(at)) {
                Some(extent) => {
                    slots.take(extent);
                    arena.extend(extent);
                }
                None => {
                    outcome = Err(err!(
                        OutOfMemory,
                        "the evictable scopes of device {} have used up their {} of addresses, which they take {} at \
                         a time. Close some",
                        self.index,
                        Bytes(RESERVATION),
                        Bytes(SLOT)
                    ));
                }
            }
        }
        // A new arena stays empty if its first block is then refused, so have it tidied.
        if extents == 0 {
            self.mark_untidy(core, region);
        }
        outcome
    }

    /// Maps memory for a region's next `bytes` of buffers in large pieces, which are quicker to map and to move.
    /// It is only a hint: a shortage is met again by the allocations.
    pub fn map_ahead(&self, region: u64, bytes: u64) -> Result<()> {
        let (mut core, kind) = (self.open_core()?, Kind::Evictable(region));
        self.extend_region(&mut core, region, bytes, None)?;
        if let Some((span, _)) = core.place(kind, bytes, None)
            && let Some(marks) = super::unless_short(self.take(&mut core, kind, span))?
        {
            core.arena(kind).free.give(span, marks);
            self.mark_untidy(&mut core, region);
        }
        Ok(())
    }

    pub(super) fn mark_untidy(&self, core: &mut HeapCore, region: u64) {
        core.regions.untidy.insert(region);
        self.untidy.store(true, SeqCst);
    }

    /// Unmaps the regions' empty pieces, and takes back the addresses of those that have nothing left.
    pub(super) fn tidy_regions(&self, core: &mut HeapCore, wait: bool) -> Result<()> {
        let HeapCore { regions: RegionArenas { arenas, slots, untidy }, backing, .. } = core;
        for region in untidy.clone() {
            if let Some(arena) = arenas.get(&region) {
                if arena.moving || !backing.trim(arena, wait)? {
                    continue;
                }
                if let (true, Some((_, slots))) = (arena.is_empty(), &mut *slots) {
                    arena.extents.iter().for_each(|&extent| slots.give(extent, Marks::default()));
                    arenas.remove(&region);
                }
            }
            untidy.remove(&region);
        }
        Ok(())
    }

    /// [`Heap::tidy_regions`], as far as it needs no waiting.
    pub(super) fn sweep_regions(&self) {
        if !self.untidy.load(SeqCst) {
            return;
        }
        let Some(mut core) = self.core.try_lock() else { return };
        self.untidy.store(false, SeqCst);
        self.drain_lanes(&mut core, false);
        match self.tidy_regions(&mut core, false) {
            Ok(()) => _ = self.untidy.fetch_or(!core.regions.untidy.is_empty(), SeqCst),
            Err(error) => log::debug!("a region's empty memory was not given back: {error}"),
        }
    }
}
