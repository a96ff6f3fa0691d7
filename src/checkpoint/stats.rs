//! Running totals of a runtime's checkpoints.

use std::path::Path;
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;

use super::CheckpointResult;
use crate::error::{Error, ErrorKind, Result};

/// The checkpoints of all of a runtime's scopes so far, whoever asked for them.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct CheckpointStats {
    /// How many were committed.
    pub committed: u64,
    /// How many failed. One that was called off is not counted.
    pub failed: u64,
    /// The bytes that the committed ones wrote, rather than linked.
    pub bytes_written: u64,
    /// The sum of their stalls.
    pub stall: Duration,
    /// The sum of their times from call to commit.
    pub elapsed: Duration,
    /// When the latest was committed.
    pub last_commit: Option<SystemTime>,
}

/// How one series of unattended checkpoints has failed since it last succeeded.
#[derive(Default)]
pub(super) struct Failures(Mutex<Option<(u64, String)>>);

impl Failures {
    pub fn note(&self, directory: &Path, outcome: &Result<CheckpointResult>) {
        let mut failures = self.0.lock();
        let count = failures.as_ref().map_or(1, |(count, _)| count + 1);
        *failures = outcome.as_ref().err().map(|error| (count, format!("to {directory:?}: {error}")));
    }

    pub fn describe(&self, kind: &str, prefix: &str) -> Option<String> {
        let (count, latest) = self.0.lock().clone()?;
        let scope = prefix.strip_suffix('/').map_or("the runtime".into(), |name| format!("scope {name:?}"));
        Some(format!("{kind} checkpoints of {scope} are failing ({count} in a row), the latest {latest}"))
    }
}

#[derive(Default)]
pub(crate) struct Counters(Mutex<CheckpointStats>);

impl Counters {
    pub fn get(&self) -> CheckpointStats {
        *self.0.lock()
    }

    pub(super) fn commit(&self, result: &CheckpointResult) {
        let mut stats = self.0.lock();
        stats.committed += 1;
        stats.bytes_written += result.bytes_written;
        stats.stall += result.stall;
        stats.elapsed += result.elapsed;
        stats.last_commit = Some(SystemTime::now());
    }

    pub(super) fn fail(&self, error: &Error) {
        self.0.lock().failed += u64::from(error.kind() != ErrorKind::Cancelled);
    }
}
