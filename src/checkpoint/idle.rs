//! Suspending a runtime that is idle.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crossbeam_channel::RecvTimeoutError::Timeout;

use super::engine::Engine;
use super::{SuspendLevel, SuspendOptions};
use crate::error::{ErrorKind, Result, ensure, err};
use crate::gate::Gate;

/// A leaked lease keeps the runtime from being idle until a garbage collection, which a quiet JVM may never run.
#[derive(Default)]
struct LeakWatch {
    quiet: Option<(u64, Instant)>,
    collections: u32,
}

impl LeakWatch {
    /// Asks for a collection when a lease is open and nothing has happened for `patience`. Each doubles the wait for
    /// the next, so that a lease that is held on purpose costs few.
    fn look(&mut self, gate: &Gate, patience: Duration) {
        if gate.open_leases().is_empty() {
            *self = LeakWatch::default();
            return;
        }
        let activity = gate.activity_so_far();
        match self.quiet.filter(|&(calls, _)| Some(calls) == activity) {
            None => self.quiet = activity.map(|calls| (calls, Instant::now())),
            Some((_, since)) if since.elapsed() / 2u32.saturating_pow(self.collections) >= patience => {
                self.collections += 1;
                gate.embedder().collect();
            }
            Some(_) => {}
        }
    }
}

impl Engine {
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
        let mut leaks = LeakWatch::default();
        let mut tick = move |engine: &Arc<Engine>| {
            let gate = engine.gate().clone();
            leaks.look(&gate, idle.max(Duration::from_secs(1)));
            // With no device open too, since the GPU's work may all be another library's.
            let activity = gate.activity().filter(|_| !gate.is_suspended());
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
        let (running, stopped) = crossbeam_channel::bounded(0);
        *self.idle_watch.lock() = Some(running);
        let period = (idle / 8).clamp(Duration::from_millis(1), Duration::from_secs(1));
        let engine = Arc::downgrade(self);
        let watch = move || {
            while stopped.recv_timeout(period) == Err(Timeout) && engine.upgrade().is_some_and(|it| tick(&it))
            {
            }
        };
        let thread = std::thread::Builder::new().name("ctxpool-idle".into()).spawn(watch);
        thread.map(drop).map_err(|cause| err!(Driver, "cannot start a thread to watch for idleness: {cause}"))
    }
}
