//! Reserved addresses, from which blocks are cut. [`Backing`](super::backing::Backing) puts memory behind them.

use super::ranges::FreeRanges;
use crate::backend::Span;
use crate::stream::Marks;

/// [`Arena::occupied`] includes free ranges shorter than this, since copying one is quicker than starting another copy.
const GAP: u64 = 256 << 10;

pub(super) struct Arena {
    /// In address order, and never adjacent.
    pub extents: Vec<Span>,
    pub free: FreeRanges,
    pub grid: Grid,
    /// Its bytes are on their way to or from the host, so even its empty pieces must stay as they are.
    pub moving: bool,
}

/// How an arena's memory is cut into pieces: multiples of `unit`, none of which crosses a multiple of `largest`.
/// Both count from `origin`.
#[derive(Clone, Copy)]
pub(super) struct Grid {
    pub origin: u64,
    pub unit: u64,
    pub largest: u64,
}

impl Arena {
    pub fn new(grid: Grid) -> Arena {
        Arena { extents: Vec::new(), free: FreeRanges::default(), grid, moving: false }
    }

    pub fn extend(&mut self, extent: Span) {
        self.free.give(extent, Marks::default());
        self.extents.push(extent);
        self.extents.sort_unstable_by_key(|extent| extent.address);
        self.extents.dedup_by(|next, last| {
            let adjacent = last.end() == next.address;
            last.bytes += if adjacent { next.bytes } else { 0 };
            adjacent
        });
    }

    pub fn is_empty(&self) -> bool {
        self.extents.iter().all(|&extent| self.free.containing(extent).is_some())
    }

    /// Ranges that cover every block in use, in address order. A block is never split between two.
    pub fn occupied(&self) -> Vec<Span> {
        let mut runs = Vec::new();
        for &extent in &self.extents {
            let (mut from, end) = (extent.address, Span { address: extent.end(), bytes: 0 });
            for free in self.free.within(extent).chain([end]) {
                if free.bytes >= GAP || free.address == from || free.end() == end.address {
                    if free.address > from {
                        runs.push(Span { address: from, bytes: free.address - from });
                    }
                    from = free.end();
                }
            }
        }
        runs
    }
}
