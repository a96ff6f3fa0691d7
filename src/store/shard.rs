//! Streaming one shard out or in, with a checksum on every part.

use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;

use crc_fast::{CrcAlgorithm, Digest, crc32_iscsi};

use super::compressed::{FrameReader, FrameWriter, Unreadable};
use super::contract::{ByteSink, ByteSource, Shards};
use super::directory::COMPRESSED;
use super::fs::IoFailure;
use super::io::{Aligned, BLOCK, CACHED_PIECE, PIECE};
use super::manifest::{PartRecord, ShardRecord, to_json};
use crate::error::{Error, Result, ensure, err};

/// A file's size and version. If they have changed, the file has been modified.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Stamp {
    bytes: u64,
    /// When it was last written, or the checksum of an object's tag.
    modified: (i64, i64),
}

impl Stamp {
    pub fn bytes(self) -> u64 {
        self.bytes
    }

    /// Some services quote a tag in one kind of reply and not in another.
    #[cfg(feature = "object-stores")]
    pub fn of_object(bytes: u64, tag: Option<&str>) -> Stamp {
        Stamp {
            bytes,
            modified: (crc32_iscsi(tag.unwrap_or_default().trim_matches('"').as_bytes()).into(), 0),
        }
    }

    pub fn of(metadata: &Metadata) -> Stamp {
        Stamp { bytes: metadata.len(), modified: (metadata.mtime(), metadata.mtime_nsec()) }
    }
}

/// A shard on disk that this process wrote or verified, and may link to.
#[derive(Clone, Debug)]
pub(crate) struct StoredShard {
    pub record: ShardRecord,
    /// The record's text in a manifest.
    pub json: String,
    pub stamp: Stamp,
}

impl StoredShard {
    pub fn new(record: ShardRecord, stamp: Stamp) -> StoredShard {
        StoredShard { json: to_json(&record), record, stamp }
    }
}

/// Checksums a stream of parts that arrives in pieces of any size.
struct PartChecksums {
    digest: Digest,
    part: usize,
}

impl PartChecksums {
    fn new() -> PartChecksums {
        PartChecksums { digest: Digest::new(CrcAlgorithm::Crc32Iscsi), part: 0 }
    }

    /// Returns the checksums of the parts that `data` completes, the first of which was `self.part`.
    fn feed(&mut self, parts: &[PartRecord], mut data: &[u8]) -> Vec<u32> {
        let mut done = Vec::new();
        while let Some(part) = parts.get(self.part) {
            let left = part.bytes - self.digest.get_amount();
            let (front, rest) = data.split_at(left.min(data.len() as u64) as usize);
            self.digest.update(front);
            if (front.len() as u64) < left {
                break;
            }
            done.push(self.digest.finalize_reset() as u32);
            self.part += 1;
            data = rest;
        }
        done
    }
}

/// Writes a shard's data in order.
pub(crate) struct ShardWriter {
    output: Box<dyn ByteSink>,
    record: ShardRecord,
    sums: PartChecksums,
    frames: Option<FrameWriter>,
}

impl ShardWriter {
    /// The checksums in `parts` are filled in on the way. The file's name says whether it is compressed.
    pub(super) fn create(
        create: impl FnOnce(u64) -> Result<Box<dyn ByteSink>>,
        file: &str,
        header: &[u8],
        parts: Vec<PartRecord>,
        fingerprint: u128,
    ) -> Result<ShardWriter> {
        let (header_bytes, header_crc32c) = (header.len() as u64, crc32_iscsi(header));
        let frames = file.ends_with(COMPRESSED).then(|| FrameWriter::new(&parts));
        let frames_bytes = frames.as_ref().map(FrameWriter::most_bytes);
        let record =
            ShardRecord { file: file.into(), header_bytes, header_crc32c, frames_bytes, fingerprint, parts };
        let mut output = create(record.file_bytes())?;
        output.append(header)?;
        Ok(ShardWriter { output, record, sums: PartChecksums::new(), frames })
    }

    pub fn write(&mut self, data: &[u8]) -> Result<()> {
        if self.output.is_direct() && self.frames.is_none() {
            return self.write_at_once(data);
        }
        data.chunks(CACHED_PIECE).try_for_each(|piece| self.write_at_once(piece))
    }

    fn write_at_once(&mut self, data: &[u8]) -> Result<()> {
        let first = self.sums.part;
        let done = self.sums.feed(&self.record.parts, data);
        self.record.parts[first..].iter_mut().zip(done).for_each(|(part, sum)| part.crc32c = sum);
        match &mut self.frames {
            Some(frames) => Ok(frames.write(data, &mut *self.output)?),
            None => Ok(self.output.append(data)?),
        }
    }

    /// Makes the shard durable.
    pub fn finish(mut self) -> Result<StoredShard> {
        self.write_at_once(&[])?;
        let (stamp, mut record) = (self.output.close()?, self.record);
        record.frames_bytes = record.frames_bytes.map(|_| stamp.bytes - record.header_bytes);
        let is_whole = self.sums.part == record.parts.len() && stamp.bytes == record.file_bytes();
        ensure!(is_whole, Internal, "{} did not get all of its data", record.file);
        Ok(StoredShard::new(record, stamp))
    }
}

/// Reads a shard's data in order. A part is checked as its last byte is read, so what has been read counts
/// only once the whole shard has. Damage is marked in the checkpoint directory as it is found.
pub(crate) struct ShardReader<'a> {
    place: ShardFile<'a>,
    file: Box<dyn ByteSource>,
    /// Whether the data goes straight from the disk to the caller's memory.
    direct: bool,
    /// Both count as if the shard were not compressed.
    position: u64,
    end: u64,
    sums: PartChecksums,
    frames: Option<FrameReader>,
}

#[derive(Clone, Copy)]
struct ShardFile<'a> {
    generation: &'a dyn Shards,
    record: &'a ShardRecord,
}

impl ShardFile<'_> {
    fn damaged(self, why: impl std::fmt::Display) -> Error {
        self.generation.mark_damaged(&self.record.file);
        err!(Checkpoint, "{} is damaged: {why}", self.generation.path_of(&self.record.file).display())
    }

    fn failed(self, failure: IoFailure) -> Error {
        match failure.kind() {
            std::io::ErrorKind::NotFound => self.damaged("the file is missing"),
            _ if failure.is_damage() => self.damaged(Error::from(failure)),
            _ => failure.into(),
        }
    }

    fn check_size(self, stamp: Stamp) -> Result<Stamp> {
        let (found, expected) = (stamp.bytes, self.record.file_bytes());
        if found != expected {
            let what = if found < expected { "truncated" } else { "too long" };
            return Err(self.damaged(format_args!("it is {what}, with {found} bytes instead of {expected}")));
        }
        Ok(stamp)
    }
}

/// Checks that a shard is there and has the size that its record claims.
pub(crate) fn check_size(generation: &dyn Shards, record: &ShardRecord) -> Result<Stamp> {
    let place = ShardFile { generation, record };
    place.check_size(generation.stamp(&record.file).map_err(|failure| place.failed(failure))?)
}

impl<'a> ShardReader<'a> {
    /// Opens the shard and checks its size and header, which is left at the front of `scratch`.
    pub fn open(generation: &'a dyn Shards, record: &'a ShardRecord, scratch: &mut Aligned) -> Result<Self> {
        let place = ShardFile { generation, record };
        let (mut file, stamp) = generation.open(&record.file).map_err(|failure| place.failed(failure))?;
        place.check_size(stamp)?;
        let frames = record.frames_bytes.map(|_| FrameReader::new(record));
        let direct = file.go_direct() && frames.is_none();
        let bytes = record.header_bytes as usize;
        let header = &mut scratch.at_least(bytes)[..bytes];
        file.read(header, bytes, 0).map_err(|failure| place.failed(failure))?;
        if crc32_iscsi(header) != record.header_crc32c {
            return Err(place.damaged("the checksum of its header does not match"));
        }
        let (position, end) = (record.header_bytes, record.header_bytes + record.data_bytes());
        Ok(ShardReader { place, file, direct, position, end, sums: PartChecksums::new(), frames })
    }

    /// Fills the front of `into`, which is whole aligned blocks, and says how far. 0 is the end.
    pub fn read(&mut self, into: &mut [u8]) -> Result<usize> {
        if self.direct || into.is_empty() {
            return self.read_at_once(into);
        }
        let pieces = (self.end - self.position).div_ceil(CACHED_PIECE as u64).max(1);
        into.chunks_mut(CACHED_PIECE).take(pieces as usize).map(|piece| self.read_at_once(piece)).sum()
    }

    fn read_at_once(&mut self, into: &mut [u8]) -> Result<usize> {
        let (place, parts) = (self.place, &self.place.record.parts);
        let count = (self.end - self.position).min(into.len() as u64) as usize;
        let outcome = match &mut self.frames {
            Some(frames) => frames.read(&mut *self.file, &mut into[..count]),
            None => {
                let blocks = &mut into[..count.next_multiple_of(BLOCK)];
                self.file.read(blocks, count, self.position).map_err(Unreadable::Failed)
            }
        };
        outcome.map_err(|unreadable| match unreadable {
            Unreadable::Failed(failure) => place.failed(failure),
            Unreadable::Damaged(why) => place.damaged(why),
        })?;
        self.position += count as u64;

        let first = self.sums.part;
        let done = self.sums.feed(parts, &into[..count]);
        match parts[first..].iter().zip(done).find(|(part, sum)| part.crc32c != *sum) {
            Some((PartRecord { buffer, offset, bytes, .. }, _)) => Err(place.damaged(format_args!(
                "the checksum of {buffer:?}, bytes {offset} to {}, does not match",
                offset + bytes
            ))),
            None => Ok(count),
        }
    }

    /// Reads the rest through `scratch`, handing over each piece.
    pub fn drain(&mut self, scratch: &mut Aligned, mut each: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
        let piece = if self.direct { PIECE } else { CACHED_PIECE };
        let room = scratch.at_least((self.end - self.position).min(piece as u64) as usize);
        loop {
            match self.read(room)? {
                0 => return Ok(()),
                count => each(&room[..count])?,
            }
        }
    }
}
