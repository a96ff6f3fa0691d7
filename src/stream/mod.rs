//! Streams, and two ways to name a point on one: a [`Mark`], which is free, and an [`Event`], which is exact.

mod completion;
mod graphs;
mod promise;
mod set;

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{
    AtomicU64,
    Ordering::{AcqRel, Acquire, Release},
};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};
use smallvec::SmallVec;

pub use completion::Completion;
pub(crate) use completion::Poller;
pub(crate) use promise::Promise;
pub(crate) use set::Streams;

use crate::backend::{Driver, RawEvent, RawStream, StreamPriority};
use crate::error::{ErrorKind, Result};

/// A device's events. They are reused and live until the device closes, so waiting on a stale one is harmless.
struct EventPool {
    driver: Arc<dyn Driver>,
    device: usize,
    /// Untimed, then timed.
    free: [Mutex<Vec<RawEvent>>; 2],
    all: Mutex<Vec<RawEvent>>,
}

impl EventPool {
    pub fn new(driver: Arc<dyn Driver>, device: usize) -> Arc<EventPool> {
        Arc::new(EventPool { driver, device, free: Default::default(), all: Mutex::default() })
    }

    fn take(&self, timed: bool) -> Result<RawEvent> {
        if let Some(event) = self.free[usize::from(timed)].lock().pop() {
            return Ok(event);
        }
        let event = self.driver.create_event(self.device, timed)?;
        self.all.lock().push(event);
        Ok(event)
    }

    pub fn destroy(&self) {
        std::mem::take(&mut *self.all.lock()).into_iter().for_each(|event| self.driver.destroy_event(event));
    }
}

pub(crate) struct Stream {
    raw: RawStream,
    events: Arc<EventPool>,
    /// The number of marks made so far.
    issued: AtomicU64,
    /// The work before this many marks is known to have finished.
    finished: AtomicU64,
    fence: Mutex<Fence>,
    /// Raised as a [`Promise`] is kept.
    kept: Condvar,
    graphs: Mutex<graphs::Graphs>,
}

/// The most events that a stream keeps for its marks. Past that, its oldest marks wait for a little more.
const MOST_POINTS: usize = 32;

/// The events that stand for a stream's marks, recorded only when somebody needs one.
#[derive(Default)]
struct Fence {
    /// The last mark that each event covers, oldest first.
    points: VecDeque<(u64, RawEvent)>,
    /// A [`Promise`] is out, so a mark that no point covers may stand for work that is yet to be enqueued.
    promised: bool,
    destroyed: bool,
}

/// The work that was on a stream when the mark was made. Waiting for it may wait for some later work too.
#[derive(Clone)]
pub(crate) struct Mark {
    stream: Arc<Stream>,
    ticket: u64,
}

/// Exactly the work that was on a stream when the event was made.
pub(crate) struct Event {
    raw: RawEvent,
    timed: bool,
    mark: Mark,
}

impl Stream {
    fn create(events: &Arc<EventPool>, priority: StreamPriority) -> Result<Arc<Stream>> {
        Ok(Arc::new(Stream {
            raw: events.driver.create_stream(events.device, priority)?,
            events: events.clone(),
            issued: AtomicU64::new(0),
            finished: AtomicU64::new(0),
            fence: Mutex::default(),
            kept: Condvar::new(),
            graphs: Mutex::default(),
        }))
    }

    pub fn raw(&self) -> RawStream {
        self.raw
    }

    pub fn driver(&self) -> &dyn Driver {
        &*self.events.driver
    }

    /// Marks the work enqueued so far. Makes no driver call.
    pub fn mark(self: &Arc<Self>) -> Mark {
        Mark { stream: self.clone(), ticket: self.issued.fetch_add(1, AcqRel) + 1 }
    }

    /// Records an event after the work enqueued so far.
    pub fn event(self: &Arc<Self>) -> Result<Event> {
        self.record(false)
    }

    /// [`Stream::event`], for use with [`Event::since`].
    pub fn timed_event(self: &Arc<Self>) -> Result<Event> {
        self.record(true)
    }

    fn record(self: &Arc<Self>, timed: bool) -> Result<Event> {
        let event = Event { raw: self.events.take(timed)?, timed, mark: self.mark() };
        self.driver().record(event.raw, self.raw)?;
        Ok(event)
    }

    /// Records an event for the marks so far, if they have none, so that waiting for them never waits for
    /// what is enqueued next.
    pub fn separate(self: &Arc<Self>) -> Result<()> {
        Mark { stream: self.clone(), ticket: self.issued.load(Acquire) }.poll().map(drop)
    }

    /// Orders this stream's later work after a mark on any stream.
    pub fn wait_for(&self, mark: &Mark) -> Result<()> {
        if std::ptr::eq(self, &*mark.stream) {
            return Ok(());
        }
        // The fence stays locked, so that the event cannot go to another stream before the wait is enqueued.
        let mut fence = mark.await_enqueued();
        match mark.event(&mut fence)? {
            Some(event) => self.driver().wait(self.raw, event),
            None => Ok(()),
        }
    }

    /// Orders this stream's later work after an event on any stream.
    pub fn wait_for_event(&self, event: &Event) -> Result<()> {
        self.driver().wait(self.raw, event.raw)
    }

    /// Waits for the work enqueued so far. Safe on a stream that another thread is destroying.
    pub fn synchronize(self: &Arc<Self>) -> Result<()> {
        self.mark().synchronize()
    }

    /// Waits for the work enqueued so far, whose memory is about to be let go. That is safe even after an error:
    /// either the work has finished, or the device is poisoned and keeps its memory.
    pub fn settle(&self) -> Result<()> {
        let (driver, device) = (self.driver(), self.raw.device);
        driver.synchronize_stream(self.raw).map_err(|error| match driver.synchronize_device(device) {
            Ok(()) => error,
            Err(_) => driver.poison().record(device, &format!("its copies cannot be waited for ({error})")),
        })
    }

    /// Records an event for the marks up to `covers`, whose work has been enqueued.
    fn add_point(&self, fence: &mut Fence, covers: u64) -> Result<RawEvent> {
        let full = fence.points.len() == MOST_POINTS;
        // Or finished work, whose event is about to go, would come to wait for whatever follows it.
        if let Some(&(covers, event)) = fence.points.front().filter(|_| full)
            && self.driver().is_done(event)?
        {
            self.finished.fetch_max(covers, AcqRel);
        }
        let finished = self.finished.load(Acquire);
        let event = match fence.points.front().filter(|&&(covers, _)| full || covers <= finished) {
            Some(_) => fence.points.pop_front().expect("it has a front").1,
            None => self.events.take(false)?,
        };
        self.driver().record(event, self.raw).inspect_err(|_| self.events.free[0].lock().push(event))?;
        fence.points.push_back((covers, event));
        Ok(event)
    }

    fn is_busy(&self) -> bool {
        let fence = self.fence.lock();
        !fence.destroyed && self.driver().is_idle(self.raw).is_ok_and(|idle| !idle)
    }

    /// Destroys a stream whose work has finished and to which nobody will add any.
    fn destroy(&self, driver_usable: bool) {
        let mut fence = self.fence.lock();
        if !std::mem::replace(&mut fence.destroyed, true) {
            self.finished.store(u64::MAX, Release);
            self.events.free[0].lock().extend(fence.points.drain(..).map(|(_, event)| event));
            if driver_usable {
                self.graphs
                    .lock()
                    .take_all()
                    .for_each(|graph| self.driver().destroy_graph(self.raw.device, graph));
                self.driver().destroy_stream(self.raw);
            }
        }
    }
}

impl Mark {
    /// Its number among the marks of its stream.
    pub fn ticket(&self) -> u64 {
        self.ticket
    }

    /// Whether the work is already known to have finished. Makes no driver call.
    pub fn is_finished(&self) -> bool {
        self.stream.finished.load(Acquire) >= self.ticket
    }

    /// Asks the driver whether the work has finished.
    pub fn poll(&self) -> Result<bool> {
        let mut fence = self.stream.fence.lock();
        Ok(!self.is_promised(&fence) && self.event(&mut fence)?.is_none())
    }

    pub fn synchronize(&self) -> Result<()> {
        let event = self.event(&mut self.await_enqueued())?;
        if let Some(event) = event {
            self.stream.driver().synchronize_event(event)?;
            self.set_finished();
        }
        Ok(())
    }

    fn is_promised(&self, fence: &Fence) -> bool {
        fence.promised
            && !self.is_finished()
            && fence.points.back().is_none_or(|&(covers, _)| covers < self.ticket)
    }

    fn await_enqueued(&self) -> MutexGuard<'_, Fence> {
        let mut fence = self.stream.fence.lock();
        self.stream.kept.wait_while(&mut fence, |fence| self.is_promised(fence));
        fence
    }

    fn set_finished(&self) {
        self.stream.finished.fetch_max(self.ticket, AcqRel);
    }

    /// An event that covers the mark, or `None` if its work has finished.
    fn event(&self, fence: &mut Fence) -> Result<Option<RawEvent>> {
        if self.is_finished() {
            return Ok(None);
        }
        let stream = &self.stream;
        if let Some(&(covers, event)) = fence.points.iter().find(|&&(covers, _)| covers >= self.ticket) {
            let done = stream.driver().is_done(event)?;
            stream.finished.fetch_max(if done { covers } else { 0 }, AcqRel);
            return Ok((!done).then_some(event));
        }
        stream.add_point(fence, stream.issued.load(Acquire)).map(Some)
    }
}

impl Event {
    /// Whether the work is already known to have finished. Makes no driver call.
    pub fn is_finished(&self) -> bool {
        self.mark.is_finished()
    }

    /// Asks the driver whether the work has finished.
    pub fn poll(&self) -> Result<bool> {
        if !self.is_finished() && self.mark.stream.driver().is_done(self.raw)? {
            self.mark.set_finished();
        }
        Ok(self.is_finished())
    }

    pub fn synchronize(&self) -> Result<()> {
        if !self.is_finished() {
            self.mark.stream.driver().synchronize_event(self.raw)?;
            self.mark.set_finished();
        }
        Ok(())
    }

    /// The device's time from `start` to this. Both are timed, and have finished.
    pub fn since(&self, start: &Event) -> Result<Duration> {
        self.mark.stream.driver().elapsed(start.raw, self.raw)
    }

    pub fn mark(&self) -> &Mark {
        &self.mark
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        self.mark.stream.events.free[usize::from(self.timed)].lock().push(self.raw);
    }
}

/// The pause between two polls of work that has been `waited` for. Short work is waited for without sleeping,
/// since the shortest sleep is several times as long.
pub(crate) fn nap(waited: Duration) {
    const SPIN: Duration = Duration::from_micros(100);
    const LONGEST: Duration = Duration::from_micros(500);
    if waited < SPIN { std::hint::spin_loop() } else { std::thread::sleep(LONGEST.min(waited / 16)) }
}

/// Whether a poll says that the work will not touch memory again.
pub(crate) fn is_over(poll: Result<bool>) -> bool {
    poll.unwrap_or_else(|error| error.kind() == ErrorKind::Fatal)
}

/// The latest mark on each of several streams.
#[derive(Clone, Default)]
pub(crate) struct Marks(SmallVec<[Mark; 1]>);

impl Marks {
    pub fn add(&mut self, mark: &Mark) {
        if let Some(known) = self.0.iter_mut().find(|known| Arc::ptr_eq(&known.stream, &mark.stream)) {
            known.ticket = known.ticket.max(mark.ticket);
        } else if !mark.is_finished() {
            self.prune();
            self.0.push(mark.clone());
        }
    }

    pub fn merge(&mut self, other: &Marks) {
        other.iter().for_each(|mark| self.add(mark));
    }

    pub fn prune(&mut self) {
        self.0.retain(|mark| !mark.is_finished());
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn has(&self, stream: &Stream) -> bool {
        self.0.iter().any(|mark| std::ptr::eq(&*mark.stream, stream))
    }

    /// The marks that work on `stream` is not already behind.
    pub fn foreign_to<'a>(&'a self, stream: &'a Stream) -> impl Iterator<Item = &'a Mark> {
        self.iter().filter(move |mark| !std::ptr::eq(&*mark.stream, stream) && !mark.is_finished())
    }

    pub fn iter(&self) -> impl Iterator<Item = &Mark> {
        self.0.iter()
    }

    pub fn is_finished(&self) -> bool {
        self.iter().all(Mark::is_finished)
    }

    /// Whether nothing is left to wait for, which is also so on a poisoned device.
    pub fn is_over(&self) -> bool {
        self.iter().all(|mark| is_over(mark.poll()))
    }

    pub fn synchronize(&self) -> Result<()> {
        self.iter().try_for_each(Mark::synchronize)
    }

    /// Returns false at the deadline. The driver has no timed wait, so this polls.
    pub fn synchronize_until(&self, deadline: Instant) -> Result<bool> {
        let began = Instant::now();
        for mark in self.iter() {
            while !mark.poll()? {
                if Instant::now() >= deadline {
                    return Ok(false);
                }
                nap(began.elapsed());
            }
        }
        Ok(true)
    }
}
