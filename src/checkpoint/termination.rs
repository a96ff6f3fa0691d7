//! The final checkpoint of a process that has been told to end. It has a deadline, no other follows it, and
//! closing waits for it.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, LazyLock, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use signal_hook::consts::SIGTERM;

use super::engine::{Engine, ScopeState};
use super::options::{OperationControl, Requester};
use super::save::completing;
use super::timetable::Timetable;
use super::{CheckpointOptions, CheckpointResult, PendingCheckpoint};
use crate::error::{Error, Result, ensure, err};
use crate::gate::{Caller, fresh_id};
use crate::prefix::ByPrefix;

/// Beyond this a limit is as good as none, and adding it to the clock could overflow.
const LONGEST: Duration = Duration::from_secs(365 * 24 * 3600);

#[derive(Default)]
pub(super) enum FinalCheckpoint {
    #[default]
    Unasked,
    Armed(u64, Weak<Engine>, PathBuf, Duration, CheckpointOptions),
    Begun(PendingCheckpoint, Instant),
}

impl FinalCheckpoint {
    pub fn has_begun(&self) -> bool {
        matches!(self, FinalCheckpoint::Begun(..))
    }
}

/// A final checkpoint that will be taken if the process is told to end. Dropping this disarms nothing.
#[derive(Clone)]
pub struct ArmedCheckpoint {
    engine: Weak<Engine>,
    scope: Arc<ScopeState>,
    id: u64,
}

impl ArmedCheckpoint {
    /// Calls it off, or waits for it if it is due already. One that was armed in its place is left alone.
    pub fn disarm(&self) {
        if let Some(engine) = self.engine.upgrade() {
            engine.await_finals_unless_embedded(&self.scope.prefix);
        }
        let mut last = self.scope.final_checkpoint.lock();
        if matches!(*last, FinalCheckpoint::Armed(id, ..) if id == self.id) {
            let disarmed = std::mem::take(&mut *last);
            // Its options may hold the application's objects, whose drops must not run under the lock.
            drop(last);
            drop(disarmed);
        }
    }
}

impl fmt::Debug for ArmedCheckpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ArmedCheckpoint").finish_non_exhaustive()
    }
}

impl ScopeState {
    /// Starts the final checkpoint, if one is armed.
    fn begin_final(self: &Arc<Self>, timetable: &Timetable) {
        let mut last = self.final_checkpoint.lock();
        let FinalCheckpoint::Armed(_, engine, directory, limit, options) = &*last else { return };
        let (engine, scope, directory) = (engine.clone(), self.clone(), directory.clone());
        let (deadline, mut options) = (Instant::now() + LONGEST.min(*limit), options.clone());
        (options.control.deadline, options.requester) = (Some(deadline), Requester::Termination);
        self.timers.lock().iter().for_each(|timer| timer.stop());
        let pending = PendingCheckpoint::new();
        let save = completing(&pending, move || {
            let engine = engine.upgrade().ok_or_else(|| err!(InvalidState, "the runtime is closed"))?;
            // A little short of the deadline, so that the error names who held it up.
            options
                .control
                .timeout
                .get_or_insert(deadline.saturating_duration_since(Instant::now()).mul_f64(0.95));
            engine.checkpoint_scope(&scope, &directory, &options)
        });
        if let Err(error) = timetable.add(Instant::now(), save) {
            pending.complete(Err(error));
        }
        *last = FinalCheckpoint::Begun(pending, deadline);
    }

    /// Waits for a final checkpoint that has begun, but no longer than its deadline even if a disk hangs.
    fn await_final(&self) -> Option<Result<CheckpointResult>> {
        let (pending, deadline) = match &*self.final_checkpoint.lock() {
            FinalCheckpoint::Begun(pending, deadline) => (pending.clone(), *deadline),
            _ => return None,
        };
        let late = || Err(err!(Checkpoint, "the final checkpoint missed its deadline"));
        Some(pending.wait_until(deadline).unwrap_or_else(late))
    }
}

impl Engine {
    /// Has [`Engine::terminate`] take a final checkpoint of a scope, in place of one asked for earlier.
    pub fn arm_final(
        self: &Arc<Self>,
        prefix: &str,
        directory: &Path,
        limit: Duration,
        options: &CheckpointOptions,
    ) -> Result<ArmedCheckpoint> {
        let scope = self.scope(prefix)?;
        self.check_directory(&scope, directory, options)?;
        self.arm(&scope, directory, limit, options)
    }

    fn arm(
        self: &Arc<Self>,
        scope: &Arc<ScopeState>,
        directory: &Path,
        limit: Duration,
        options: &CheckpointOptions,
    ) -> Result<ArmedCheckpoint> {
        ensure!(!limit.is_zero(), InvalidArgument, "the time for a final checkpoint must be above zero");
        options.validate()?;
        let mut last = scope.final_checkpoint.lock();
        ensure!(!last.has_begun(), InvalidState, "this scope's final checkpoint has been asked for already");
        self.watch_removals();
        let (id, engine) = (fresh_id(), Arc::downgrade(self));
        *last = FinalCheckpoint::Armed(id, engine.clone(), directory.to_owned(), limit, options.clone());
        Ok(ArmedCheckpoint { engine, scope: scope.clone(), id })
    }

    /// From now on, closing a named buffer goes through [`Engine::before_removal`].
    pub(super) fn watch_removals(self: &Arc<Self>) {
        let engine = Arc::downgrade(self);
        self.memory
            .shared
            .names
            .watch(move |name| engine.upgrade().into_iter().for_each(|it| it.before_removal(name)));
    }

    /// Comes before a buffer, state or scope of this full name goes. A final checkpoint that is due goes first,
    /// and periodic ones hold back in case the rest is about to follow.
    pub fn before_removal(&self, name: &str) {
        self.await_finals_unless_embedded(name);
        for (_, scope) in self.scopes.lock().above(name) {
            *scope.shrunk.lock() = Some(Instant::now());
        }
    }

    /// A Java thread has waited for them in Java before it makes the call.
    fn await_finals_unless_embedded(&self, prefix: &str) {
        if !Caller::current().embedded {
            self.await_finals(prefix);
        }
    }

    pub fn final_checkpoint(
        self: &Arc<Self>,
        prefix: &str,
        directory: &Path,
        limit: Duration,
        options: &CheckpointOptions,
    ) -> Result<CheckpointResult> {
        let (_paused, scope) = (self.arrive()?, self.scope(prefix)?);
        self.arm(&scope, directory, limit, options)?;
        scope.begin_final(&self.timetable);
        scope.await_final().expect("it has just begun")
    }

    /// Starts every final checkpoint that is armed under `prefix`.
    pub fn terminate(&self, prefix: &str) {
        self.scopes_under(prefix).iter().for_each(|scope| scope.begin_final(&self.timetable));
    }

    /// Waits for the final checkpoints that cover anything under `prefix`, starting them if SIGTERM has come.
    /// Returns their failures.
    pub fn await_finals(&self, prefix: &str) -> Vec<Error> {
        if TERMINATING.load(SeqCst) {
            self.terminate("");
        }
        let mut scopes: Vec<_> = self.scopes.lock().related(prefix).map(|(_, scope)| scope.clone()).collect();
        scopes.retain(|scope| scope.final_checkpoint.lock().has_begun());
        if scopes.is_empty() {
            return Vec::new();
        }
        // This fails inside a callback, which would be waiting for itself.
        let Ok(_paused) = self.arrive() else { return Vec::new() };
        scopes.iter().filter_map(|scope| scope.await_final()?.err()).collect()
    }

    /// As the process ends: waits for the asynchronous checkpoints, and returns the losses. The wait is a little
    /// shorter than the cut timeout, whose default is Kubernetes' grace period, so that the report comes before
    /// SIGKILL.
    pub fn await_writes(&self) -> Vec<Error> {
        let limit = LONGEST.min(self.timeout(&OperationControl::default())) * 5 / 6;
        let (deadline, mut writes) = (Instant::now() + limit, self.writes.lock().clone());
        writes.retain(|(pending, _)| !pending.is_done());
        let loss = |(pending, directory): (PendingCheckpoint, PathBuf)| {
            let late = || {
                Err(err!(Checkpoint, "it was still being written {limit:?} after the process began to end"))
            };
            let error = pending.wait_until(deadline).unwrap_or_else(late).err()?;
            Some(error.during(format_args!("a checkpoint to {directory:?} is lost")))
        };
        writes.into_iter().filter_map(loss).collect()
    }

    /// On SIGTERM, takes this runtime's final checkpoints and then ends the process as the signal would have.
    pub fn watch_for_sigterm(self: &Arc<Self>) -> Result<()> {
        static WATCHED: Mutex<Option<Vec<Weak<Engine>>>> = Mutex::new(None);
        let mut watched = WATCHED.lock();
        if watched.is_none() {
            let failed = |cause| err!(Driver, "cannot watch for SIGTERM: {cause}");
            let mut signals = signal_hook::iterator::Signals::new([SIGTERM]).map_err(failed)?;
            signal_hook::flag::register(SIGTERM, TERMINATING.clone()).map_err(failed)?;
            let watch = move || {
                signals.forever().next();
                let engines: Vec<_> = WATCHED.lock().iter().flatten().filter_map(Weak::upgrade).collect();
                engines.iter().for_each(|engine| engine.terminate(""));
                engines
                    .iter()
                    .flat_map(|engine| engine.await_writes())
                    .for_each(|loss| log::error!("{loss}"));
                engines.iter().for_each(|engine| _ = engine.await_finals(""));
                let _ = signal_hook::low_level::emulate_default_handler(SIGTERM);
                // The first process of a container is not ended by its own signals.
                signal_hook::low_level::exit(128 + SIGTERM);
            };
            std::thread::Builder::new().name("ctxpool-sigterm".into()).spawn(watch).map_err(failed)?;
        }
        let (engines, own) = (watched.get_or_insert_default(), Arc::downgrade(self));
        engines.retain(|engine| engine.strong_count() > 0 && !engine.ptr_eq(&own));
        engines.push(own);
        Ok(())
    }
}

/// Set by the signal handler itself, so that a close which races the watching thread still waits.
static TERMINATING: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);
