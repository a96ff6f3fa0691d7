//! Marks for work that is about to be enqueued.

use std::sync::Arc;

use super::{Mark, Stream};
use crate::error::Result;

/// While it lasts, whoever needs one of the stream's new marks waits until that is [kept](Self::keep). So its holder
/// has the stream to itself, and must be quick and wait for nobody.
pub(crate) struct Promise(Arc<Stream>);

impl Promise {
    pub fn new(stream: Arc<Stream>) -> Promise {
        stream.fence.lock().promised = true;
        Promise(stream)
    }

    pub fn stream(&self) -> &Arc<Stream> {
        &self.0
    }

    /// Says that the work of this mark, and of those before it, has been enqueued.
    pub fn keep(&self, mark: &Mark) -> Result<()> {
        self.0.add_point(&mut self.0.fence.lock(), mark.ticket)?;
        self.0.kept.notify_all();
        Ok(())
    }
}

impl Drop for Promise {
    fn drop(&mut self) {
        self.0.fence.lock().promised = false;
        self.0.kept.notify_all();
    }
}
