//! Streams and events with CUDA's semantics. Each stream has a thread, so a missing ordering really races.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use parking_lot::{Condvar, Mutex};

use crate::backend::Poison;
use crate::error::{Error, Result, err};

/// As on a GPU, a caller that runs this far ahead waits, which bounds the queue's memory.
const QUEUE_DEPTH: usize = 4096;

type Job = Box<dyn FnOnce() + Send>;

pub(super) struct HostStream {
    pub device: usize,
    poison: Arc<Poison>,
    state: Mutex<State>,
    work_arrived: Condvar,
    work_finished: Condvar,
}

#[derive(Default)]
struct State {
    jobs: VecDeque<Job>,
    enqueued: u64,
    finished: u64,
    has_thread: bool,
    destroyed: bool,
}

/// A point in a stream: what a recorded event stands for.
#[derive(Clone)]
pub(super) struct HostMark {
    stream: Arc<HostStream>,
    jobs: u64,
}

pub(super) struct HostEvent {
    pub timed: bool,
    pub mark: Option<HostMark>,
    /// When the stream reached the mark, if the event is timed.
    pub reached: Option<Arc<OnceLock<Instant>>>,
}

impl HostStream {
    pub fn new(device: usize, poison: Arc<Poison>) -> Arc<Self> {
        let (work_arrived, work_finished) = Default::default();
        Arc::new(Self { device, poison, state: Mutex::default(), work_arrived, work_finished })
    }

    pub fn enqueue(self: &Arc<Self>, job: Job) -> Result<()> {
        let mut state = self.state.lock();
        self.work_finished.wait_while(&mut state, |state| state.jobs.len() >= QUEUE_DEPTH);
        if !state.has_thread {
            let stream = Arc::clone(self);
            std::thread::Builder::new()
                .name("ctxpool-stream".into())
                .spawn(move || stream.serve())
                .map_err(|cause| err!(Driver, "cannot start a thread for a host stream: {cause}"))?;
            state.has_thread = true;
        }
        state.jobs.push_back(job);
        state.enqueued += 1;
        drop(state);
        self.work_arrived.notify_one();
        Ok(())
    }

    pub fn mark(self: &Arc<Self>) -> HostMark {
        HostMark { stream: Arc::clone(self), jobs: self.state.lock().enqueued }
    }

    /// Lets the thread go. Waits for a job that is still running, whose memory is about to be unmapped.
    pub fn destroy(self: &Arc<Self>) {
        self.mark().wait();
        self.state.lock().destroyed = true;
        self.work_arrived.notify_one();
    }

    fn serve(&self) {
        let mut state = self.state.lock();
        loop {
            self.work_arrived.wait_while(&mut state, |state| state.jobs.is_empty() && !state.destroyed);
            let Some(job) = state.jobs.pop_front() else {
                state.has_thread = false;
                return;
            };
            drop(state);
            // A poisoned device skips its work but still counts it, so that nobody waits for ever.
            if self.poison.check(self.device).is_ok()
                && let Err(panic) = catch_unwind(AssertUnwindSafe(job))
            {
                self.poison.record(self.device, &Error::from_panic(&*panic).to_string());
            }
            state = self.state.lock();
            state.finished += 1;
            self.work_finished.notify_all();
        }
    }
}

impl HostMark {
    pub fn is_reached(&self) -> bool {
        self.stream.state.lock().finished >= self.jobs
    }

    pub fn wait(&self) {
        let mut state = self.stream.state.lock();
        self.stream.work_finished.wait_while(&mut state, |state| state.finished < self.jobs);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::{Driver, Selection};

    #[test]
    fn a_panic_poisons_the_device_and_later_work_is_skipped() {
        let host = super::super::Host::new(&Selection::default()).unwrap();
        let (stream, ran) = (HostStream::new(0, Arc::clone(&host.poison)), Arc::new(OnceLock::new()));
        let witness = Arc::clone(&ran);
        stream.enqueue(Box::new(|| panic!("out of bounds"))).unwrap();
        stream.enqueue(Box::new(move || _ = witness.set(()))).unwrap();
        stream.destroy();
        assert!(host.open(0).unwrap_err().to_string().contains("out of bounds"));
        assert_eq!(ran.get(), None);
    }
}
