//! The memory that one device's arenas have taken from the driver, piece by piece.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use super::arena::{Arena, Grid};
use crate::backend::{Driver, Span};
use crate::error::Result;

/// Mapping costs about the same for any piece, so large ones make it cheap.
pub(crate) const LARGEST_PIECE: u64 = 64 << 20;

pub(super) struct Backing {
    driver: Arc<dyn Driver>,
    device: usize,
    /// Lengths by address.
    pieces: BTreeMap<u64, u64>,
    /// Pieces that an evicted region has left mapped, for a waking one to take over.
    spares: Vec<Span>,
    /// The bytes in `pieces` and `spares`. It is shared so that it can be read without the heap's lock.
    bytes: Arc<AtomicU64>,
    /// The devices that may reach this one's memory.
    pub peers: Vec<usize>,
}

impl Backing {
    pub fn new(driver: Arc<dyn Driver>, device: usize, bytes: Arc<AtomicU64>) -> Backing {
        Backing { driver, device, pieces: BTreeMap::new(), spares: Vec::new(), bytes, peers: Vec::new() }
    }

    pub fn spare_bytes(&self) -> u64 {
        self.spares.iter().map(|spare| spare.bytes).sum()
    }

    pub fn pieces(&self) -> impl Iterator<Item = Span> {
        self.pieces.iter().map(|(&address, &bytes)| Span { address, bytes })
    }

    pub fn pieces_of(&self, arena: &Arena) -> Vec<Span> {
        let within = |extent: &Span| self.pieces.range(extent.address..extent.end());
        arena.extents.iter().flat_map(within).map(|(&address, &bytes)| Span { address, bytes }).collect()
    }

    pub fn covers(&self, address: u64) -> bool {
        self.pieces.range(..=address).next_back().is_some_and(|(start, bytes)| address < start + bytes)
    }

    /// The pieces to map for all of `spans`, which are in address order, to have memory.
    pub fn missing(&self, Grid { origin, unit, largest }: Grid, spans: &[Span]) -> Vec<Span> {
        let units =
            |span: &Span| (span.address - (span.address - origin) % unit..span.end()).step_by(unit as usize);
        let mut missing: Vec<Span> = Vec::new();
        for address in spans.iter().flat_map(units).filter(|&address| !self.covers(address)) {
            match missing.last_mut() {
                Some(last) if last.end() > address => {}
                Some(last) if last.end() == address && !(address - origin).is_multiple_of(largest) => {
                    last.bytes += unit
                }
                _ => missing.push(Span { address, bytes: unit }),
            }
        }
        missing
    }

    /// Backs all of these pieces, or none. Each takes over a spare of its own size, or else has spares freed to make
    /// room for it.
    pub fn map(&mut self, pieces: &[Span]) -> Result<()> {
        let outcome = pieces.iter().try_for_each(|&piece| self.map_one(piece));
        if outcome.is_err() {
            pieces.iter().for_each(|&piece| _ = self.unmap(piece));
        }
        outcome
    }

    fn map_one(&mut self, piece: Span) -> Result<()> {
        while let Some(at) = self.spares.iter().position(|spare| spare.overlaps(piece)) {
            self.drop_spare(at)?;
        }
        if let Some(at) = self.spares.iter().rposition(|spare| spare.bytes == piece.bytes) {
            let spare = self.spares.swap_remove(at);
            self.bytes.fetch_sub(spare.bytes, SeqCst);
            self.driver
                .remap(self.device, spare, piece.address)
                .inspect_err(|_| _ = self.driver.unmap(self.device, spare))?;
        } else {
            let mut freed = 0;
            while freed < piece.bytes && !self.spares.is_empty() {
                freed += self.drop_spare(self.spares.len() - 1)?;
            }
            self.driver.map(self.device, piece)?;
        }
        self.pieces.insert(piece.address, piece.bytes);
        self.bytes.fetch_add(piece.bytes, SeqCst);
        self.peers.iter().try_for_each(|&peer| self.driver.set_peer_access(peer, self.device, piece, true))
    }

    /// Does nothing unless the piece is mapped. No work on it is in flight.
    pub fn unmap(&mut self, piece: Span) -> Result<()> {
        if self.pieces.contains_key(&piece.address) {
            self.driver.unmap(self.device, piece)?;
            self.pieces.remove(&piece.address);
            self.bytes.fetch_sub(piece.bytes, SeqCst);
        }
        Ok(())
    }

    /// Makes all of an arena's pieces spares. No work on them is in flight.
    pub fn abandon(&mut self, arena: &Arena) {
        for piece in self.pieces_of(arena) {
            self.pieces.remove(&piece.address);
            self.spares.push(piece);
        }
    }

    pub fn drop_spares(&mut self) -> Result<()> {
        (0..self.spares.len()).rev().try_for_each(|at| self.drop_spare(at).map(drop))
    }

    fn drop_spare(&mut self, at: usize) -> Result<u64> {
        self.driver.unmap(self.device, self.spares[at])?;
        let bytes = self.spares.swap_remove(at).bytes;
        self.bytes.fetch_sub(bytes, SeqCst);
        Ok(bytes)
    }

    /// Unmaps an arena's pieces that hold nothing. Unless told to `wait` for their last uses, it leaves those that
    /// have some to come, and then returns false.
    pub fn trim(&mut self, arena: &Arena, wait: bool) -> Result<bool> {
        let mut all = true;
        for piece in self.pieces_of(arena) {
            match arena.free.containing(piece) {
                Some((_, marks)) if wait || marks.is_over() => {
                    marks.synchronize().and_then(|()| self.unmap(piece))?
                }
                Some(_) => all = false,
                None => {}
            }
        }
        Ok(all)
    }

    /// Unmaps everything, and gives up those of the reservations that this leaves empty.
    pub fn destroy(&mut self, reservations: impl Iterator<Item = Span>, driver_usable: bool) {
        let all: Vec<Span> = self.pieces().chain(self.spares.iter().copied()).collect();
        (self.pieces, self.spares) = Default::default();
        self.bytes.store(0, SeqCst);
        if driver_usable {
            let stuck: Vec<Span> =
                all.into_iter().filter(|&piece| self.driver.unmap(self.device, piece).is_err()).collect();
            let empty = reservations.filter(|range| !stuck.iter().any(|piece| piece.overlaps(*range)));
            empty.for_each(|range| self.driver.unreserve(self.device, range));
        }
    }
}
