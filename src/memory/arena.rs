//! A reserved address range, backed with memory piece by piece as it is used.

use std::collections::BTreeSet;

use super::ranges::FreeRanges;
use crate::backend::{Driver, Span};
use crate::error::Result;
use crate::stream::Marks;

/// Mapping costs about the same for any piece, so large ones make it cheap.
pub(crate) const BACKING: u64 = 64 << 20;

pub(super) struct Arena {
    device: usize,
    pub range: Span,
    pub free: FreeRanges,
    /// The addresses of the pieces that have memory behind them.
    pub mapped: BTreeSet<u64>,
}

pub(super) fn piece(address: u64) -> Span {
    Span { address, bytes: BACKING }
}

impl Arena {
    pub fn reserve(driver: &dyn Driver, device: usize, hint: u64, bytes: u64) -> Result<Arena> {
        let range = Span { address: driver.reserve(device, hint, bytes)?, bytes };
        let mut free = FreeRanges::default();
        free.give(range, Marks::default());
        Ok(Arena { device, range, free, mapped: BTreeSet::new() })
    }

    /// The pieces under `span` that have no memory.
    pub fn missing(&self, span: Span) -> Vec<u64> {
        let first = span.address - (span.address - self.range.address) % BACKING;
        (first..span.end())
            .step_by(BACKING as usize)
            .filter(|address| !self.mapped.contains(address))
            .collect()
    }

    /// Backs all of these pieces, or none, and lets `peers` reach them.
    pub fn map(&mut self, driver: &dyn Driver, pieces: &[u64], peers: &[usize]) -> Result<()> {
        let outcome = pieces.iter().try_for_each(|&address| {
            driver.map(self.device, piece(address))?;
            self.mapped.insert(address);
            peers.iter().try_for_each(|&peer| driver.set_peer_access(peer, self.device, piece(address), true))
        });
        if outcome.is_err() {
            for &address in pieces {
                if self.mapped.contains(&address) && driver.unmap(self.device, piece(address)).is_ok() {
                    self.mapped.remove(&address);
                }
            }
        }
        outcome
    }

    /// Unmaps the pieces that hold nothing, waiting for their last uses.
    pub fn trim(&mut self, driver: &dyn Driver) -> Result<()> {
        for address in self.mapped.clone() {
            if let Some((_, marks)) = self.free.containing(piece(address)) {
                marks.synchronize()?;
                driver.unmap(self.device, piece(address))?;
                self.mapped.remove(&address);
            }
        }
        Ok(())
    }

    pub fn destroy(self, driver: &dyn Driver) {
        let stuck = self.mapped.iter().filter(|&&address| driver.unmap(self.device, piece(address)).is_err());
        if stuck.count() == 0 {
            driver.unreserve(self.device, self.range);
        }
    }
}
