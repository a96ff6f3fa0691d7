//! A shard's data as a run of [frames](super::frame).

use std::collections::VecDeque;
use std::ops::Range;

use super::contract::{ByteSink, ByteSource};
use super::frame::{Decoder, Encoder, FrameHead, HEAD, MAX_DATA, MAX_OVERHEAD};
use super::fs::{IoFailure, IoResult};
use super::io::{Aligned, BLOCK, PIECE};
use super::manifest::{PartRecord, ShardRecord};

/// Cuts data that arrives in pieces of any size into frames, each of elements of one width.
pub(super) struct FrameWriter {
    encoder: Encoder,
    /// What is still to come: runs of parts of one width, each as that width and its bytes.
    runs: VecDeque<(usize, u64)>,
    /// The start of the next frame's data.
    gathered: Vec<u8>,
}

impl FrameWriter {
    pub fn new(parts: &[PartRecord]) -> FrameWriter {
        let parts: Vec<&PartRecord> = parts.iter().filter(|part| part.bytes > 0).collect();
        let runs = parts.chunk_by(|a, b| a.width == b.width);
        let runs = runs.map(|run| (run[0].width, run.iter().map(|part| part.bytes).sum())).collect();
        FrameWriter { encoder: Encoder::new(), runs, gathered: Vec::new() }
    }

    /// What its frames take if nothing shrinks.
    pub fn most_bytes(&self) -> u64 {
        self.runs.iter().map(|(_, bytes)| bytes + bytes.div_ceil(MAX_DATA as u64) * MAX_OVERHEAD as u64).sum()
    }

    pub fn write(&mut self, mut data: &[u8], output: &mut dyn ByteSink) -> IoResult<()> {
        while !data.is_empty() {
            let (width, left) = self.runs.front_mut().expect("a shard gets no more data than its parts hold");
            let wanted = (*left).min(MAX_DATA as u64) as usize;
            let mut front =
                data.split_off(..data.len().min(wanted - self.gathered.len())).expect("it is that long");
            if front.len() < wanted {
                self.gathered.extend_from_slice(front);
                front = &self.gathered;
            }
            if front.len() == wanted {
                output.append(self.encoder.encode(front, *width))?;
                self.gathered.clear();
                *left -= wanted as u64;
                if *left == 0 {
                    self.runs.pop_front();
                }
            }
        }
        Ok(())
    }
}

pub(super) enum Unreadable {
    Failed(IoFailure),
    Damaged(String),
}

/// Expands a shard's frames in order. It reads whole blocks, so the file may bypass the page cache.
pub(super) struct FrameReader {
    decoder: Decoder,
    /// The file's bytes are read to `window[carry..]`, which is aligned. What is left of a frame from the read before
    /// is moved to just in front of that, so the frame is contiguous.
    window: Aligned,
    carry: usize,
    unparsed: Range<usize>,
    /// The part of the file that is still to be read.
    unread: Range<u64>,
    /// The data that the frames still to be parsed must hold.
    data_left: u64,
    /// A frame's data that the caller had no room for, and how much of it has been given since.
    expanded: Vec<u8>,
    given: usize,
}

impl FrameReader {
    pub fn new(record: &ShardRecord) -> FrameReader {
        let unread = record.header_bytes..record.file_bytes();
        let blocks =
            |most: usize| ((unread.end - unread.start).min(most as u64) as usize).next_multiple_of(BLOCK);
        let carry = blocks(MAX_DATA + MAX_OVERHEAD);
        FrameReader {
            decoder: Decoder::new(),
            window: Aligned::new(carry + blocks(PIECE)),
            carry,
            unparsed: 0..0,
            unread,
            data_left: record.data_bytes(),
            expanded: Vec::new(),
            given: 0,
        }
    }

    /// Fills all of `into`.
    pub fn read(&mut self, file: &mut dyn ByteSource, mut into: &mut [u8]) -> Result<(), Unreadable> {
        while !into.is_empty() {
            if self.given == self.expanded.len() {
                self.expand_next(file, &mut into)?;
            }
            let count = into.len().min(self.expanded.len() - self.given);
            let front = into.split_off_mut(..count).expect("it is that long");
            front.copy_from_slice(&self.expanded[self.given..][..count]);
            self.given += count;
        }
        if self.data_left == 0 && !(self.unparsed.is_empty() && self.unread.is_empty()) {
            return Err(Unreadable::Damaged("it goes on after its last frame".into()));
        }
        Ok(())
    }

    /// Expands the next frame: into the front of `into`, which then advances, or into `expanded` if it is too short.
    fn expand_next(&mut self, file: &mut dyn ByteSource, into: &mut &mut [u8]) -> Result<(), Unreadable> {
        self.have(file, HEAD)?;
        let head = self.window[self.unparsed.start..].first_chunk().expect("it has been read");
        let head = FrameHead::parse(head).map_err(Unreadable::Damaged)?;
        let data_left = self.data_left.checked_sub(head.data_bytes as u64);
        self.data_left =
            data_left.ok_or_else(|| Unreadable::Damaged("its frames hold more than its parts".into()))?;
        self.have(file, head.frame_bytes)?;
        let frame = &self.window[self.unparsed.start..][..head.frame_bytes];
        self.unparsed.start += head.frame_bytes;
        let room = into.split_off_mut(..head.data_bytes).unwrap_or_else(|| {
            self.expanded.resize(head.data_bytes, 0);
            self.given = 0;
            &mut self.expanded
        });
        self.decoder.decode(head, frame, room).map_err(Unreadable::Damaged)
    }

    /// Reads more of the file, unless `bytes` of it are waiting to be parsed already.
    fn have(&mut self, file: &mut dyn ByteSource, bytes: usize) -> Result<(), Unreadable> {
        let (kept, unread) = (self.unparsed.len(), self.unread.end - self.unread.start);
        if kept >= bytes {
            return Ok(());
        }
        if kept as u64 + unread < bytes as u64 {
            return Err(Unreadable::Damaged("it ends in the middle of a frame".into()));
        }
        let count = unread.min(PIECE as u64) as usize;
        self.window.copy_within(self.unparsed.clone(), self.carry - kept);
        let blocks = &mut self.window[self.carry..][..count.next_multiple_of(BLOCK)];
        file.read(blocks, count, self.unread.start).map_err(Unreadable::Failed)?;
        self.unread.start += count as u64;
        self.unparsed = self.carry - kept..self.carry + count;
        Ok(())
    }
}
