//! Copies: between ordinary host memory and a device, and from device to device.
//!
//! Ordinary memory goes through pinned chunks. One core cannot fill the bus, so a large transfer is shared
//! among a few threads, each copying one chunk while the device copies its other.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;

use super::Work;
use crate::backend::{Span, Transfer};
use crate::error::{Error, Result, ensure};
use crate::memory::{Buffer, Chunk, PIECE, PinnedBuffer, submit};
use crate::parallel::cores;
use crate::stream::Stream;

/// A thread is worth starting for this much.
const SHARE: u64 = 16 << 20;
const MOST_THREADS: usize = 12;

/// Host memory that several threads can read piece by piece.
pub(crate) trait HostSource: Sync {
    fn read(&self, offset: u64, into: &mut [u8]) -> Result<()>;

    /// Runs a helper thread's share of the work, in whatever setting `read` needs.
    fn on_helper(&self, work: &dyn Fn() -> Result<()>) -> Result<()> {
        work()
    }
}

/// Host memory that several threads can fill.
pub(crate) trait HostSink: Sync {
    fn write(&self, offset: u64, from: &[u8]) -> Result<()>;

    /// Runs a helper thread's share of the work, in whatever setting `write` needs.
    fn on_helper(&self, work: &dyn Fn() -> Result<()>) -> Result<()> {
        work()
    }
}

impl HostSource for &[u8] {
    fn read(&self, offset: u64, into: &mut [u8]) -> Result<()> {
        into.copy_from_slice(&self[offset as usize..][..into.len()]);
        Ok(())
    }
}

pub(crate) struct SliceSink<'a>(Vec<Mutex<&'a mut [u8]>>);

impl<'a> SliceSink<'a> {
    pub fn new(bytes: &'a mut [u8]) -> Self {
        SliceSink(bytes.chunks_mut(PIECE as usize).map(Mutex::new).collect())
    }
}

impl HostSink for SliceSink<'_> {
    fn write(&self, mut offset: u64, mut from: &[u8]) -> Result<()> {
        while !from.is_empty() {
            let into = &mut self.0[(offset / PIECE) as usize].lock()[(offset % PIECE) as usize..];
            let count = into.len().min(from.len());
            into[..count].copy_from_slice(&from[..count]);
            (offset, from) = (offset + count as u64, &from[count..]);
        }
        Ok(())
    }
}

/// Deals out the pieces of a span, each once.
struct Pieces {
    span: Span,
    next: AtomicU64,
}

impl Pieces {
    fn of(span: Span) -> Pieces {
        Pieces { span, next: AtomicU64::new(0) }
    }

    /// The next piece, and its offset.
    fn next(&self) -> Option<(u64, Span)> {
        let offset = self.next.fetch_add(PIECE, Relaxed);
        let left = self.span.bytes.checked_sub(offset).filter(|&left| left > 0)?;
        Some((offset, Span { address: self.span.address + offset, bytes: left.min(PIECE) }))
    }

    /// Runs `work` here, and `helper` on as many more threads as the span is worth.
    fn share(&self, work: &dyn Fn() -> Result<()>, helper: &(dyn Fn() -> Result<()> + Sync)) -> Result<()> {
        let threads = ((self.span.bytes / SHARE) as usize).min(MOST_THREADS).min(cores());
        if threads < 2 {
            return work();
        }
        std::thread::scope(|scope| {
            let spawn =
                |_| std::thread::Builder::new().name("ctxpool-copy".into()).spawn_scoped(scope, helper).ok();
            let helpers: Vec<_> = (1..threads).filter_map(spawn).collect();
            let join = |helper: std::thread::ScopedJoinHandle<Result<()>>| {
                helper.join().unwrap_or_else(|panic| Err(Error::from_panic(&*panic)))
            };
            let own = work();
            helpers.into_iter().map(join).fold(own, Result::and)
        })
    }
}

impl Work<'_> {
    /// Copies `source` into part of a buffer. On return it has been consumed.
    pub fn upload(&mut self, buffer: &Buffer, to: Span, source: &dyn HostSource) -> Result<()> {
        let (stream, staging, device) = (self.stream().clone(), &self.heap().shared.staging, self.device());
        let pieces = Pieces::of(to);
        let work = || {
            let mut chunks: [Option<Chunk>; 2] = [None, None];
            while let Some((offset, piece)) = pieces.next() {
                chunks.swap(0, 1);
                let chunk = match &mut chunks[0] {
                    Some(chunk) => chunk,
                    none => none.insert(staging.take(device, to.bytes)?),
                };
                source.read(offset, &mut chunk.bytes()?[..piece.bytes as usize])?;
                chunk.send(&stream, piece)?;
            }
            Ok(())
        };
        self.submit(&[buffer.write()], |_| pieces.share(&work, &|| source.on_helper(&work)))
    }

    /// Copies part of a buffer into `sink`. On return it has been filled.
    pub fn download(&mut self, buffer: &Buffer, from: Span, sink: &dyn HostSink) -> Result<()> {
        self.submit(&[buffer.read()], |_| self.fetch(from, sink))
    }

    /// Waits for the stream, and reads device memory that the caller keeps alive, such as its scratch.
    pub fn read_back(&self, address: u64, into: &mut [u8]) -> Result<()> {
        self.fetch(Span { address, bytes: into.len() as u64 }, &SliceSink::new(into))
    }

    fn fetch(&self, from: Span, sink: &dyn HostSink) -> Result<()> {
        let (stream, staging, device) = (self.stream(), &self.heap().shared.staging, self.device());
        let pieces = Pieces::of(from);
        let work = || {
            let (mut spare, mut arriving) = (None, None);
            loop {
                let mut next = None;
                if let Some((offset, piece)) = pieces.next() {
                    let mut chunk = spare.take().map_or_else(|| staging.take(device, from.bytes), Ok)?;
                    chunk.fetch(stream, piece)?;
                    next = Some((chunk, offset, piece.bytes));
                }
                if let Some((mut chunk, offset, bytes)) = std::mem::replace(&mut arriving, next) {
                    sink.write(offset, &Chunk::bytes(&mut chunk)?[..bytes as usize])?;
                    spare = Some(chunk);
                }
                if arriving.is_none() {
                    return Ok(());
                }
            }
        };
        pieces.share(&work, &|| sink.on_helper(&work))
    }

    /// Enqueues a copy of all of `buffer`, to or from `pinned` at `offset`, on the copy stream.
    pub fn copy_pinned(
        &mut self,
        buffer: &Buffer,
        pinned: &PinnedBuffer,
        offset: u64,
        upload: bool,
    ) -> Result<Arc<Stream>> {
        ensure!(
            Arc::ptr_eq(&pinned.heap().shared, &self.heap().shared),
            InvalidArgument,
            "the pinned buffer belongs to another runtime"
        );
        let (device, host) = (buffer.span(), pinned.part(offset, buffer.size_bytes())?);
        let (uses, from, to) = match upload {
            true => ([buffer.write(), pinned.read()], host, device),
            false => ([buffer.read(), pinned.write()], device, host),
        };
        self.check(&uses, false)?;
        let stream = self.copy_stream()?;
        submit(&stream, &uses, || direct(&stream, from, to))?;
        Ok(stream)
    }

    /// Copies one buffer to another of the same type and size that is on another device. One of them is on this one.
    pub fn copy_across(&mut self, from: &Buffer, to: &Buffer) -> Result<()> {
        let uses = [from.read(), to.write()];
        let far = if from.device() == self.device() { to } else { from };
        self.check(&uses, from.device() == self.device() || to.device() == self.device())?;
        let (source, target) = (from.span(), to.span());
        let own = self.stream();
        if let Some(_grant) = far.heap().reach_from(self.device()) {
            return submit(own, &uses, || direct(own, source, target));
        }
        let other = far.heap().service_stream()?;
        let (reader, writer) = if far.shares_memory_with(from) { (&other, own) } else { (own, &other) };
        submit(own, &uses, || {
            other.wait_for(&own.mark())?;
            let (pieces, staging) = (Pieces::of(source), &self.heap().shared.staging);
            let mut chunks =
                [staging.take(self.device(), source.bytes)?, staging.take(self.device(), source.bytes)?];
            let relayed = std::iter::from_fn(|| pieces.next()).try_for_each(|(offset, piece)| {
                chunks.swap(0, 1);
                chunks[0].fetch(reader, piece)?;
                chunks[0].send(writer, Span { address: target.address + offset, bytes: piece.bytes })
            });
            own.wait_for(&other.mark()).and(relayed)
        })
    }
}

fn direct(stream: &Stream, from: Span, to: Span) -> Result<()> {
    if from.bytes == 0 {
        return Ok(());
    }
    stream.driver().copy(stream.raw(), Transfer { from: from.address, to: to.address, bytes: from.bytes })
}
