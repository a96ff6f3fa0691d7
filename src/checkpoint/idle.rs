//! Suspending a runtime that is idle.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use super::engine::Engine;
use super::{SuspendLevel, SuspendOptions};
use crate::error::{ErrorKind, Result, ensure, err};

/// A thread that looks again and again until it is stopped.
#[derive(Default)]
pub(super) struct IdleTimer {
    stopped: Mutex<bool>,
    woken: Condvar,
}

impl IdleTimer {
    /// Calls `tick` after each `delay`, for as long as it says to go on and the engine lives.
    fn start(
        self: &Arc<Self>,
        engine: &Arc<Engine>,
        delay: Duration,
        mut tick: impl FnMut(&Arc<Engine>) -> bool + Send + 'static,
    ) -> Result<()> {
        let (timer, engine) = (self.clone(), Arc::downgrade(engine));
        let run = move || while timer.sleep(delay) && engine.upgrade().is_some_and(|engine| tick(&engine)) {};
        let thread = std::thread::Builder::new().name("ctxpool-idle".into()).spawn(run);
        thread.map(drop).map_err(|cause| err!(Driver, "cannot start a thread to watch for idleness: {cause}"))
    }

    /// Returns false once stopped.
    fn sleep(&self, delay: Duration) -> bool {
        let mut stopped = self.stopped.lock();
        self.woken.wait_while_for(&mut stopped, |stopped| !*stopped, delay);
        !*stopped
    }

    pub fn stop(&self) {
        *self.stopped.lock() = true;
        self.woken.notify_all();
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
        let tick = move |engine: &Arc<Engine>| {
            let gate = engine.gate().clone();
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
        let timer = Arc::<IdleTimer>::default();
        self.idle.lock().replace(timer.clone()).into_iter().for_each(|earlier| earlier.stop());
        self.check_open()?;
        timer.start(self, (idle / 8).clamp(Duration::from_millis(1), Duration::from_secs(1)), tick)
    }
}
