//! The streams that a device has made, from their creation until their work has finished.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;

use super::{EventPool, Marks, Stream};
use crate::backend::{Driver, StreamPriority};
use crate::error::Result;

/// The most copy streams that are kept between operations.
const MOST_IDLE: usize = 32;

/// Whatever makes a stream needs the device to be open.
pub(crate) struct Streams {
    events: Arc<EventPool>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// By lane.
    service: HashMap<usize, Arc<Stream>>,
    /// Copy streams that no operation has borrowed.
    idle: Vec<(StreamPriority, Arc<Stream>)>,
    live: Vec<Arc<Stream>>,
    /// Given up, and waiting for their work to finish.
    retired: Vec<(Arc<Stream>, Marks)>,
}

impl Streams {
    pub fn new(driver: Arc<dyn Driver>, device: usize) -> Streams {
        Streams { events: EventPool::new(driver, device), state: Mutex::default() }
    }

    /// A new stream, which lasts until [`Streams::retire`] or the runtime's end.
    pub fn create(&self, priority: StreamPriority) -> Result<Arc<Stream>> {
        let stream = Stream::create(&self.events, priority)?;
        self.state.lock().live.push(stream.clone());
        Ok(stream)
    }

    /// A stream for work that belongs to no context, such as zero fills. Any thread may enqueue on it.
    ///
    /// Each lane has its own, or one caller's fill, waiting for its memory's last use, would hold up all.
    pub fn service(&self, lane: usize) -> Result<Arc<Stream>> {
        let mut state = self.state.lock();
        if let Some(stream) = state.service.get(&lane) {
            return Ok(stream.clone());
        }
        let stream = Stream::create(&self.events, StreamPriority::Normal)?;
        state.live.push(stream.clone());
        state.service.insert(lane, stream.clone());
        Ok(stream)
    }

    /// A stream for one operation's copies, until [`Streams::give_back`].
    pub fn borrow(&self, priority: StreamPriority) -> Result<Arc<Stream>> {
        let idle = self.state.lock().idle.extract_if(.., |(its, _)| *its == priority).next();
        idle.map_or_else(|| self.create(priority), |(_, stream)| Ok(stream))
    }

    pub fn give_back(&self, priority: StreamPriority, stream: Arc<Stream>) {
        let mut state = self.state.lock();
        if state.idle.len() < MOST_IDLE {
            return state.idle.push((priority, stream));
        }
        drop(state);
        self.retire(stream);
    }

    /// Gives up a stream. Makes no driver call: a later sweep destroys it.
    pub fn retire(&self, stream: Arc<Stream>) {
        let mut last = Marks::default();
        last.add(&stream.mark());
        self.state.lock().retired.push((stream, last));
    }

    pub fn has_retired(&self) -> bool {
        !self.state.lock().retired.is_empty()
    }

    /// Destroys the retired streams whose work has finished.
    pub fn sweep(&self) {
        let retired = std::mem::take(&mut self.state.lock().retired);
        let (done, busy): (Vec<_>, Vec<_>) = retired.into_iter().partition(|(_, last)| last.is_over());
        done.iter().for_each(|(stream, _)| stream.destroy(true));
        let mut state = self.state.lock();
        state.live.retain(|live| !done.iter().any(|(stream, _)| Arc::ptr_eq(stream, live)));
        state.retired.extend(busy);
    }

    /// Marks all of this runtime's work on the device so far.
    pub fn marks(&self) -> Marks {
        let mut marks = Marks::default();
        self.state.lock().live.iter().for_each(|stream| marks.add(&stream.mark()));
        marks
    }

    /// Whether any has work that has not finished.
    pub fn is_busy(&self) -> bool {
        let live = self.state.lock().live.clone();
        live.iter().any(|stream| stream.is_busy())
    }

    pub fn destroy(&self, driver_usable: bool) {
        std::mem::take(&mut *self.state.lock()).live.iter().for_each(|stream| stream.destroy(driver_usable));
        if driver_usable {
            self.events.destroy();
        }
    }
}
