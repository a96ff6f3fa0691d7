//! Which buffer goes in which shard.
//!
//! A shard is rewritten if any byte of it changes, so the layout is carried from one save to the next and
//! disturbed as little as possible. A shard breaks up only when one of its buffers goes, or when some of its
//! buffers have changed and others have not: those two kinds are then packed apart, so that frozen weights end
//! up in shards that are never written again.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, OnceLock};

use crate::backend::Span;
use crate::error::Result;
use crate::memory::Gather;
use crate::store::manifest::{BufferRecord, Manifest, PartRecord, to_json};
use crate::store::safetensors::{self, Tensor};
use crate::store::shard::{Stamp, StoredShard};

/// The size of a large buffer's ranges, and the most that is packed into one shard.
const SHARD_BYTES: u64 = 32 << 20;
/// A buffer up to this size stays one tensor.
const WHOLE_BYTES: u64 = 2 * SHARD_BYTES;
/// A small scope gets smaller shards, about this many, so that it too is written in parallel and in part.
const SHARDS_WANTED: u64 = 64;
const MIN_SHARD_BYTES: u64 = 1 << 20;
/// Roughly the most header that packing puts in one shard.
const HEADER_BYTES: u64 = 1 << 20;
/// Once a device or group has more shards than this that are under a quarter full, they are merged.
const MAX_SCRAPS: usize = 32;

/// A scope's named buffers, in order of device and address.
#[derive(Default)]
pub(super) struct BufferList {
    pub buffers: Vec<Arc<BufferRecord>>,
    pub bytes: u64,
    json: OnceLock<String>,
}

impl BufferList {
    pub fn new(mut buffers: Vec<Arc<BufferRecord>>) -> BufferList {
        buffers.sort_unstable_by_key(|buffer| (buffer.device, buffer.address));
        let bytes = buffers.iter().map(|buffer| buffer.bytes).sum();
        BufferList { buffers, bytes, json: OnceLock::new() }
    }

    /// The manifest's list of buffers.
    pub fn json(&self) -> &str {
        self.json.get_or_init(|| to_json(&self.buffers))
    }
}

/// A whole buffer, or one range of a large one.
#[derive(Clone)]
pub(super) struct ShardPart {
    buffer: Arc<BufferRecord>,
    offset: u64,
}

impl ShardPart {
    fn all_of(buffer: &Arc<BufferRecord>) -> impl Iterator<Item = ShardPart> {
        let count = if buffer.bytes <= WHOLE_BYTES { 1 } else { buffer.bytes.div_ceil(SHARD_BYTES) };
        (0..count).map(|index| ShardPart { buffer: buffer.clone(), offset: index * SHARD_BYTES })
    }

    /// Parts share a shard only if this is the same.
    fn home(&self) -> (usize, u64) {
        (self.buffer.device, self.buffer.group)
    }

    fn is_range(&self) -> bool {
        self.buffer.bytes > WHOLE_BYTES
    }

    fn bytes(&self) -> u64 {
        if self.is_range() { (self.buffer.bytes - self.offset).min(SHARD_BYTES) } else { self.buffer.bytes }
    }

    fn header_bytes(&self) -> u64 {
        (80 + self.buffer.name.len() + 8 * self.buffer.shape.len()) as u64
    }

    fn tensor(&self) -> Tensor {
        let (BufferRecord { name, dtype, shape, .. }, bytes) = (&*self.buffer, self.bytes());
        if !self.is_range() {
            return Tensor { name: name.to_string(), dtype: *dtype, shape: shape.clone(), bytes };
        }
        let (first, count) = (self.offset / dtype.size(), bytes / dtype.size());
        Tensor {
            name: format!("{name}[{first}:{}]", first + count),
            dtype: *dtype,
            shape: vec![count],
            bytes,
        }
    }
}

/// The parts of one file, all on one device and in one group.
pub(super) struct Shard {
    pub device: usize,
    parts: Vec<ShardPart>,
    /// Where each part lives.
    pub spans: Vec<Span>,
    pub bytes: u64,
    header_bytes: u64,
}

impl Shard {
    fn new(parts: Vec<ShardPart>) -> Arc<Shard> {
        let span =
            |part: &ShardPart| Span { address: part.buffer.address + part.offset, bytes: part.bytes() };
        Arc::new(Shard {
            device: parts[0].buffer.device,
            spans: parts.iter().map(span).collect(),
            bytes: parts.iter().map(ShardPart::bytes).sum(),
            header_bytes: parts.iter().map(ShardPart::header_bytes).sum(),
            parts,
        })
    }

    pub fn group(&self) -> u64 {
        self.parts[0].buffer.group
    }

    pub fn gather(&self) -> Gather<'_> {
        Gather { device: self.device, spans: &self.spans, bytes: self.bytes }
    }

    pub fn header(&self) -> Result<Vec<u8>> {
        safetensors::render(&self.parts.iter().map(ShardPart::tensor).collect::<Vec<_>>(), Default::default())
    }

    /// The name of the buffer that a part is of.
    pub fn name(&self, part: usize) -> &str {
        &self.parts[part].buffer.name
    }

    /// Where the buffer of each part starts.
    pub fn buffer_addresses(&self) -> impl Iterator<Item = u64> {
        self.parts.iter().map(|part| part.buffer.address)
    }

    /// The parts for a manifest, still without checksums.
    pub fn records(&self) -> Vec<PartRecord> {
        let record = |part: &ShardPart| PartRecord {
            buffer: part.buffer.name.clone(),
            offset: part.offset,
            bytes: part.bytes(),
            crc32c: 0,
            index: 0,
            width: part.buffer.dtype.size() as usize,
        };
        self.parts.iter().map(record).collect()
    }
}

/// A shard, and what is known of its content.
#[derive(Clone)]
pub(super) struct ShardState {
    pub shard: Arc<Shard>,
    /// The fingerprint of each part. Empty until this process has taken them.
    pub prints: Arc<[u128]>,
    /// The file that holds it, if there is one.
    pub stored: Option<Arc<StoredShard>>,
}

impl ShardState {
    /// The fingerprint of the whole shard. Each step of the fold is a bijection, so a change in one part always shows.
    pub fn fingerprint(&self) -> u128 {
        const ODD: u128 = 0x2360_ED05_1FC6_5DA4_4385_DF64_9FCC_F645;
        self.prints.iter().fold(0, |sum, print| (sum.rotate_left(61) ^ print).wrapping_mul(ODD))
    }
}

#[derive(Clone, Default)]
pub(super) struct Layout {
    pub buffer_list: Arc<BufferList>,
    pub slots: Vec<ShardState>,
}

impl Layout {
    /// The bytes of the chosen slots on each of `devices`.
    pub fn bytes_by_device(&self, devices: usize, chosen: impl Fn(&ShardState) -> bool) -> Vec<u64> {
        let mut bytes = vec![0; devices];
        let shards = self.slots.iter().filter(|slot| chosen(slot)).map(|slot| &slot.shard);
        shards.for_each(|shard| bytes[shard.device] += shard.bytes);
        bytes
    }

    /// The layout of a generation that was just verified, so that the next save can link to it. It knows no addresses
    /// until it is given a list of buffers. Shards that this code would not have cut the same way are left out.
    pub fn adopt(manifest: Manifest, stamps: Vec<Stamp>) -> Layout {
        let buffers: Vec<Arc<BufferRecord>> = manifest.buffers.into_iter().map(Arc::new).collect();
        let slots = manifest.shards.into_iter().zip(stamps).filter_map(|(record, stamp)| {
            let part = |stored: &PartRecord| {
                let part = ShardPart { buffer: buffers[stored.index].clone(), offset: stored.offset };
                let usual = part.offset.is_multiple_of(SHARD_BYTES) && (part.is_range() || part.offset == 0);
                (usual && part.bytes() == stored.bytes).then_some(part)
            };
            let parts: Vec<ShardPart> = record.parts.iter().map(part).collect::<Option<_>>()?;
            let shard = (!parts.is_empty()).then(|| Shard::new(parts))?;
            Some(ShardState {
                shard,
                prints: Arc::default(),
                stored: Some(Arc::new(StoredShard::new(record, stamp))),
            })
        });
        Layout { slots: slots.collect(), buffer_list: Arc::default() }
    }

    /// The same arrangement, with no files behind it.
    pub fn forget_files(&mut self) {
        for slot in &mut self.slots {
            (slot.prints, slot.stored) = (Arc::default(), None);
        }
    }

    /// Follows the buffers that have come, gone or moved.
    pub fn follow(&mut self, buffer_list: &Arc<BufferList>) {
        if Arc::ptr_eq(&self.buffer_list, buffer_list) {
            return;
        }
        self.buffer_list = buffer_list.clone();
        let mut placed = HashSet::new();
        if !self.slots.is_empty() {
            let by_name: HashMap<&str, _> = buffer_list.buffers.iter().map(|it| (&*it.name, it)).collect();
            self.slots.retain_mut(|slot| {
                let current = |ShardPart { buffer: old, offset }: &ShardPart| {
                    let new = *by_name.get(&*old.name)?;
                    let same = (new.dtype, &new.shape) == (old.dtype, &old.shape);
                    same.then(|| ShardPart { buffer: new.clone(), offset: *offset })
                };
                let parts: Option<Vec<ShardPart>> = slot.shard.parts.iter().map(current).collect();
                let in_one_home =
                    |parts: &Vec<ShardPart>| parts.iter().all(|part| part.home() == parts[0].home());
                let Some(parts) = parts.filter(in_one_home) else { return false };
                placed.extend(parts.iter().map(|part| (Arc::as_ptr(&part.buffer), part.offset)));
                slot.shard = Shard::new(parts);
                true
            });
        }
        let parts = buffer_list.buffers.iter().flat_map(ShardPart::all_of);
        self.pack(
            parts
                .filter(|part| !placed.contains(&(Arc::as_ptr(&part.buffer), part.offset)))
                .map(|it| (it, None)),
        );
    }

    /// Takes the parts' present fingerprints, slot by slot. Afterwards a slot has a file only if that file holds
    /// the present content.
    pub fn update(&mut self, prints: Vec<Arc<[u128]>>) {
        let target = self.target();
        let is_scrap = |shard: &Shard| {
            shard.bytes < target / 4 && shard.header_bytes < HEADER_BYTES / 4 && !shard.parts[0].is_range()
        };
        let mut scraps: HashMap<(usize, u64), usize> = HashMap::new();
        for slot in self.slots.iter().filter(|slot| is_scrap(&slot.shard)) {
            *scraps.entry(slot.shard.parts[0].home()).or_default() += 1;
        }

        let (mut steady, mut changing) = (Vec::new(), Vec::new());
        let mut prints = prints.into_iter();
        self.slots.retain_mut(|slot| {
            let before = std::mem::replace(&mut slot.prints, prints.next().unwrap_or_default());
            let fingerprint = slot.fingerprint();
            slot.stored.take_if(|stored| stored.record.fingerprint != fingerprint);

            let ShardState { shard, prints, stored } = &*slot;
            let is_steady = |index: usize| stored.is_some() || before.get(index) == Some(&prints[index]);
            let is_mixed = stored.is_none() && !before.is_empty() && before != *prints && {
                let spans = shard.spans.iter().enumerate();
                let steady: u64 = spans.filter(|(index, _)| is_steady(*index)).map(|(_, it)| it.bytes).sum();
                steady > shard.bytes / 8
            };
            let breaks_up = is_mixed || (is_scrap(shard) && scraps[&shard.parts[0].home()] > MAX_SCRAPS);
            for (index, part) in shard.parts.iter().enumerate().filter(|_| breaks_up) {
                let kind = if is_steady(index) { &mut steady } else { &mut changing };
                kind.push((part.clone(), Some(prints[index])));
            }
            !breaks_up
        });
        for parts in [steady, changing] {
            self.pack(parts.into_iter());
        }
    }

    fn target(&self) -> u64 {
        (self.buffer_list.bytes / SHARDS_WANTED).clamp(MIN_SHARD_BYTES, SHARD_BYTES)
    }

    /// Adds shards for parts, each with its fingerprint if that is known.
    fn pack(&mut self, parts: impl Iterator<Item = (ShardPart, Option<u128>)>) {
        let target = self.target();
        let (mut open, mut bytes, mut header_bytes) = (Vec::<(ShardPart, _)>::new(), 0, 0);
        let mut parts: Vec<_> = parts.collect();
        parts.sort_by_key(|(part, _)| part.home());
        for (part, print) in parts {
            if part.is_range() || part.bytes() >= target / 2 {
                self.add(vec![(part, print)]);
                continue;
            }
            let elsewhere = open.first().is_some_and(|(first, _)| first.home() != part.home());
            if elsewhere || bytes + part.bytes() > target || header_bytes > HEADER_BYTES {
                self.add(std::mem::take(&mut open));
                (bytes, header_bytes) = (0, 0);
            }
            bytes += part.bytes();
            header_bytes += part.header_bytes();
            open.push((part, print));
        }
        if !open.is_empty() {
            self.add(open);
        }
    }

    fn add(&mut self, mut parts: Vec<(ShardPart, Option<u128>)>) {
        // The format allows no gaps. Odd sizes go last, so that every tensor is aligned for its type, and as
        // many as possible for the widest copies.
        parts.sort_by_key(|(part, _)| std::cmp::Reverse(part.bytes().trailing_zeros().min(4)));
        let prints = parts.iter().filter_map(|(_, print)| *print).collect();
        let shard = Shard::new(parts.into_iter().map(|(part, _)| part).collect());
        self.slots.push(ShardState { shard, prints, stored: None });
    }
}
