//! The copy of a scope that lets work go on.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::engine::Engine;
use super::layout::{BufferList, Layout, ShardState};
use super::quiesce::Quiesced;
use super::{CheckpointOptions, SnapshotTier};
use crate::backend::{Span, Transfer};
use crate::error::Result;
use crate::memory::{
    CachedPinned, Copier, Gather, Heap, LONG_PIECE, Route, TempMemory, available_memory, enqueue,
    unless_short,
};
use crate::parallel;
use crate::residency::Image;

/// A scope up to this size is quicker to copy to the host, and compare there, than to wait for a busy device.
const SMALL: u64 = 4 << 20;

/// Each gather's copy starts on a page, which suits both wide copies and direct writes.
const ALIGNMENT: u64 = 4096;

/// Less than this is not worth a thread to map it.
const LEAST_AHEAD: u64 = 16 << 20;

/// Where the bytes of one gather are to be read from.
enum CopyPlace {
    /// The buffers themselves.
    Original,
    /// A copy that there was already.
    Image(Arc<Image>),
    /// This address in spare device memory.
    Device(u64),
    /// This offset in pinned memory.
    Pinned(u64),
}

/// Room for a copy of some gathers, and then that copy.
pub(super) struct Snapshot {
    places: Vec<CopyPlace>,
    temps: Vec<TempMemory>,
    pinned: Option<CachedPinned>,
    has_images: bool,
    copier: Copier,
}

/// Copies a small scope to the host if another's work has the device. Kernels, and copies within the device, would
/// each wait for a share of it, but the copy engines are free.
pub(super) fn copy_if_small(
    engine: &Engine,
    quiesced: &mut Quiesced,
    list: &BufferList,
    options: &CheckpointOptions,
) -> Result<()> {
    if quiesced.is_parked() || list.bytes > options.pinned_limit.map_or(SMALL, |limit| limit.min(SMALL)) {
        return Ok(());
    }
    let on_device: Vec<_> =
        list.buffers.iter().filter(|it| it.bytes > 0 && quiesced.image_of(it.group).is_none()).collect();
    if let Some(device) = on_device.first().map(|first| first.device)
        && on_device.iter().all(|it| it.device == device)
        && engine.memory.devices[device].heap().streams.is_busy()
    {
        let spans: Vec<Span> =
            on_device.iter().map(|it| Span { address: it.address, bytes: it.bytes }).collect();
        let all = Gather { device, spans: &spans, bytes: spans.iter().map(|span| span.bytes).sum() };
        quiesced.image = Some(Arc::new(Image::of_small(&Copier::new(&engine.memory), all)?));
    }
    Ok(())
}

/// The fingerprint of every part, slot by slot.
pub(super) fn fingerprints(
    engine: &Engine,
    quiesced: &Quiesced,
    layout: &Layout,
) -> Result<Vec<Arc<[u128]>>> {
    let mut prints = vec![Arc::default(); layout.slots.len()];
    let (slots, copier) = (
        || layout.slots.iter().map(|ShardState { shard, .. }| shard).enumerate(),
        Copier::new(&engine.memory),
    );
    let copied: Vec<_> = slots()
        .filter_map(|(index, shard)| Some((index, shard, quiesced.image_of(shard.group())?.clone())))
        .collect();
    let on_host = parallel::map(&copied, |_: &mut (), (_, shard, image)| {
        image.fingerprints(shard.device, &shard.spans)
    })?;
    copied.iter().zip(on_host).for_each(|((index, ..), own)| prints[*index] = own.into());
    for heap in engine.memory.open_heaps() {
        let shards = || {
            slots()
                .filter(|(_, shard)| shard.device == heap.index && quiesced.image_of(shard.group()).is_none())
        };
        let groups: Vec<&[Span]> = shards().flat_map(|(_, shard)| shard.spans.chunks(1)).collect();
        if !groups.is_empty() {
            let all = heap.driver().fingerprint(copier.stream(heap.index)?.raw(), &groups)?;
            let mut rest = &all[..];
            for (index, shard) in shards() {
                let own;
                (own, rest) = rest.split_at(shard.spans.len());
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
    if quiesced.is_parked() || wanting().next().is_none() {
        return (work(), Vec::new());
    }
    // A failure here is met again, and reported, when the snapshot maps for itself.
    let borrow = |heap: &Arc<Heap>| {
        let (bytes, room) = (foreseen(heap.index), TempMemory::room(heap, limit).ok()?);
        let with_padding = (bytes + bytes / 256).min(room);
        if bytes <= room { TempMemory::borrow(heap, with_padding).ok()? } else { None }
    };
    std::thread::scope(|threads| {
        let map = || wanting().filter_map(borrow).collect::<Vec<_>>();
        let mapper = std::thread::Builder::new().name("ctxpool-map".into()).spawn_scoped(threads, map);
        (work(), mapper.ok().and_then(|mapper| mapper.join().ok()).unwrap_or_default())
    })
}

impl Snapshot {
    /// Finds room for as many of the gathers as it can, in those of `temps` that suit. Each comes with its group.
    pub fn plan(
        engine: &Engine,
        quiesced: &Quiesced,
        gathers: &[Gather<'_>],
        groups: impl Iterator<Item = u64>,
        temps: Vec<TempMemory>,
        options: &CheckpointOptions,
    ) -> Result<Snapshot> {
        let places: Vec<CopyPlace> = groups
            .map(|group| quiesced.image_of(group).cloned().map_or(CopyPlace::Original, CopyPlace::Image))
            .collect();
        let has_images =
            quiesced.is_parked() || places.iter().any(|place| matches!(place, CopyPlace::Image(_)));
        let mut snapshot = Snapshot {
            places,
            has_images,
            temps: Vec::new(),
            pinned: None,
            copier: Copier::new(&engine.memory),
        };
        if !quiesced.is_parked() {
            snapshot.place_on_devices(engine, gathers, temps, options.device_limit)?;
            snapshot.place_on_host(engine, gathers, options.pinned_limit)?;
        }
        Ok(snapshot)
    }

    fn place_on_devices(
        &mut self,
        engine: &Engine,
        gathers: &[Gather<'_>],
        mut ahead: Vec<TempMemory>,
        limit: u64,
    ) -> Result<()> {
        for heap in engine.memory.open_heaps() {
            let own = || {
                gathers
                    .iter()
                    .enumerate()
                    .filter(|&(index, it)| it.device == heap.index && self.is_live(index, it))
            };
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
                temp = if bytes > 0 { TempMemory::borrow(heap, bytes)? } else { None };
            }
            let Some(temp) = temp else { continue };
            let base = temp.address();
            self.temps.push(temp);
            offsets.iter().for_each(|&(index, offset)| self.places[index] = CopyPlace::Device(base + offset));
        }
        Ok(())
    }

    /// All that is left or none of it: a save that has to write through should not hold much memory as well.
    fn place_on_host(&mut self, engine: &Engine, gathers: &[Gather<'_>], limit: Option<u64>) -> Result<()> {
        let left = gathers.iter().enumerate().filter(|&(index, it)| self.is_live(index, it));
        let (offsets, bytes) = arrange(left, u64::MAX);
        let Some(&(first, _)) = offsets.first() else { return Ok(()) };
        let usual =
            || engine.memory.shared.pinned_cache.ready_bytes().max(available_memory().unwrap_or(0) / 4);
        if bytes > limit.unwrap_or_else(usual) {
            return Ok(());
        }
        let heap = engine.memory.devices[gathers[first].device].heap();
        self.pinned = unless_short(engine.memory.shared.pinned_cache.take(heap, bytes))?;
        if self.pinned.is_some() {
            offsets.iter().for_each(|&(index, offset)| self.places[index] = CopyPlace::Pinned(offset));
        }
        Ok(())
    }

    /// The copies that fill a gather's place, one for each of its spans, if it has one to fill.
    pub fn copies<'a>(
        &self,
        index: usize,
        gather: Gather<'a>,
    ) -> Option<(Route, impl Iterator<Item = Transfer> + use<'a>)> {
        let (route, mut to) = match self.places[index] {
            CopyPlace::Device(address) => (Route::WithinDevice, address),
            CopyPlace::Pinned(offset) => (Route::AcrossBus, self.pinned.as_ref()?.span().address + offset),
            CopyPlace::Original | CopyPlace::Image(_) => return None,
        };
        let copy = move |span: &Span| {
            to += span.bytes;
            Transfer { from: span.address, to: to - span.bytes, bytes: span.bytes }
        };
        Some((route, gather.spans.iter().map(copy)))
    }

    /// Makes the copy, and waits for it.
    pub fn fill(&self, gathers: &[Gather<'_>]) -> Result<()> {
        let mut batches = BTreeMap::<_, Vec<_>>::new();
        for (index, &gather) in gathers.iter().enumerate() {
            if let Some((route, copies)) = self.copies(index, gather) {
                batches.entry((gather.device, route)).or_default().extend(copies);
            }
        }
        self.copier.finishing(|| {
            batches.into_iter().try_for_each(|((device, route), copies)| {
                enqueue(&*self.copier.stream(device)?, copies.into_iter(), route)
            })
        })
    }

    pub fn for_a_network(self) -> Snapshot {
        Snapshot { copier: self.copier.for_a_network(), ..self }
    }

    /// Whether this gather can be read only while the cut is held.
    pub fn is_live(&self, index: usize, gather: &Gather<'_>) -> bool {
        matches!(self.places[index], CopyPlace::Original) && gather.bytes > 0
    }

    pub fn tier(&self, gathers: &[Gather<'_>]) -> SnapshotTier {
        if gathers.iter().enumerate().any(|(index, gather)| self.is_live(index, gather)) {
            SnapshotTier::WriteThrough
        } else if self.pinned.is_some() || self.has_images {
            SnapshotTier::Pinned
        } else {
            SnapshotTier::Device
        }
    }

    /// Hands a gather's bytes to `sink` in order.
    pub fn read(
        &self,
        index: usize,
        gather: Gather<'_>,
        sink: &mut dyn FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        let drain = |gather, sink| match self.copier.drain(gather, sink) {
            // A copy may be in flight from memory that the caller is about to let go of.
            Err(error) => self.copier.finishing(|| Err(error)),
            done => done,
        };
        match (&self.places[index], &self.pinned) {
            (&CopyPlace::Device(address), _) => {
                let spans = [Span { address, bytes: gather.bytes }];
                drain(Gather { spans: &spans, ..gather }, sink)
            }
            (&CopyPlace::Pinned(offset), Some(pinned)) => pinned.bytes()[offset as usize..]
                [..gather.bytes as usize]
                .chunks(LONG_PIECE as usize)
                .try_for_each(sink),
            (CopyPlace::Image(image), _) => {
                image.read(gather.device, gather.spans, &mut |_, piece| sink(piece))
            }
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
