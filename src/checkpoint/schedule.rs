//! What happens by the clock: periodic checkpoints, and suspending a runtime that is idle.

use std::fmt;
use std::path::Path;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use super::engine::{Engine, ScopeState};
use super::options::{Control, Requester};
use super::{CheckpointOptions, CheckpointResult, SuspendLevel, SuspendOptions};
use crate::error::{ErrorKind, Result, ensure, err};

/// How long a periodic checkpoint can be put off by a scope that keeps closing things, and how often it looks.
const LONGEST_DELAY: Duration = Duration::from_secs(3);
const DELAY_STEP: Duration = Duration::from_millis(20);

/// A thread that does something again and again until it is stopped.
#[derive(Default)]
pub(super) struct Timer {
    stopped: Mutex<bool>,
    woken: Condvar,
}

impl Timer {
    /// Calls `tick` after each `delay`, for as long as it says to go on and the engine lives.
    fn start(
        self: &Arc<Self>,
        engine: &Arc<Engine>,
        name: &str,
        delay: Duration,
        mut tick: impl FnMut(&Arc<Engine>) -> bool + Send + 'static,
    ) -> Result<()> {
        let (timer, engine) = (self.clone(), Arc::downgrade(engine));
        let run = move || while timer.sleep(delay) && engine.upgrade().is_some_and(|engine| tick(&engine)) {};
        let thread = std::thread::Builder::new().name(name.into()).spawn(run);
        thread.map(drop).map_err(|cause| err!(Driver, "cannot start the thread {name}: {cause}"))
    }

    /// Returns false once stopped.
    fn sleep(&self, delay: Duration) -> bool {
        let mut stopped = self.stopped.lock();
        self.woken.wait_while_for(&mut stopped, |stopped| !*stopped, delay);
        !*stopped
    }

    fn is_stopped(&self) -> bool {
        *self.stopped.lock()
    }

    pub fn stop(&self) {
        *self.stopped.lock() = true;
        self.woken.notify_all();
    }
}

/// Checkpoints that are taken by the clock until [`stop`](Self::stop), or until their scope closes. Dropping
/// this stops nothing.
#[derive(Clone)]
pub struct PeriodicCheckpoints {
    engine: Weak<Engine>,
    scope: Arc<ScopeState>,
    timer: Arc<Timer>,
    latest: Arc<Mutex<Option<Result<CheckpointResult>>>>,
}

impl PeriodicCheckpoints {
    /// How the latest one ended. A failure is logged too, and the next is tried all the same.
    pub fn latest(&self) -> Option<Result<CheckpointResult>> {
        self.latest.lock().clone()
    }

    /// Takes no more, and waits for one that is being written.
    pub fn stop(&self) {
        self.timer.stop();
        self.scope.timers.lock().retain(|timer| !Arc::ptr_eq(timer, &self.timer));
        if let Some(engine) = self.engine.upgrade() {
            drop(engine.lock(&self.scope, &Control::default()));
        }
    }
}

impl fmt::Debug for PeriodicCheckpoints {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PeriodicCheckpoints").field("stopped", &self.timer.is_stopped()).finish()
    }
}

impl Engine {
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
        let (timer, latest) = (Arc::<Timer>::default(), Arc::default());
        let periodic = PeriodicCheckpoints { engine: Arc::downgrade(self), scope, timer, latest };

        let (own, directory, mut options) = (periodic.clone(), directory.to_owned(), options.clone());
        let timer = own.timer.clone();
        options.control.also_give_up_if(move || timer.is_stopped());
        self.watch_removals();
        // Nothing changes during a suspension, so one checkpoint of it is enough.
        let mut saved_suspension = None;
        let tick = move |engine: &Arc<Engine>| {
            let suspension = engine.suspension.lock().as_ref().map(|suspension| suspension.id);
            if suspension.is_some() && suspension == saved_suspension {
                return true;
            }
            let due = Instant::now();
            let outcome = loop {
                let can_wait = due.elapsed() < LONGEST_DELAY;
                options.requester = Requester::Timer { can_wait };
                let waits = || can_wait && own.scope.is_shrinking();
                if !waits() {
                    match engine.checkpoint_scope(&own.scope, &directory, &options) {
                        Err(error) if error.kind() == ErrorKind::Cancelled && waits() => {}
                        outcome => break outcome,
                    }
                }
                if !own.timer.sleep(DELAY_STEP) {
                    return false;
                }
            };
            match &outcome {
                Ok(_) => saved_suspension = suspension,
                Err(_) if own.timer.is_stopped() || own.scope.check_open().is_err() => return false,
                Err(error) => log::warn!("a periodic checkpoint to {} failed: {error}", directory.display()),
            }
            let fatal = outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::Fatal);
            *own.latest.lock() = Some(outcome);
            !fatal
        };
        periodic.scope.timers.lock().push(periodic.timer.clone());
        periodic.scope.check_open()?;
        periodic.timer.start(self, "ctxpool-periodic", period, tick)?;
        Ok(periodic)
    }

    /// Suspends whenever there has been no call and no open lease for `idle`, until the next caller comes.
    pub fn suspend_when_idle(self: &Arc<Self>, level: SuspendLevel, idle: Duration) -> Result<()> {
        ensure!(!idle.is_zero(), InvalidArgument, "the idle time before a suspension must be above zero");
        // Another runtime that is in the way now may have closed by then.
        if level == SuspendLevel::Full
            && let Err(error) = self.driver().check_release_process()
            && error.kind() != ErrorKind::InvalidState
        {
            return Err(error);
        }
        let mut quiet: Option<(u64, Instant)> = None;
        let tick = move |engine: &Arc<Engine>| {
            let gate = engine.gate().clone();
            let in_use = !gate.is_suspended() && engine.memory.open_heaps().next().is_some();
            let activity = gate.activity().filter(|_| in_use);
            match quiet.filter(|&(calls, _)| Some(calls) == activity) {
                None => quiet = activity.map(|calls| (calls, Instant::now())),
                Some((_, since)) if since.elapsed() >= idle => {
                    let options = SuspendOptions::new().resume_on_demand(true);
                    let options =
                        options.give_up_if(move || gate.is_suspended() || gate.activity() != activity);
                    quiet = None;
                    match engine.suspend(level, &options) {
                        Err(error) if error.kind() == ErrorKind::Fatal || engine.check_open().is_err() => {
                            return false;
                        }
                        Err(error) if error.kind() != ErrorKind::Cancelled => {
                            log::warn!("while idle: {error}")
                        }
                        _ => {}
                    }
                }
                Some(_) => {}
            }
            true
        };
        let timer = Arc::<Timer>::default();
        self.idle.lock().replace(timer.clone()).inspect(|earlier| earlier.stop());
        self.check_open()?;
        timer.start(
            self,
            "ctxpool-idle",
            (idle / 8).clamp(Duration::from_millis(1), Duration::from_secs(1)),
            tick,
        )
    }
}
