//! What a checkpoint and a restore report, during and after.

use std::fmt;
use std::path::PathBuf;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use super::options::OperationControl;
use crate::error::Result;
use crate::gate::{Caller, Gate};
use crate::store::Progress;

/// Where a snapshot was held while it was written, from the shortest stall to the longest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum SnapshotTier {
    /// Spare device memory.
    Device,
    /// Host memory. A suspended runtime's buffers and an evicted scope's are saved from their copies, and count as
    /// this.
    Pinned,
    /// Nowhere: work waited while the buffers themselves were written.
    WriteThrough,
}

/// A checkpoint that is durable.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CheckpointResult {
    /// The new generation's number.
    pub generation: u64,
    /// The new generation's own directory.
    pub path: PathBuf,
    /// How many buffers it holds.
    pub buffers: usize,
    /// The bytes in those buffers.
    pub bytes: u64,
    /// How many of those bytes were written, rather than linked, counted after any compression.
    pub bytes_written: u64,
    /// The slowest tier that any of the snapshot needed.
    pub tier: SnapshotTier,
    /// From asking for the cut until work went on.
    pub stall: Duration,
    /// From the call until the commit.
    pub elapsed: Duration,
}

/// A restore that has succeeded.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RestoreResult {
    /// The generation that was restored.
    pub generation: u64,
    /// How many buffers it held.
    pub buffers: usize,
    /// The bytes in those buffers.
    pub bytes: u64,
    /// The time spent reading, verifying and copying them.
    pub copy_time: Duration,
    /// The time spent on the rest: the manifest, making buffers, loading kernels and application state.
    pub replay_time: Duration,
    /// The buffers, by name within the scope, that are not on the device and at the address that they had.
    pub relocated: Vec<String>,
}

impl RestoreResult {
    /// Whether every buffer is where it was, so that device pointers stored in buffers still hold.
    pub fn addresses_kept(&self) -> bool {
        self.relocated.is_empty()
    }
}

/// Counts the bytes of one operation, for its listener and against its deadline.
pub(crate) struct ProgressTracker {
    control: OperationControl,
    gate: Arc<Gate>,
    prefix: Arc<str>,
    total: u64,
    /// The bytes done, and those reported.
    counts: Mutex<(u64, u64)>,
}

impl ProgressTracker {
    /// The first report is of this much at most, so that a listener hears that work has begun.
    const FIRST: u64 = 2 << 20;
    const STEP: u64 = 16 << 20;

    pub fn new(
        control: &OperationControl,
        gate: &Arc<Gate>,
        prefix: &Arc<str>,
        total: u64,
    ) -> ProgressTracker {
        ProgressTracker {
            control: control.clone(),
            gate: gate.clone(),
            prefix: prefix.clone(),
            total,
            counts: Mutex::default(),
        }
    }

    pub fn total(&self) -> u64 {
        self.total
    }

    pub fn add(&self, bytes: usize) -> Result<()> {
        if self.control.progress.is_some() && bytes > 0 {
            let (done, reported) = &mut *self.counts.lock();
            *done += bytes as u64;
            if *reported == 0 {
                *reported = Self::FIRST.min(*done);
                self.report(*reported);
            }
            if *done > *reported && (*done == self.total || *done - *reported >= Self::STEP) {
                *reported = *done;
                self.report(*done);
            }
        }
        self.control.check_deadline()
    }

    fn report(&self, done_bytes: u64) {
        let Some(listener) = &self.control.progress else { return };
        let _callback = self.gate.callback(Caller::current().id, self.prefix.clone());
        Progress { done_bytes, total_bytes: self.total }.tell(&**listener);
    }
}

/// A checkpoint whose moment is fixed, and that is being written. Await it, or [`wait`](Self::wait);
/// dropping it stops nothing.
#[derive(Clone)]
pub struct PendingCheckpoint(Arc<(Mutex<Pending>, Condvar)>);

#[derive(Default)]
struct Pending {
    outcome: Option<Result<CheckpointResult>>,
    wakers: Vec<Waker>,
}

impl PendingCheckpoint {
    pub(crate) fn new() -> Self {
        Self(Arc::default())
    }

    /// Whether it has been committed, or has failed.
    pub fn is_done(&self) -> bool {
        self.0.0.lock().outcome.is_some()
    }

    /// Blocks until it is durable.
    pub fn wait(&self) -> Result<CheckpointResult> {
        let mut pending = self.0.0.lock();
        loop {
            match &pending.outcome {
                Some(outcome) => return outcome.clone(),
                None => self.0.1.wait(&mut pending),
            }
        }
    }

    /// As [`wait`](Self::wait), but `None` at the deadline.
    pub(crate) fn wait_until(&self, deadline: Instant) -> Option<Result<CheckpointResult>> {
        let mut pending = self.0.0.lock();
        self.0.1.wait_while_until(&mut pending, |pending| pending.outcome.is_none(), deadline);
        pending.outcome.clone()
    }

    pub(crate) fn complete(&self, outcome: Result<CheckpointResult>) {
        let mut pending = self.0.0.lock();
        pending.outcome = Some(outcome);
        let wakers = std::mem::take(&mut pending.wakers);
        drop(pending);
        self.0.1.notify_all();
        wakers.into_iter().for_each(Waker::wake);
    }
}

impl Future for PendingCheckpoint {
    type Output = Result<CheckpointResult>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let mut pending = self.0.0.lock();
        if pending.outcome.is_none() && !pending.wakers.iter().any(|waker| waker.will_wake(context.waker())) {
            pending.wakers.push(context.waker().clone());
        }
        pending.outcome.clone().map_or(Poll::Pending, Poll::Ready)
    }
}

impl fmt::Debug for PendingCheckpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PendingCheckpoint").field("done", &self.is_done()).finish()
    }
}
