//! Memory with no name, type or record of its uses, for another library to hold. See [`crate::allocator`].

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use super::heap::{Fit, own_lane};
use super::limits::Room;
use super::{Exposure, Heap, Kind, Need, Phase, Region};
use crate::backend::Span;
use crate::error::Result;
use crate::stream::Marks;

/// Freed when dropped, which must be after the work on it has finished.
pub(crate) struct RawBlock {
    heap: Arc<Heap>,
    lane: usize,
    kind: Kind,
    whole: Span,
    bytes: u64,
    region: Option<Arc<Region>>,
    /// The bytes in its scope's raw blocks.
    scope_bytes: Arc<AtomicU64>,
}

/// Totals of the frameworks' runs on one device: the bytes that they have now, and how many have begun and ended. See
/// the note on runs in [`crate::allocator`].
#[derive(Default)]
pub(crate) struct RunFigures {
    pub bytes: AtomicU64,
    pub begun: AtomicU64,
    pub ended: AtomicU64,
}

impl RawBlock {
    /// Takes a block that no work is using, in a `region` that the caller has pinned.
    pub fn take(
        heap: &Arc<Heap>,
        bytes: u64,
        region: Option<&Arc<Region>>,
        scope_bytes: &Arc<AtomicU64>,
    ) -> Result<RawBlock> {
        let kind = region.map_or(Kind::Anonymous, |region| Kind::Evictable(region.id));
        Self::of_kind(kind, heap, bytes, region, scope_bytes)
    }

    /// Takes a block outside `memoryLimit` and the figures, as the library's own workspaces are.
    pub fn take_uncounted(heap: &Arc<Heap>, bytes: u64) -> Result<RawBlock> {
        Self::of_kind(Kind::Scratch, heap, bytes, None, &Arc::default())
    }

    fn of_kind(
        kind: Kind,
        heap: &Arc<Heap>,
        bytes: u64,
        region: Option<&Arc<Region>>,
        scope_bytes: &Arc<AtomicU64>,
    ) -> Result<RawBlock> {
        let lane = own_lane();
        let (whole, last_uses) = heap
            .allocate(lane, kind, bytes, None, Fit::Tight)
            .map_err(|error| Need::attach(&error, region.into_iter()))?;
        if let Some(region) = region {
            region.add(heap, bytes);
            region.expose(Exposure::Ordered);
        }
        scope_bytes.fetch_add(bytes, SeqCst);
        let (heap, region, scope_bytes) = (heap.clone(), region.cloned(), scope_bytes.clone());
        let block = RawBlock { heap, lane, kind, whole, bytes, region, scope_bytes };
        if !last_uses.is_finished() {
            last_uses.synchronize()?;
        }
        Ok(block)
    }

    pub fn span(&self) -> Span {
        Span { bytes: self.bytes, ..self.whole }
    }
}

impl Drop for RawBlock {
    fn drop(&mut self) {
        let bytes = self.bytes;
        self.heap.free(self.lane, self.kind, self.whole, bytes, &mut Marks::default());
        if let Some(region) = &self.region {
            region.remove(&self.heap, bytes);
        }
        self.scope_bytes.fetch_sub(bytes, SeqCst);
    }
}

impl Heap {
    /// The most that a run of the region `own` could have under the limits, if all other regions left and all other
    /// runs ended. The card's free memory is not considered.
    pub fn most_for_a_run(&self, own: Option<&Arc<Region>>) -> u64 {
        let own = own.map_or(0, |own| own.share_on(self.index).blocks);
        (self.room_for_regions() + self.runs.bytes.load(SeqCst)).min(self.capacity()).saturating_sub(own)
    }

    /// The room that there is now, and how much more will come once checkpoints' loans end and the regions other than
    /// `own` leave. What other runs have is in neither.
    pub fn room_now_and_later(&self, own: Option<&Arc<Region>>) -> Result<(u64, u64)> {
        let Room { under_limit, to_map, on_card, slack, .. } = self.room(false)?;
        let can_leave = |region: &&Arc<Region>| {
            let status = region.status();
            !status.kept && status.phase != Phase::Away && own.is_none_or(|own| own.id != region.id)
        };
        let regions = self.shared.names.regions("");
        let leaving: u64 = regions.iter().filter(can_leave).map(|it| it.share_on(self.index).blocks).sum();
        Ok((under_limit.min(to_map.min(on_card).saturating_add(slack)), leaving + self.lent.load(SeqCst)))
    }
}
