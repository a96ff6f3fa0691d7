//! Periodic checkpoints.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::engine::{Engine, ScopeState};
use super::options::{OperationControl, Requester};
use super::stats::Failures;
use super::timetable::{Appointment, Timetable};
use super::{CheckpointOptions, CheckpointResult};
use crate::error::{ErrorKind, Result, ensure};

/// How long a periodic checkpoint can be put off by a scope that keeps closing things, and how often it looks.
const LONGEST_DELAY: Duration = Duration::from_secs(3);
const DELAY_STEP: Duration = Duration::from_millis(20);

pub(super) struct Periodic {
    timetable: Timetable,
    stopped: AtomicBool,
    next: Mutex<Option<Appointment>>,
    latest: Mutex<Option<Result<CheckpointResult>>>,
    failures: Failures,
}

impl Periodic {
    fn is_stopped(&self) -> bool {
        self.stopped.load(SeqCst)
    }

    pub fn stop(&self) {
        self.stopped.store(true, SeqCst);
        let next = self.next.lock().take();
        next.into_iter().for_each(|next| self.timetable.cancel(next));
    }
}

/// Checkpoints that are taken by the clock until [`stop`](Self::stop), or until their scope closes. Dropping
/// this stops nothing.
#[derive(Clone)]
pub struct PeriodicCheckpoints {
    engine: Weak<Engine>,
    scope: Arc<ScopeState>,
    timer: Arc<Periodic>,
}

impl PeriodicCheckpoints {
    /// How the latest one ended. A failure is logged too, and the next is tried all the same.
    pub fn latest(&self) -> Option<Result<CheckpointResult>> {
        self.timer.latest.lock().clone()
    }

    /// Takes no more, and waits for one that is being written.
    pub fn stop(&self) {
        self.timer.stop();
        self.scope.timers.lock().retain(|timer| !Arc::ptr_eq(timer, &self.timer));
        if let Some(engine) = self.engine.upgrade() {
            drop(engine.lock(&self.scope, &OperationControl::default()));
        }
    }
}

impl fmt::Debug for PeriodicCheckpoints {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PeriodicCheckpoints").field("stopped", &self.timer.is_stopped()).finish()
    }
}

/// The next checkpoint of a series.
struct NextCheckpoint {
    series: PeriodicCheckpoints,
    directory: PathBuf,
    period: Duration,
    options: CheckpointOptions,
    /// When it fell due, if it has been put off since.
    due: Option<Instant>,
    /// Nothing changes during a suspension, so one checkpoint of it is enough.
    saved_suspension: Option<u64>,
}

impl NextCheckpoint {
    fn schedule(self, delay: Duration) -> Result<()> {
        let timer = self.series.timer.clone();
        let mut next = timer.next.lock();
        if let Some(when) = Instant::now().checked_add(delay).filter(|_| !timer.is_stopped()) {
            *next = Some(timer.timetable.add(when, move || self.run())?);
        }
        Ok(())
    }

    fn run(mut self) {
        let delay = self.series.engine.upgrade().and_then(|engine| self.take(&engine));
        let (timer, directory) = (self.series.timer.clone(), self.directory.clone());
        if let Some(Err(error)) = delay.map(|delay| self.schedule(delay)) {
            log::error!("periodic checkpoints have stopped: {error}");
            timer.failures.note(&directory, &Err(error));
        }
    }

    /// Returns the time until the next try, unless there is to be none.
    fn take(&mut self, engine: &Arc<Engine>) -> Option<Duration> {
        let PeriodicCheckpoints { scope, timer, .. } = &self.series;
        let suspension = engine.suspension.lock().as_ref().map(|suspension| suspension.id);
        if suspension.is_some() && suspension == self.saved_suspension {
            return Some(self.period);
        }
        let can_wait = self.due.get_or_insert_with(Instant::now).elapsed() < LONGEST_DELAY;
        let waits = || can_wait && scope.is_shrinking();
        if waits() {
            return Some(DELAY_STEP);
        }
        self.options.requester = Requester::Timer { can_wait };
        let outcome = engine.checkpoint_scope(scope, &self.directory, &self.options);
        match &outcome {
            Ok(_) => self.saved_suspension = suspension,
            Err(error) if error.kind() == ErrorKind::Cancelled && waits() => return Some(DELAY_STEP),
            Err(_) if timer.is_stopped() || scope.check_open().is_err() => return None,
            Err(error) => log::warn!("a periodic checkpoint to {:?} failed: {error}", self.directory),
        }
        timer.failures.note(&self.directory, &outcome);
        let fatal = outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::Fatal);
        (*timer.latest.lock(), self.due) = (Some(outcome), None);
        (!fatal).then_some(self.period)
    }
}

impl Engine {
    /// One line for each series of periodic or asynchronous checkpoints whose latest has failed, up to 100.
    pub fn checkpoint_problems(&self) -> Vec<String> {
        let of_scope = |scope: Arc<ScopeState>| {
            let timers = scope.timers.lock();
            let periodic =
                timers.iter().filter_map(|timer| timer.failures.describe("periodic", &scope.prefix));
            periodic.chain(scope.failures.describe("asynchronous", &scope.prefix)).collect::<Vec<_>>()
        };
        self.scopes_under("").into_iter().flat_map(of_scope).take(100).collect()
    }

    pub fn checkpoint_every(
        self: &Arc<Self>,
        prefix: &str,
        directory: &Path,
        period: Duration,
        options: &CheckpointOptions,
    ) -> Result<PeriodicCheckpoints> {
        ensure!(!period.is_zero(), InvalidArgument, "the period between checkpoints must be above zero");
        let scope = self.scope(prefix)?;
        self.check_directory(&scope, directory, options)?;
        let (stopped, next, latest, failures) = Default::default();
        let timer = Arc::new(Periodic { timetable: self.timetable.clone(), stopped, next, latest, failures });
        let series = PeriodicCheckpoints { engine: Arc::downgrade(self), scope, timer: timer.clone() };

        let mut options = options.clone();
        options.control.also_give_up_if(move || timer.is_stopped());
        self.watch_removals();
        series.scope.timers.lock().push(series.timer.clone());
        series.scope.check_open()?;
        let directory = directory.to_owned();
        NextCheckpoint {
            series: series.clone(),
            directory,
            period,
            options,
            due: None,
            saved_suspension: None,
        }
        .schedule(period)?;
        Ok(series)
    }
}
