//! # Note: overlap
//!
//! Under the cut a snapshot's copies are only promised, each as a *read* of its buffer. They are enqueued once work has
//! gone on. A later write queues behind its buffer's copy on the device, and a later read waits for nothing. That holds
//! for what ctxpool can see, so:
//!
//! - The cut stays until the copy has finished if a pointer that may be written undeclared has been handed out.
//!   Whoever asks for one meanwhile waits for the copy. Each side notes itself before it looks for the other.
//! - Where a pointer came with the promise to declare its writes, the copy is [checked](Check) against the
//!   fingerprints that were taken under the cut.

use std::collections::{BTreeMap, HashMap};

use super::layout::{Shard, ShardState};
use super::quiesce::Freeze;
use super::snapshot::Snapshot;
use crate::backend::{HostFingerprint, Transfer};
use crate::error::{Detail, Error, ErrorKind, Result};
use crate::memory::{Buffer, Copier, ENGINE_BYTES, Exposure, Route, enqueue};
use crate::stream::{Mark, Promise};

/// The long copies across the bus are grouped into about this many stages. A write waits only for its buffer's stage.
const STAGES: u64 = 8;

/// A copy within the device that is this long is a launch of its own. One launch for all would hold the whole card.
const ALONE: u64 = 16 << 20;

struct BufferCopy<'a> {
    transfer: Transfer,
    buffer: &'a Buffer,
    route: Route,
}

/// Copies that have been promised. If it is dropped instead, none is made.
pub(super) struct Overlap {
    stages: Vec<CopyStage>,
    /// By device. Declared before `copier`, so that they are dropped before it gives their streams back.
    promises: BTreeMap<usize, Promise>,
    copier: Copier,
    /// The furthest that any of the buffers is exposed.
    pub exposure: Exposure,
    _freeze: Freeze,
}

struct CopyStage {
    device: usize,
    route: Route,
    transfers: Vec<Transfer>,
    end: Mark,
}

impl Overlap {
    /// Promises the copies of `shards`. `None` if one of their buffers is not among `buffers` any more.
    pub fn promise(
        copier: Copier,
        snapshot: &Snapshot,
        shards: &[&Shard],
        buffers: &[Buffer],
        freeze: impl FnOnce() -> Freeze,
    ) -> Result<Option<Overlap>> {
        let by_place: HashMap<_, _> = buffers
            .iter()
            .filter(|buffer| buffer.size_bytes() > 0)
            .map(|buffer| ((buffer.device(), buffer.span().address), buffer))
            .collect();
        let mut copies = Vec::new();
        for (index, shard) in shards.iter().enumerate() {
            let Some((route, transfers)) = snapshot.copies(index, shard.gather()) else { continue };
            for (transfer, address) in transfers.zip(shard.buffer_addresses()).filter(|(it, _)| it.bytes > 0)
            {
                let Some(buffer) = by_place.get(&(shard.device, address)) else { return Ok(None) };
                copies.push(BufferCopy { transfer, buffer, route });
            }
        }

        let (stages, promises) = Default::default();
        let mut overlap = Overlap {
            stages,
            promises,
            copier: copier.beside_work(),
            exposure: Exposure::None,
            _freeze: freeze(),
        };
        for stage in in_stages(copies).chunk_by(|a, b| a.0 == b.0) {
            let ((device, _), BufferCopy { route, .. }) = stage[0];
            let stream = overlap.copier.stream(device)?;
            let end = overlap.promises.entry(device).or_insert_with(|| Promise::new(stream)).stream().mark();
            for (_, BufferCopy { buffer, .. }) in stage {
                buffer.tracker().add_copy(&end);
                overlap.exposure = overlap.exposure.max(buffer.exposure());
            }
            let transfers = stage.iter().map(|(_, copy)| copy.transfer).collect();
            overlap.stages.push(CopyStage { device, route, transfers, end });
        }
        Ok(Some(overlap))
    }

    /// Makes the copies, and waits for them.
    pub fn copy(mut self) -> Result<()> {
        let (stages, promises) = (std::mem::take(&mut self.stages), std::mem::take(&mut self.promises));
        self.copier.finishing(move || {
            for CopyStage { device, route, mut transfers, end } in stages {
                let stream = promises[&device].stream();
                transfers
                    .extract_if(.., |it| route == Route::WithinDevice && it.bytes >= ALONE)
                    .try_for_each(|transfer| stream.driver().copy(stream.raw(), transfer))?;
                enqueue(stream, transfers.into_iter(), route)?;
                promises[&device].keep(&end)?;
            }
            Ok(())
        })
    }
}

/// Gives each copy its device and its stage there, and sorts them by that. Those within the device come first, then
/// the short ones, and then the rest in the order in which the last step wrote them, as the next probably will.
fn in_stages(mut copies: Vec<BufferCopy<'_>>) -> Vec<((usize, u64), BufferCopy<'_>)> {
    let is_long =
        |copy: &BufferCopy<'_>| copy.route == Route::AcrossBus && copy.transfer.bytes >= ENGINE_BYTES;
    let mut long: Vec<_> = copies.extract_if(.., |copy| is_long(copy)).collect();
    long.sort_by_cached_key(|copy| copy.buffer.tracker().last_write());
    let total: u64 = long.iter().map(|copy| copy.transfer.bytes).sum();

    let mut before = 0;
    let long = long.into_iter().map(|copy| {
        let stage = 2 + before / total.div_ceil(STAGES);
        before += copy.transfer.bytes;
        (stage, copy)
    });
    let quick = copies.into_iter().map(|copy| (u64::from(copy.route == Route::AcrossBus), copy));
    let mut all: Vec<_> =
        quick.chain(long).map(|(stage, copy)| ((copy.buffer.device(), stage), copy)).collect();
    // Neighbours in the snapshot are often neighbours on the device, and then become one copy.
    all.sort_by_key(|(stage, copy)| (*stage, copy.transfer.to));
    all
}

/// Compares a shard's bytes, as they come, with the fingerprints of its parts.
pub(super) struct FingerprintCheck<'a> {
    slot: &'a ShardState,
    part: usize,
    seen: u64,
    print: HostFingerprint,
}

impl<'a> FingerprintCheck<'a> {
    pub fn of(slot: &'a ShardState) -> FingerprintCheck<'a> {
        FingerprintCheck { slot, part: 0, seen: 0, print: HostFingerprint::default() }
    }

    pub fn add(&mut self, mut piece: &[u8]) -> Result<()> {
        while let Some(span) = self.slot.shard.spans.get(self.part) {
            let (own, rest) = piece.split_at(piece.len().min((span.bytes - self.seen) as usize));
            self.print.add(own);
            self.seen += own.len() as u64;
            if self.seen < span.bytes {
                break;
            }
            if std::mem::take(&mut self.print).finish() != self.slot.prints[self.part] {
                return Err(overtaken(self.slot.shard.name(self.part)));
            }
            (self.part, self.seen, piece) = (self.part + 1, 0, rest);
        }
        Ok(())
    }
}

fn overtaken(name: &str) -> Error {
    let message = format!(
        "{name:?} was written while the checkpoint was copying it, by code that had not declared the write. \
         Nothing was saved. This scope's later checkpoints will hold work until they have their copy"
    );
    Error::detailed(ErrorKind::Checkpoint, message, Detail::Overtaken)
}
