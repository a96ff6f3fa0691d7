//! The streams that a device has made, from their creation until their work has finished.

use std::sync::Arc;

use super::heap::{LANES, own_lane};
use super::{Heap, Marks, Stream};
use crate::backend::StreamPriority;
use crate::error::Result;

#[derive(Default)]
pub(super) struct Streams {
    service: [Option<Arc<Stream>>; LANES],
    live: Vec<Arc<Stream>>,
    /// Given up, and waiting for their work to finish.
    retired: Vec<(Arc<Stream>, Marks)>,
}

impl Heap {
    /// A new stream, which lasts until [`Heap::retire`] or the runtime's end.
    pub fn create_stream(&self, priority: StreamPriority) -> Result<Arc<Stream>> {
        self.open()?;
        let stream = Stream::create(&self.events, priority)?;
        self.streams.lock().live.push(stream.clone());
        Ok(stream)
    }

    /// A stream for work that belongs to no context, such as zero fills. Any thread may enqueue on it.
    ///
    /// Each lane has its own, or one caller's fill, waiting for its memory's last use, would hold up all.
    pub fn service_stream(&self) -> Result<Arc<Stream>> {
        self.open()?;
        let Streams { service, live, .. } = &mut *self.streams.lock();
        match &mut service[own_lane()] {
            Some(stream) => Ok(stream.clone()),
            none => {
                let stream = none.insert(Stream::create(&self.events, StreamPriority::Normal)?);
                live.push(stream.clone());
                Ok(stream.clone())
            }
        }
    }

    /// Gives up a stream. Makes no driver call: a later sweep destroys it.
    pub fn retire(&self, stream: Arc<Stream>) {
        let mut last = Marks::default();
        last.add(&stream.mark());
        self.streams.lock().retired.push((stream, last));
    }

    pub(super) fn has_dropped(&self) -> bool {
        !self.streams.lock().retired.is_empty()
    }

    pub(super) fn sweep(&self) {
        let retired = std::mem::take(&mut self.streams.lock().retired);
        let (done, busy): (Vec<_>, Vec<_>) = retired.into_iter().partition(|(_, last)| last.is_over());
        done.iter().for_each(|(stream, _)| stream.destroy(true));
        let mut streams = self.streams.lock();
        streams.live.retain(|live| !done.iter().any(|(stream, _)| Arc::ptr_eq(stream, live)));
        streams.retired.extend(busy);
    }

    /// Marks on the streams whose raw handles have been lent, or with `all` on every stream.
    pub fn stream_marks(&self, all: bool) -> Marks {
        let mut marks = Marks::default();
        for stream in self.streams.lock().live.iter().filter(|stream| all || stream.is_exposed()) {
            marks.add(&stream.mark());
        }
        marks
    }

    /// Waits for all of this runtime's work on the device. Every mark made so far is then known finished.
    pub fn drain_own(&self) -> Result<()> {
        self.stream_marks(true).synchronize()
    }

    pub(super) fn destroy_streams(&self, driver_usable: bool) {
        std::mem::take(&mut *self.streams.lock())
            .live
            .iter()
            .for_each(|stream| stream.destroy(driver_usable));
    }
}
