//! Small pinned buffers through which ordinary memory, and files, reach a device.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;

use super::{HostMemory, PinnedMemory};
use crate::backend::{Span, Transfer};
use crate::error::Result;
use crate::stream::{Event, Marks, Stream, is_over};

/// The size of a large chunk: big enough to copy at full speed, small enough to stay in the CPU's cache.
pub(crate) const PIECE: u64 = 2 << 20;
/// The size for files. A chunk costs about 20 µs of driver calls that threads cannot overlap, and disks prefer it too.
pub(crate) const LONG_PIECE: u64 = 4 << 20;
/// The sizes of chunk, and how many of each may be waiting for their copies before a taker waits too.
const CLASSES: [(u64, usize); 3] = [(64 << 10, 256), (PIECE, 64), (LONG_PIECE, 32)];

pub(crate) struct Staging {
    host: Arc<HostMemory>,
    /// Chunks that nobody has in hand, longest idle first.
    idle_lists: [Mutex<VecDeque<StagingBuffer>>; 3],
}

struct StagingBuffer {
    memory: PinnedMemory,
    /// The last copy into or out of it, until that is known to have finished.
    copy: Option<Event>,
}

/// One pinned buffer, page-aligned. Dropping it does not wait for its copy: its next user does.
pub(crate) struct Chunk<'a> {
    idle_list: &'a Mutex<VecDeque<StagingBuffer>>,
    slot: Option<StagingBuffer>,
}

impl Staging {
    pub(super) fn new(host: Arc<HostMemory>) -> Staging {
        Staging { host, idle_lists: Default::default() }
    }

    /// A chunk of at least `bytes`, or of [`PIECE`] if that is less. `device` is any open one.
    pub fn take(&self, device: usize, bytes: u64) -> Result<Chunk<'_>> {
        self.take_up_to(PIECE, device, bytes)
    }

    /// As [`take`](Self::take), with one of the two sizes for the most.
    pub fn take_up_to(&self, piece: u64, device: usize, bytes: u64) -> Result<Chunk<'_>> {
        let class = CLASSES.partition_point(|&(size, _)| size < bytes.min(piece));
        let ((size, most), idle_list) = (CLASSES[class], &self.idle_lists[class]);
        let mut idle = idle_list.lock();
        // A few tries, in case the oldest is stuck behind one slow stream.
        for _ in 0..idle.len().min(4) {
            let mut slot = idle.pop_front().expect("the list was not empty");
            if slot.copy.as_ref().is_none_or(|copy| is_over(copy.poll())) {
                slot.copy = None;
                return Ok(Chunk { idle_list, slot: Some(slot) });
            }
            idle.push_back(slot);
        }
        let busy = if idle.len() >= most || !self.host.has_room(size) { idle.pop_front() } else { None };
        drop(idle);
        let slot = match busy {
            Some(slot) => slot,
            None => StagingBuffer { memory: self.host.allocate_staging(device, size)?, copy: None },
        };
        Ok(Chunk { idle_list, slot: Some(slot) })
    }

    /// Gives up the chunks that nobody has in hand.
    pub fn clear(&self) {
        for slot in self.idle_lists.iter().flat_map(|idle_list| std::mem::take(&mut *idle_list.lock())) {
            let StagingBuffer { mut memory, copy } = slot;
            let mut last = Marks::default();
            copy.iter().for_each(|event| last.add(event.mark()));
            memory.free_after(&last);
        }
    }
}

impl Chunk<'_> {
    fn slot(&mut self) -> &mut StagingBuffer {
        self.slot.as_mut().expect("a chunk has its slot until it is dropped")
    }

    /// Its bytes, once its last copy has finished.
    pub fn bytes(&mut self) -> Result<&mut [u8]> {
        let slot = self.slot();
        if let Some(copy) = &slot.copy {
            copy.synchronize()?;
            slot.copy = None;
        }
        Ok(slot.memory.bytes_mut())
    }

    /// Runs `enqueue`, which puts copies into or out of the chunk's address on `stream`.
    pub fn copy_with(&mut self, stream: &Arc<Stream>, enqueue: impl FnOnce(u64) -> Result<()>) -> Result<()> {
        let slot = self.slot();
        if let Some(earlier) = &slot.copy {
            stream.wait_for_event(earlier)?;
        }
        let outcome = enqueue(slot.memory.span().address);
        // Without an event, only waiting keeps the next user off a copy in flight.
        slot.copy = Some(stream.event().inspect_err(|_| drop(stream.settle()))?);
        outcome
    }

    /// Enqueues a copy of its first bytes to the device.
    pub fn send(&mut self, stream: &Arc<Stream>, to: Span) -> Result<()> {
        assert!(to.bytes <= self.slot().memory.span().bytes);
        self.copy_with(stream, |from| {
            stream.driver().copy(stream.raw(), Transfer { from, to: to.address, bytes: to.bytes })
        })
    }

    /// Enqueues a copy from the device into its first bytes.
    pub fn fetch(&mut self, stream: &Arc<Stream>, from: Span) -> Result<()> {
        assert!(from.bytes <= self.slot().memory.span().bytes);
        self.copy_with(stream, |to| {
            stream.driver().copy(stream.raw(), Transfer { from: from.address, to, bytes: from.bytes })
        })
    }
}

impl Drop for Chunk<'_> {
    fn drop(&mut self) {
        self.idle_list.lock().extend(self.slot.take());
    }
}
