//! Taking memory from under an arena's buffers, and putting it back. Nothing uses or allocates those meanwhile.

use std::sync::Arc;

use super::arena::Arena;
use super::heap::HeapCore;
use super::{Heap, Region};
use crate::backend::Span;
use crate::error::Result;

/// Where some arenas' buffers lie on one device. Both lists are in address order.
#[derive(Clone, Default)]
pub(crate) struct Placement {
    pub device: usize,
    /// Ranges that cover every block. A block is never split between two.
    pub runs: Vec<Span>,
    /// The pieces under them: those that are mapped, and those that would have to be.
    pub pieces: Vec<Span>,
}

impl Placement {
    fn of<'a>(device: usize, core: &HeapCore, arenas: impl Iterator<Item = &'a Arena>) -> Placement {
        let mut all = Placement { device, ..Placement::default() };
        for arena in arenas {
            let runs = arena.occupied();
            all.pieces.extend(core.backing.pieces_of(arena));
            all.pieces.extend(core.backing.missing(arena.grid, &runs));
            all.runs.extend(runs);
        }
        [&mut all.runs, &mut all.pieces]
            .into_iter()
            .for_each(|spans| spans.sort_unstable_by_key(|span| span.address));
        all
    }

    pub fn mapped_bytes(&self) -> u64 {
        self.pieces.iter().map(|piece| piece.bytes).sum()
    }
}

/// One device's part of a region that is leaving or arriving. Its pieces are left alone until this is dropped.
pub(crate) struct Transit {
    heap: Arc<Heap>,
    region: u64,
    pub placement: Placement,
    /// What it has been given room to map, and has not mapped yet.
    promised: u64,
}

impl Heap {
    /// The buffers that are in no region.
    pub fn plain_placement(&self) -> Placement {
        let core = self.core.lock();
        Placement::of(self.index, &core, core.arenas.iter().flatten())
    }

    /// The memory that a region has mapped here, or needs to.
    pub fn mapped_bytes_of(&self, region: &Region) -> u64 {
        let core = self.core.lock();
        Placement::of(self.index, &core, core.regions.arenas.get(&region.id).into_iter()).mapped_bytes()
    }

    /// `None` if the region has nothing here.
    pub fn begin_transit(self: &Arc<Self>, region: &Region) -> Option<Transit> {
        let mut core = self.core.lock();
        core.regions.arenas.get_mut(&region.id)?.moving = true;
        self.drain_lanes(&mut core, false);
        let placement = Placement::of(self.index, &core, core.regions.arenas.get(&region.id).into_iter());
        Some(Transit { heap: self.clone(), region: region.id, placement, promised: 0 })
    }

    pub fn is_mapped(&self, piece: Span) -> bool {
        self.core.lock().backing.covers(piece.address)
    }

    /// No work on the piece is in flight.
    pub fn unmap_piece(&self, piece: Span) -> Result<()> {
        self.core.lock().backing.unmap(piece)
    }

    /// Backs a piece again, for the peers that could reach it too.
    pub fn map_piece(&self, piece: Span) -> Result<()> {
        self.core.lock().backing.map(&[piece])
    }

    /// Gives the driver what evicted regions have left mapped.
    pub fn drop_spares(&self) -> Result<()> {
        self.core.lock().backing.drop_spares()
    }
}

impl Transit {
    /// Begins a wake: counts an evicted region against the limits again, if each of its devices has room for it or it
    /// is `forced`. Returns whether it did.
    pub fn admit(transits: &mut [Transit], region: &Region, forced: bool) -> bool {
        let heaps: Vec<Arc<Heap>> = transits.iter().map(|transit| transit.heap.clone()).collect();
        let mut cores: Vec<_> = heaps.iter().map(|heap| heap.core.lock()).collect();
        let fits = |(Transit { heap, placement, .. }, core): (&Transit, &HeapCore)| {
            region.share_on(heap.index).blocks <= heap.room_under_limit(core)
                && placement.mapped_bytes() <= heap.room_to_map(core)
        };
        if !forced && !transits.iter().zip(cores.iter().map(|core| &**core)).all(fits) {
            return false;
        }
        for (transit, core) in transits.iter_mut().zip(&mut cores) {
            transit.promised = transit.placement.mapped_bytes();
            core.promised += transit.promised;
        }
        region.begin_arriving();
        true
    }

    pub fn map(&mut self, piece: Span) -> Result<()> {
        let mut core = self.heap.core.lock();
        core.backing.map(&[piece])?;
        (core.promised, self.promised) = (core.promised - piece.bytes, self.promised - piece.bytes);
        Ok(())
    }

    /// Leaves the region's pieces to whoever wakes next. No work on them is in flight.
    pub fn abandon(&self) {
        let HeapCore { regions, backing, .. } = &mut *self.heap.core.lock();
        if let Some(arena) = regions.arenas.get(&self.region) {
            backing.abandon(arena);
        }
    }
}

impl Drop for Transit {
    fn drop(&mut self) {
        let mut core = self.heap.core.lock();
        core.promised -= self.promised;
        if let Some(arena) = core.regions.arenas.get_mut(&self.region) {
            arena.moving = false;
        }
    }
}
