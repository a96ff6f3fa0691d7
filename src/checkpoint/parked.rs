//! The devices' memory, moved to the host. Its addresses stay reserved, so it comes back to the same place.

use std::sync::Arc;

use super::engine::Engine;
use crate::backend::{Span, Transfer};
use crate::error::{Bytes, Result, ensure, err};
use crate::memory::{BACKING, CachedPinned, Heap};

/// What one piece of backing held.
struct Piece {
    device: usize,
    address: u64,
    /// From the device to the host.
    copies: Vec<Transfer>,
}

pub(super) struct Parked {
    pinned: Option<CachedPinned>,
    /// For each device, in order: the occupied ranges, and their offsets in the pinned memory.
    runs: Vec<Vec<(Span, u64)>>,
    /// In order of offset within each device, so that all the devices' copies run at once.
    pieces: Vec<Piece>,
}

impl Parked {
    /// Finds the memory to park and a place for it. Moves nothing. The devices have been drained.
    pub fn plan(engine: &Engine) -> Result<Parked> {
        let (mut runs, mut bytes) = (vec![Vec::new(); engine.memory.devices.len()], 0);
        for heap in engine.memory.open_heaps() {
            heap.trim()?;
            for span in heap.occupied() {
                runs[heap.index].push((span, bytes));
                bytes += span.bytes.next_multiple_of(4096);
            }
        }
        let through = engine.memory.open_heaps().next().filter(|_| bytes > 0);
        let pinned = through.map(|heap| engine.pinned_cache.take(heap, bytes)).transpose()?;
        let base = pinned.as_ref().map_or(0, |pinned| pinned.span().address);

        let mut pieces = Vec::new();
        for heap in engine.memory.open_heaps() {
            let runs = &runs[heap.index];
            for (rank, address) in heap.mapped_pieces().into_iter().enumerate() {
                let first = runs.partition_point(|(span, _)| span.end() <= address);
                let inside = runs[first..].iter().take_while(|(span, _)| span.address < address + BACKING);
                let copies = inside.map(|&(span, offset)| {
                    let (from, end) = (span.address.max(address), span.end().min(address + BACKING));
                    Transfer { from, to: base + offset + (from - span.address), bytes: end - from }
                });
                pieces.push((rank, Piece { device: heap.index, address, copies: copies.collect() }));
            }
        }
        pieces.sort_by_key(|(rank, _)| *rank);
        Ok(Parked { pinned, runs, pieces: pieces.into_iter().map(|(_, piece)| piece).collect() })
    }

    /// Copies everything out, unmapping each piece while the next is copied. After a failure, the pieces that
    /// are unmapped have been copied.
    pub fn move_out(&self, engine: &Engine) -> Result<()> {
        engine.copier.finishing(|| {
            let mut copied = Vec::with_capacity(self.pieces.len());
            for piece in &self.pieces {
                let stream = engine.copier.stream(piece.device)?;
                piece.copies.iter().try_for_each(|&copy| stream.driver().copy(stream.raw(), copy))?;
                copied.push(stream.event()?);
            }
            self.pieces.iter().zip(copied).try_for_each(|(piece, copied)| {
                copied.synchronize()?;
                heap(engine, piece).unmap_piece(piece.address)
            })
        })
    }

    /// The bytes that each device must have free for [`Parked::move_back`].
    pub fn needs(&self, engine: &Engine) -> Vec<u64> {
        let mut needs = vec![0; self.runs.len()];
        self.absent(engine).for_each(|piece| needs[piece.device] += BACKING);
        needs
    }

    fn absent<'a>(&'a self, engine: &'a Engine) -> impl Iterator<Item = &'a Piece> {
        self.pieces.iter().filter(|piece| !heap(engine, piece).is_piece_mapped(piece.address))
    }

    /// Maps each piece that is unmapped while the one before is copied. A failure unmaps them again.
    pub fn move_back(&self, engine: &Engine) -> Result<()> {
        for (device, needed) in self.needs(engine).into_iter().enumerate().filter(|&(_, needed)| needed > 0) {
            let free = engine.driver().free_memory(device)?;
            ensure!(
                needed <= free,
                OutOfMemory,
                "device {device} has {} free, and the parked buffers need {}",
                Bytes(free),
                Bytes(needed)
            );
        }
        let absent: Vec<&Piece> = self.absent(engine).collect();
        let mut mapped = 0;
        let outcome = engine.copier.finishing(|| {
            absent.iter().try_for_each(|piece| {
                let stream = engine.copier.stream(piece.device)?;
                heap(engine, piece).map_piece(piece.address)?;
                mapped += 1;
                piece.copies.iter().try_for_each(|&Transfer { from, to, bytes }| {
                    stream.driver().copy(stream.raw(), Transfer { from: to, to: from, bytes })
                })
            })
        });
        if outcome.is_err() {
            for piece in &absent[..mapped] {
                if let Err(error) = heap(engine, piece).unmap_piece(piece.address) {
                    // The piece would pass for whole next time, and hand back whatever it happens to hold.
                    return Err(engine.driver().poison().record(piece.device, &error.to_string()));
                }
            }
        }
        outcome
    }

    /// What a range of a buffer held.
    pub fn bytes(&self, device: usize, span: Span) -> Result<&[u8]> {
        let runs = &self.runs[device];
        let run = runs.get(runs.partition_point(|(run, _)| run.end() <= span.address));
        match (run, &self.pinned) {
            (Some(&(run, offset)), Some(pinned))
                if run.address <= span.address && span.end() <= run.end() =>
            {
                Ok(&pinned.bytes()[(offset + span.address - run.address) as usize..][..span.bytes as usize])
            }
            _ => Err(err!(Internal, "{span:x?} of device {device} was not parked")),
        }
    }
}

fn heap<'a>(engine: &'a Engine, piece: &Piece) -> &'a Arc<Heap> {
    engine.memory.devices[piece.device].heap()
}
