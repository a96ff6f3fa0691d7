//! A scope held still, and the copy of it that lets work go on.

use std::sync::Arc;

use super::engine::{Engine, Quiesced};
use super::layout::Layout;
use super::parked::Parked;
use super::{CheckpointOptions, SnapshotTier};
use crate::backend::{Span, Transfer, fingerprint_on_host};
use crate::error::Result;
use crate::memory::{
    CachedPinned, Gather, Heap, PIECE, Route, TempMemory, available_memory, enqueue, unless_short,
};
use crate::parallel;

/// Each gather's copy starts on a page, which suits both wide copies and direct writes.
const ALIGNMENT: u64 = 4096;

/// Less than this is not worth a thread to map it.
const LEAST_AHEAD: u64 = 16 << 20;

/// Where the bytes of one gather are to be read from.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Place {
    /// The buffers themselves, or their parked copy.
    Original,
    /// This address in spare device memory.
    Device(u64),
    /// This offset in pinned memory.
    Pinned(u64),
}

pub(super) struct Snapshot {
    places: Vec<Place>,
    temps: Vec<TempMemory>,
    pinned: Option<CachedPinned>,
    parked: Option<Arc<Parked>>,
}

/// The fingerprint of every part, slot by slot.
pub(super) fn fingerprints(
    engine: &Engine,
    quiesced: &Quiesced,
    layout: &Layout,
) -> Result<Vec<Arc<[u128]>>> {
    if let Some(parked) = quiesced.parked() {
        return parallel::map(&layout.slots, |_: &mut (), slot| {
            let print = |&span| Ok(fingerprint_on_host(parked.bytes(slot.shard.device, span)?));
            slot.shard.spans.iter().map(print).collect()
        });
    }
    let mut prints = vec![Arc::default(); layout.slots.len()];
    for heap in engine.memory.open_heaps() {
        let shards = || layout.slots.iter().enumerate().filter(|(_, slot)| slot.shard.device == heap.index);
        let groups: Vec<&[Span]> = shards().flat_map(|(_, slot)| slot.shard.spans.chunks(1)).collect();
        if !groups.is_empty() {
            let all = heap.driver().fingerprint(engine.copier.stream(heap.index)?.raw(), &groups)?;
            let mut rest = &all[..];
            for (index, slot) in shards() {
                let own;
                (own, rest) = rest.split_at(slot.shard.spans.len());
                prints[index] = own.into();
            }
        }
    }
    Ok(prints)
}

/// Runs `work` while another thread borrows the `foreseen` bytes on each device that has room for them.
///
/// This cannot come before the cut: a lease or callback that ran short would wait for the loan, and the cut for it.
pub(super) fn mapping_meanwhile<T>(
    engine: &Engine,
    quiesced: &Quiesced,
    foreseen: impl Fn(usize) -> u64 + Sync,
    limit: u64,
    work: impl FnOnce() -> T,
) -> (T, Vec<TempMemory>) {
    let wanting =
        || engine.memory.open_heaps().filter(|heap| (LEAST_AHEAD..=limit).contains(&foreseen(heap.index)));
    if quiesced.parked().is_some() || wanting().next().is_none() {
        return (work(), Vec::new());
    }
    // A failure here is met again, and reported, when the snapshot maps for itself.
    let borrow = |heap: &Arc<Heap>| {
        let (bytes, room) = (foreseen(heap.index), TempMemory::room(heap, limit).ok()?);
        let with_padding = (bytes + bytes / 256).min(room);
        (bytes <= room).then(|| TempMemory::borrow(heap, with_padding).ok().flatten())?
    };
    std::thread::scope(|threads| {
        let map = || wanting().filter_map(borrow).collect::<Vec<_>>();
        let mapper = std::thread::Builder::new().name("ctxpool-map".into()).spawn_scoped(threads, map);
        (work(), mapper.ok().and_then(|mapper| mapper.join().ok()).unwrap_or_default())
    })
}

impl Snapshot {
    /// Copies as many of the gathers as there is room for, into those of `spares` that suit, and waits.
    pub fn take(
        engine: &Engine,
        quiesced: &Quiesced,
        gathers: &[Gather<'_>],
        temps: Vec<TempMemory>,
        options: &CheckpointOptions,
    ) -> Result<Snapshot> {
        let (places, parked) = (vec![Place::Original; gathers.len()], quiesced.parked().cloned());
        let mut snapshot = Snapshot { places, temps: Vec::new(), pinned: None, parked };
        if snapshot.parked.is_none() {
            engine.copier.finishing(|| {
                snapshot.copy_to_devices(engine, gathers, temps, options.device_limit)?;
                snapshot.copy_to_host(engine, gathers, options.pinned_limit)
            })?;
        }
        Ok(snapshot)
    }

    fn copy_to_devices(
        &mut self,
        engine: &Engine,
        gathers: &[Gather<'_>],
        mut ahead: Vec<TempMemory>,
        limit: u64,
    ) -> Result<()> {
        for heap in engine.memory.open_heaps() {
            let own = || gathers.iter().enumerate().filter(|(_, it)| it.device == heap.index && it.bytes > 0);
            if own().next().is_none() {
                continue;
            }
            let (mut offsets, mut bytes) = arrange(own(), u64::MAX);
            let mut temp =
                ahead.iter().position(|it| it.device() == heap.index).map(|at| ahead.swap_remove(at));
            // One that is far too large would keep memory from others for the whole of the write.
            let suits = bytes..=bytes + (bytes / 4).max(LEAST_AHEAD);
            temp = temp.filter(|temp| bytes <= limit && suits.contains(&temp.bytes()));
            if temp.is_none() {
                (offsets, bytes) = arrange(own(), TempMemory::room(heap, limit)?);
                temp = (bytes > 0).then(|| TempMemory::borrow(heap, bytes)).transpose()?.flatten();
            }
            let Some(temp) = temp else { continue };
            let base = temp.address();
            self.temps.push(temp);
            offsets.iter().for_each(|&(index, offset)| self.places[index] = Place::Device(base + offset));
            let copies = offsets.iter().flat_map(|&(index, offset)| copies(gathers[index], base + offset));
            enqueue(&*engine.copier.stream(heap.index)?, copies, Route::WithinDevice)?;
        }
        Ok(())
    }

    /// All that is left or none of it: a save that has to write through should not hold much memory as well.
    fn copy_to_host(&mut self, engine: &Engine, gathers: &[Gather<'_>], limit: Option<u64>) -> Result<()> {
        let left = gathers.iter().enumerate().filter(|&(index, it)| self.is_live(index, it));
        let (offsets, bytes) = arrange(left, u64::MAX);
        let Some(&(first, _)) = offsets.first() else { return Ok(()) };
        let usual = || engine.pinned_cache.ready_bytes().max(available_memory().unwrap_or(0) / 4);
        if bytes > limit.unwrap_or_else(usual) {
            return Ok(());
        }
        let heap = engine.memory.devices[gathers[first].device].heap();
        self.pinned = unless_short(engine.pinned_cache.take(heap, bytes))?;
        let Some(base) = self.pinned.as_ref().map(|pinned| pinned.span().address) else { return Ok(()) };
        offsets.iter().for_each(|&(index, offset)| self.places[index] = Place::Pinned(offset));
        for heap in engine.memory.open_heaps() {
            let own = offsets.iter().filter(|&&(index, _)| gathers[index].device == heap.index);
            let mut copies =
                own.flat_map(|&(index, offset)| copies(gathers[index], base + offset)).peekable();
            if copies.peek().is_some() {
                enqueue(&*engine.copier.stream(heap.index)?, copies, Route::AcrossBus)?;
            }
        }
        Ok(())
    }

    /// Whether this gather can be read only while the cut is held.
    pub fn is_live(&self, index: usize, gather: &Gather<'_>) -> bool {
        self.places[index] == Place::Original && self.parked.is_none() && gather.bytes > 0
    }

    pub fn tier(&self, gathers: &[Gather<'_>]) -> SnapshotTier {
        if gathers.iter().enumerate().any(|(index, gather)| self.is_live(index, gather)) {
            SnapshotTier::WriteThrough
        } else if self.pinned.is_some() || self.parked.is_some() {
            SnapshotTier::Pinned
        } else {
            SnapshotTier::Device
        }
    }

    /// Hands a gather's bytes to `sink` in order.
    pub fn read(
        &self,
        engine: &Engine,
        index: usize,
        gather: Gather<'_>,
        sink: &mut dyn FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        let drain = |gather, sink| match engine.copier.drain(gather, sink) {
            // A copy may be in flight from memory that the caller is about to let go of.
            Err(error) => engine.copier.finishing(|| Err(error)),
            done => done,
        };
        match (self.places[index], &self.parked, &self.pinned) {
            (Place::Device(address), ..) => {
                let spans = [Span { address, bytes: gather.bytes }];
                drain(Gather { spans: &spans, ..gather }, sink)
            }
            (Place::Pinned(offset), _, Some(pinned)) => pinned.bytes()[offset as usize..]
                [..gather.bytes as usize]
                .chunks(PIECE as usize)
                .try_for_each(sink),
            (_, Some(parked), _) => gather.spans.iter().try_for_each(|&span| {
                parked.bytes(gather.device, span)?.chunks(PIECE as usize).try_for_each(&mut *sink)
            }),
            _ => drain(gather, sink),
        }
    }
}

/// Lays out those gathers that fit in `room`: each one's index and offset, and the bytes in all.
fn arrange<'a>(
    gathers: impl Iterator<Item = (usize, &'a Gather<'a>)>,
    room: u64,
) -> (Vec<(usize, u64)>, u64) {
    let (mut offsets, mut end) = (Vec::new(), 0u64);
    for (index, gather) in gathers {
        let offset = end.next_multiple_of(if gather.bytes < ALIGNMENT { 16 } else { ALIGNMENT });
        if offset + gather.bytes <= room {
            offsets.push((index, offset));
            end = offset + gather.bytes;
        }
    }
    (offsets, end)
}

/// The copies that put a gather's bytes back to back at `to`.
fn copies(gather: Gather<'_>, mut to: u64) -> impl Iterator<Item = Transfer> {
    gather.spans.iter().map(move |span| {
        to += span.bytes;
        Transfer { from: span.address, to: to - span.bytes, bytes: span.bytes }
    })
}
