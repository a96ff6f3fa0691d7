//! What a context is made of: a compute stream, a copy stream and scratch memory, each made on first use.
//!
//! So making a [`DeviceContext`] cannot fail and needs no driver call, and a failure to make one of its parts fails
//! only the call that needed it.

mod halves;
mod profiler;
mod transfer;

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};

use parking_lot::{Mutex, MutexGuard};

pub(crate) use halves::AsHalves;
use profiler::Profiler;
pub(crate) use profiler::Reading;
pub(crate) use transfer::{HostSink, HostSource, SliceSink};

use crate::backend::{Driver, RawStream, Span, StreamPriority};
use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::gate::{Caller, Touch};
use crate::memory::{Buffer, Device, Heap, Kind, Use, lend, submit};
use crate::stream::{Completion, Stream};

/// The most scratch that a context keeps between calls.
const KEPT_SCRATCH: u64 = 16 << 20;
/// For this many calls after an asynchronous copy, a context expects another.
const COPYING_CALLS: u32 = 64;

/// Something that runs calls on a context.
pub(crate) trait Submit: Sync {
    /// Runs `call` behind the gate with the context to itself. A call that runs short of memory is run again
    /// once some has been freed, so it must get its scratch before it enqueues anything.
    fn run(&self, call: &mut dyn FnMut(&mut Work<'_>) -> Result<()>) -> Result<()>;
}

impl dyn Submit + '_ {
    /// [`Submit::run`] for a call with a result.
    pub fn call<T>(&self, mut call: impl FnMut(&mut Work<'_>) -> Result<T>) -> Result<T> {
        let mut result = None;
        self.run(&mut |work| call(work).map(|value| result = Some(value)))?;
        Ok(result.expect("a call that succeeded left its result"))
    }
}

pub(crate) struct DeviceContext {
    device: Device,
    priority: StreamPriority,
    /// Held for the length of a call.
    scratch: Mutex<Option<Buffer>>,
    /// What the latest call could touch.
    last_touch: Mutex<Touch>,
    /// The caller that is in an interop block here, or 0.
    lent_to: AtomicU64,
    /// Counts down the calls since the last use of the copy stream.
    copying: AtomicU32,
    /// Compute, then copy.
    streams: Mutex<[Option<Arc<Stream>>; 2]>,
    profiler: Profiler,
}

/// One call's hold on a context.
pub(crate) struct Work<'a> {
    context: &'a DeviceContext,
    stream: Arc<Stream>,
    touch: &'a Touch,
    scratch: MutexGuard<'a, Option<Buffer>>,
    used_scratch: bool,
}

impl DeviceContext {
    pub fn new(device: Device, priority: StreamPriority) -> DeviceContext {
        DeviceContext {
            device,
            priority,
            scratch: Mutex::default(),
            last_touch: Mutex::default(),
            lent_to: AtomicU64::new(0),
            copying: AtomicU32::new(0),
            streams: Mutex::default(),
            profiler: Profiler::default(),
        }
    }

    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Runs a call for a holder that may write only the named buffers that `touch` contains.
    pub fn run(&self, touch: &Touch, call: &mut dyn FnMut(&mut Work<'_>) -> Result<()>) -> Result<()> {
        let heap = self.device.heap();
        ensure!(
            self.lent_to.load(Relaxed) != Caller::current().id,
            InvalidState,
            "this context is lent to an interop block; make the call before or after the block"
        );
        heap.with_retry(|| {
            let _pass = heap.shared.gate.enter(heap.index, touch.clone())?;
            let scratch = self.scratch.lock();
            let stream = self.compute_stream()?;
            self.change_scope(touch)?;
            // So that a later copy can wait for the calls before this one without waiting for this one too.
            if let Some(left) = self.copying.load(Relaxed).checked_sub(1) {
                self.copying.store(left, Relaxed);
                stream.separate()?;
            }
            call(&mut Work { context: self, stream, touch, scratch, used_scratch: false })
        })
    }

    /// Lets a cut or an eviction wait for one scope's work on these streams without waiting for the next one's.
    #[inline]
    fn change_scope(&self, touch: &Touch) -> Result<()> {
        let mut last = self.last_touch.lock();
        if *last != *touch {
            self.streams.lock().iter().flatten().try_for_each(Stream::separate)?;
            *last = touch.clone();
        }
        Ok(())
    }

    /// The compute stream, for someone who may put work on it.
    fn compute_stream(&self) -> Result<Arc<Stream>> {
        let stream = self.stream(0)?;
        self.profiler.start(&stream).map(|()| stream)
    }

    fn stream(&self, which: usize) -> Result<Arc<Stream>> {
        let mut streams = self.streams.lock();
        if let Some(stream) = &streams[which] {
            return Ok(stream.clone());
        }
        Ok(streams[which].insert(self.device.heap().create_stream(self.priority)?).clone())
    }

    /// Runs something that touches no buffer, without waiting for the call in progress.
    fn beside<T>(&self, touch: &Touch, call: impl FnOnce() -> Result<T>) -> Result<T> {
        let heap = self.device.heap();
        let _pass = heap.shared.gate.enter(heap.index, touch.clone())?;
        call()
    }

    pub fn stream_handle(&self, touch: &Touch) -> Result<u64> {
        self.beside(touch, || self.change_scope(touch).and_then(|()| Ok(self.compute_stream()?.raw().handle)))
    }

    pub fn synchronize(&self, touch: &Touch) -> Result<()> {
        self.beside(touch, || {
            let streams = self.streams.lock().clone();
            streams.iter().flatten().try_for_each(Stream::synchronize)
        })
    }

    pub fn completion(&self, touch: &Touch) -> Result<Completion> {
        self.beside(touch, || {
            let streams = self.streams.lock();
            let events = streams.iter().flatten().map(Stream::event).collect::<Result<_>>()?;
            self.device.heap().shared.poller.watch(events)
        })
    }

    /// Gives up the scratch, unless a call is using it. Makes no driver call.
    pub fn release_scratch(&self) {
        drop(self.scratch.try_lock().and_then(|mut scratch| scratch.take()));
    }

    /// Gives up the streams and scratch, unless a call is using them. Makes no driver call.
    pub fn trim(&self) {
        if let Some(mut scratch) = self.scratch.try_lock() {
            *scratch = None;
            let streams = std::mem::take(&mut *self.streams.lock());
            streams.into_iter().flatten().for_each(|stream| self.device.heap().streams.retire(stream));
        }
    }
}

impl Drop for DeviceContext {
    fn drop(&mut self) {
        self.trim();
    }
}

impl<'a> Work<'a> {
    pub fn heap(&self) -> &'a Arc<Heap> {
        self.context.device.heap()
    }

    /// Counts memory in a profile, beside the buffers that are submitted.
    pub fn note_use(&self, span: Span) {
        self.context.profiler.note(span);
    }

    pub fn driver(&self) -> &'a dyn Driver {
        self.heap().driver()
    }

    pub fn device(&self) -> usize {
        self.heap().index
    }

    pub fn touch(&self) -> &'a Touch {
        self.touch
    }

    /// The compute stream.
    pub fn stream(&self) -> &Arc<Stream> {
        &self.stream
    }

    pub fn copy_stream(&self) -> Result<Arc<Stream>> {
        self.context.copying.store(COPYING_CALLS, Relaxed);
        self.context.stream(1).and_then(|stream| stream.separate().map(|()| stream))
    }

    /// At least `bytes` of device memory, aligned to 256, for work on the compute stream during this call.
    /// A second request ends the first one's use, so ask once for everything.
    pub fn scratch(&mut self, bytes: u64) -> Result<Span> {
        if bytes == 0 {
            return Ok(Span::default());
        }
        if self.scratch.as_ref().is_none_or(|scratch| scratch.size_bytes() < bytes) {
            self.mark_scratch();
            *self.scratch = None;
            let scratch = self.context.device.create(Kind::Scratch, DType::U8, &[bytes])?;
            submit(&self.stream, &[scratch.write()], || Ok(()))?;
            *self.scratch = Some(scratch);
        }
        self.used_scratch = true;
        Ok(self.scratch.as_ref().map(Buffer::span).unwrap_or_default())
    }

    fn mark_scratch(&mut self) {
        if let Some(scratch) = self.scratch.as_ref().filter(|_| self.used_scratch) {
            // Only this stream has used it, so there is nothing to wait for and nothing can fail.
            let _ = submit(&self.stream, &[scratch.write()], || Ok(()));
        }
    }

    /// Checks that the buffers are this context's to use. With `any_device` they may be on other devices.
    pub fn check(&self, uses: &[Use<'_>], any_device: bool) -> Result<()> {
        for usage in uses {
            let Some(buffer) = usage.buffer else { continue };
            ensure!(
                Arc::ptr_eq(&buffer.heap().shared, &self.heap().shared),
                InvalidArgument,
                "{buffer} belongs to another runtime"
            );
            ensure!(
                any_device || buffer.device() == self.device(),
                InvalidArgument,
                "{buffer} is on device {}, but this context is on device {}",
                buffer.device(),
                self.device()
            );
            if any_device {
                self.driver().poison().check(buffer.device())?;
            }
            self.context.profiler.note(buffer.span());
            if usage.writes {
                check_writable(self.touch, buffer)?;
            }
        }
        Ok(())
    }

    /// Checks the buffers, then runs `enqueue` with the compute stream ordered after their other uses.
    pub fn submit<T>(&self, uses: &[Use<'_>], enqueue: impl FnOnce(RawStream) -> Result<T>) -> Result<T> {
        self.check(uses, false)?;
        submit(&self.stream, uses, || enqueue(self.stream.raw()))
    }

    /// [`Work::submit`] for the application's own code. It may make calls, but none that needs this context.
    pub fn lend<T>(&self, uses: &[Use<'_>], block: impl FnOnce(RawStream) -> Result<T>) -> Result<T> {
        self.check(uses, false)?;
        self.context.lent_to.store(Caller::current().id, Relaxed);
        lend(&self.stream, uses, || block(self.stream.raw()))
    }

    /// Completes when the work now on `stream` has finished.
    pub fn completion(&self, stream: &Arc<Stream>) -> Result<Completion> {
        self.heap().shared.poller.watch(vec![stream.event()?])
    }
}

/// Refuses a write that some checkpoint would not wait for.
#[inline]
pub(crate) fn check_writable(touch: &Touch, buffer: &Buffer) -> Result<()> {
    let Some(name) = buffer.name() else { return Ok(()) };
    ensure!(
        touch.contains(name),
        InvalidArgument,
        "this lease named the {touch}, so it cannot write {buffer}: that buffer's checkpoints would not wait for it"
    );
    buffer.heap().shared.gate.check_may_write(name)
}

impl Drop for Work<'_> {
    fn drop(&mut self) {
        self.context.lent_to.store(0, Relaxed);
        self.mark_scratch();
        // A large solver's scratch goes back to the heap, where running short can reach it.
        self.scratch.take_if(|scratch| scratch.size_bytes() > KEPT_SCRATCH);
    }
}
