//! Running totals of a runtime's checkpoints.

use std::path::{Path, PathBuf};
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

/// How one series of unattended checkpoints has failed, for the last few directories. The latest is last.
#[derive(Default)]
pub(super) struct Failures(Mutex<Vec<Failing>>);

struct Failing {
    directory: PathBuf,
    count: u64,
    latest: Error,
    /// A single failure is old news once a save has gone elsewhere, as when each has a directory of its own.
    is_old_news: bool,
}

impl Failures {
    const DIRECTORIES: usize = 8;

    pub fn note(&self, directory: &Path, outcome: &Result<CheckpointResult>) {
        let mut all = self.0.lock();
        let earlier =
            all.iter().position(|it| it.directory == directory).map_or(0, |at| all.remove(at).count);
        match outcome {
            Ok(_) => all.iter_mut().for_each(|it| it.is_old_news = it.count == 1),
            Err(error) => {
                let (directory, latest) = (directory.to_owned(), error.clone());
                all.push(Failing { directory, count: earlier + 1, latest, is_old_news: false });
            }
        }
        if all.len() > Self::DIRECTORIES {
            all.remove(0);
        }
    }

    pub fn describe(&self, kind: &str, prefix: &str) -> Option<String> {
        let all = self.0.lock();
        let Failing { directory, count, latest, .. } = all.iter().rfind(|it| !it.is_old_news)?;
        let scope = prefix.strip_suffix('/').map_or("the runtime".into(), |name| format!("scope {name:?}"));
        Some(format!(
            "{kind} checkpoints of {scope} are failing ({count} in a row), the latest to {directory:?}: {latest}"
        ))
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
