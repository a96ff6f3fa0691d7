//! Runs the checkpoints that nobody is waiting to start, a few at a time.
//!
//! A thousand that fall due together finish sooner in turn than all at once. But one that is slow, waiting for a
//! lease or a disk, must not hold up the others, so only those that began lately count against the limit.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::error::{Result, err};
use crate::gate::fresh_id;

const AT_ONCE: usize = 16;
const LATELY: Duration = Duration::from_millis(100);
/// Each has a thread and a few open files.
const MOST: usize = 256;

type TimedJob = Box<dyn FnOnce() + Send>;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Appointment(Instant, u64);

#[derive(Clone, Default)]
pub(super) struct Timetable(Arc<(Mutex<State>, Condvar)>);

#[derive(Default)]
struct State {
    due: BTreeMap<Appointment, TimedJob>,
    /// When each of those that are running began, in order.
    running: Vec<Appointment>,
    has_dispatcher: bool,
}

impl Timetable {
    pub fn add(&self, when: Instant, job: impl FnOnce() + Send + 'static) -> Result<Appointment> {
        let (appointment, mut state) = (Appointment(when, fresh_id()), self.0.0.lock());
        if !state.has_dispatcher {
            let own = self.clone();
            let thread =
                std::thread::Builder::new().name("ctxpool-periodic".into()).spawn(move || own.dispatch());
            thread.map_err(|cause| err!(Driver, "cannot start a thread for checkpoints: {cause}"))?;
            state.has_dispatcher = true;
        }
        state.due.insert(appointment, Box::new(job));
        self.0.1.notify_one();
        Ok(appointment)
    }

    /// Does nothing if its job has begun.
    pub fn cancel(&self, appointment: Appointment) {
        let job = self.0.0.lock().due.remove(&appointment);
        self.0.1.notify_one();
        drop(job);
    }

    fn dispatch(&self) {
        let (state, changed) = &*self.0;
        let mut state = state.lock();
        while let Some(&Appointment(due, id)) = state.due.keys().next() {
            let free_at = state.running.len().checked_sub(AT_ONCE).map(|at| state.running[at].0 + LATELY);
            let start = free_at.map_or(due, |free_at| free_at.max(due));
            if state.running.len() >= MOST {
                changed.wait(&mut state);
            } else if start > Instant::now() {
                changed.wait_until(&mut state, start);
            } else if let Some((_, job)) = state.due.pop_first() {
                state.running.push(Appointment(Instant::now(), id));
                MutexGuard::unlocked(&mut state, || self.start(id, job));
            }
        }
        state.has_dispatcher = false;
    }

    fn start(&self, id: u64, job: TimedJob) {
        let (own, job) = (self.clone(), Arc::new(Mutex::new(Some(job))));
        let run = move || {
            let job = job.lock().take();
            job.into_iter().for_each(|job| _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(job)));
            own.0.0.lock().running.retain(|running| running.1 != id);
            own.0.1.notify_one();
        };
        if std::thread::Builder::new().name("ctxpool-save".into()).spawn(run.clone()).is_err() {
            run();
        }
    }
}
