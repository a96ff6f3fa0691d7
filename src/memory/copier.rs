//! Moving bytes between devices and the host through small pinned pieces, two to a thread, so that one is
//! being copied while the other is being checksummed and written or read.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use parking_lot::Mutex;

use super::{Chunk, LONG_PIECE, Memory, PIECE};
use crate::backend::{Span, StreamPriority, Transfer};
use crate::error::Result;
use crate::stream::Stream;

/// Enough that one thread's gathering of small buffers overlaps another's copy.
const STREAMS: usize = 4;
/// Across PCIe, a copy this long is quicker on a copy engine than in a kernel.
pub(crate) const ENGINE_BYTES: u64 = 512 << 10;

/// The bytes of one shard or tensor: ranges of one device, to be taken in order.
#[derive(Clone, Copy)]
pub(crate) struct Gather<'a> {
    pub device: usize,
    pub spans: &'a [Span],
    pub bytes: u64,
}

/// Where a run of a file's bytes goes.
#[derive(Clone, Copy)]
pub(crate) struct Destination {
    pub device: usize,
    pub span: Span,
    /// The bytes are read, and go nowhere.
    pub skipped: bool,
}

impl Destination {
    pub fn new(device: usize, span: Span) -> Destination {
        Destination { device, span, skipped: false }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Route {
    WithinDevice,
    AcrossBus,
}

/// The streams on which one operation copies. They are ordered with nothing else: their users hold the memory
/// still, or touch memory that nobody else knows of.
pub(crate) struct Copier {
    memory: Arc<Memory>,
    streams: Vec<Mutex<Vec<Arc<Stream>>>>,
    next: AtomicUsize,
    priority: StreamPriority,
    is_remote: bool,
}

impl Copier {
    pub fn new(memory: &Arc<Memory>) -> Copier {
        let streams = memory.devices.iter().map(|_| Mutex::default()).collect();
        Copier {
            memory: memory.clone(),
            streams,
            next: AtomicUsize::new(0),
            priority: StreamPriority::High,
            is_remote: false,
        }
    }

    /// For copies that nobody is waiting for yet. They take the multiprocessors that others' kernels leave.
    pub fn beside_work(mut self) -> Copier {
        self.priority = StreamPriority::Normal;
        self
    }

    /// A network takes many threads and much memory of its own, and is far slower than the bus. So its chunks are
    /// shorter, and a thread that fills has only one.
    pub fn for_a_network(mut self) -> Copier {
        self.is_remote = true;
        self
    }

    fn piece(&self) -> u64 {
        if self.is_remote { PIECE } else { LONG_PIECE }
    }

    pub fn stream(&self, device: usize) -> Result<Arc<Stream>> {
        self.numbered_stream(device, 0)
    }

    fn numbered_stream(&self, device: usize, number: usize) -> Result<Arc<Stream>> {
        let mut streams = self.streams[device].lock();
        while streams.len() <= number {
            streams.push(self.memory.devices[device].heap().streams.borrow(self.priority)?);
        }
        Ok(streams[number].clone())
    }

    fn lane(&self, bytes: u64) -> usize {
        if bytes <= self.piece() { 0 } else { self.next.fetch_add(1, Relaxed) % STREAMS }
    }

    /// Waits for every copy so far, on every device even if one fails.
    pub fn finish(&self) -> Result<()> {
        let streams: Vec<_> = self.streams.iter().flat_map(|streams| streams.lock().clone()).collect();
        streams.iter().map(|stream| stream.settle()).fold(Ok(()), Result::and)
    }

    /// Runs `work`, and waits for its copies whether or not it succeeds, so that their memory can go.
    pub fn finishing<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let (outcome, finished) = (work(), self.finish());
        outcome.and_then(|value| finished.map(|()| value))
    }

    /// Hands the bytes to `sink` piece by piece.
    pub fn drain(&self, from: Gather<'_>, sink: &mut dyn FnMut(&[u8]) -> Result<()>) -> Result<()> {
        if from.bytes == 0 {
            return Ok(());
        }
        let stream = self.numbered_stream(from.device, self.lane(from.bytes))?;
        let mut chunks = self.chunks(2, from.device, from.bytes)?;
        let mut cursor = Cursor::new(from.spans.iter().map(|&span| Destination::new(from.device, span)));
        let mut fetch = |chunk: &mut Chunk<'_>| {
            chunk.copy_with(&stream, |address| {
                let copy = |(at, Destination { span, .. })| Transfer {
                    from: span.address,
                    to: address + at,
                    bytes: span.bytes,
                };
                enqueue(&stream, cursor.advance(self.piece()).into_iter().map(copy), Route::AcrossBus)
            })
        };
        fetch(&mut chunks[0])?;
        let mut left = from.bytes;
        while left > 0 {
            let count = left.min(self.piece());
            left -= count;
            if left > 0 {
                fetch(&mut chunks[1])?;
            }
            sink(&chunks[0].bytes()?[..count as usize])?;
            chunks.reverse();
        }
        Ok(())
    }

    /// Sends what `source` gives, until it gives nothing, to the targets in order. The copies may still be in
    /// flight on return.
    pub fn fill(&self, to: &[Destination], source: &mut dyn FnMut(&mut [u8]) -> Result<usize>) -> Result<()> {
        let bytes: u64 = to.iter().map(|target| target.span.bytes).sum();
        if bytes == 0 {
            return source(&mut []).map(drop);
        }
        let (lane, mut chunks) =
            (self.lane(bytes), self.chunks(if self.is_remote { 1 } else { 2 }, to[0].device, bytes)?);
        let mut cursor = Cursor::new(to.iter().copied());
        let mut left = bytes;
        while left > 0 {
            let count = source(chunks[0].bytes()?)? as u64;
            assert!((1..=left).contains(&count), "a source gave {count} bytes with {left} to go");
            left -= count;
            let mut runs = cursor.advance(count);
            runs.retain(|(_, target)| !target.skipped);
            runs.sort_by_key(|(_, target)| target.device);
            for runs in runs.chunk_by(|a, b| a.1.device == b.1.device) {
                let stream = self.numbered_stream(runs[0].1.device, lane)?;
                chunks[0].copy_with(&stream, |address| {
                    let copy = |&(at, Destination { span, .. })| Transfer {
                        from: address + at,
                        to: span.address,
                        bytes: span.bytes,
                    };
                    enqueue(&stream, runs.iter().map(copy), Route::AcrossBus)
                })?;
            }
            chunks.reverse();
        }
        Ok(())
    }

    fn chunks(&self, most: u64, device: usize, bytes: u64) -> Result<Vec<Chunk<'_>>> {
        let take = |_| self.memory.shared.staging.take_up_to(self.piece(), device, bytes);
        (0..bytes.div_ceil(self.piece()).min(most)).map(take).collect()
    }
}

impl Drop for Copier {
    fn drop(&mut self) {
        for (device, streams) in self.memory.devices.iter().zip(&mut self.streams) {
            streams
                .get_mut()
                .drain(..)
                .for_each(|stream| device.heap().streams.give_back(self.priority, stream));
        }
    }
}

/// Walks a list of ranges a given number of bytes at a time.
struct Cursor<I> {
    rest: I,
    started: Option<Destination>,
}

impl<I: Iterator<Item = Destination>> Cursor<I> {
    fn new(targets: I) -> Self {
        Cursor { rest: targets, started: None }
    }

    /// The next `bytes`, or all that are left: each range with its offset among them.
    fn advance(&mut self, bytes: u64) -> Vec<(u64, Destination)> {
        let (mut runs, mut at) = (Vec::new(), 0);
        while at < bytes
            && let Some(target @ Destination { span, .. }) = self.started.take().or_else(|| self.rest.next())
        {
            let count = span.bytes.min(bytes - at);
            runs.push((at, Destination { span: Span { bytes: count, ..span }, ..target }));
            at += count;
            let rest = Span { address: span.address + count, bytes: span.bytes - count };
            self.started = (rest.bytes > 0).then_some(Destination { span: rest, ..target });
        }
        runs
    }
}

/// Enqueues copies in as few calls as is quickest.
pub(crate) fn enqueue(stream: &Stream, copies: impl Iterator<Item = Transfer>, route: Route) -> Result<()> {
    let mut joined: Vec<Transfer> = Vec::with_capacity(copies.size_hint().0);
    for copy in copies.filter(|copy| copy.bytes > 0) {
        match joined.last_mut() {
            Some(last) if (last.from + last.bytes, last.to + last.bytes) == (copy.from, copy.to) => {
                last.bytes += copy.bytes;
            }
            _ => joined.push(copy),
        }
    }
    let (driver, stream) = (stream.driver(), stream.raw());
    if route == Route::AcrossBus {
        joined
            .extract_if(.., |copy| copy.bytes >= ENGINE_BYTES)
            .try_for_each(|it| driver.copy(stream, it))?;
    }
    match joined.len() {
        0..=2 => joined.into_iter().try_for_each(|copy| driver.copy(stream, copy)),
        _ => driver.copy_many(stream, &joined),
    }
}
