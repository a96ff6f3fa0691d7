//! Futures for device work, completed by one thread that polls events.
//!
//! A host function on the stream would be quicker, but never runs after a sticky error, and its future would
//! hang. A poll returns that error.

use std::fmt;
use std::future::Future;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::thread::ThreadId;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::Event;
use crate::error::{Result, err};
use crate::gate::Gate;

const SHORTEST_NAP: Duration = Duration::from_micros(20);
const LONGEST_NAP: Duration = Duration::from_micros(500);
/// Between those two, a nap adds at most one part in this many to the time of the newest work.
const NAP_DIVISOR: u32 = 128;
/// The polling thread ends after this long with nothing to watch.
const LINGER: Duration = Duration::from_secs(1);

/// Device work that will finish, or fail. Await it, or [`wait`](Completion::wait); dropping it stops nothing.
pub struct Completion(Arc<Outcome>);

#[derive(Default)]
struct Outcome {
    state: Mutex<State>,
    done: Condvar,
}

#[derive(Default)]
struct State {
    result: Option<Result<()>>,
    waker: Option<Waker>,
    then: Option<Box<dyn FnOnce(Result<()>) + Send>>,
}

impl Completion {
    /// Whether the work has finished or failed.
    pub fn is_done(&self) -> bool {
        self.0.state.lock().result.is_some()
    }

    /// Blocks until the work has finished.
    pub fn wait(self) -> Result<()> {
        let mut state = self.0.state.lock();
        loop {
            match &state.result {
                Some(result) => return result.clone(),
                None => self.0.done.wait(&mut state),
            }
        }
    }

    /// One that ends when the returned function is called, which must not be under a lock.
    pub(crate) fn pending() -> (Completion, impl FnOnce(Result<()>) + Send + use<>) {
        let outcome = Arc::<Outcome>::default();
        (Completion(outcome.clone()), move |result| outcome.set(result))
    }

    /// Has `then` called with the result, here or on the polling thread. It must not block.
    pub(crate) fn then(self, then: impl FnOnce(Result<()>) + Send + 'static) {
        let mut state = self.0.state.lock();
        match state.result.clone() {
            Some(result) => MutexGuard::unlocked(&mut state, || then(result)),
            None => state.then = Some(Box::new(then)),
        }
    }
}

impl Future for Completion {
    type Output = Result<()>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<()>> {
        let mut state = self.0.state.lock();
        state.waker = Some(context.waker().clone());
        state.result.clone().map_or(Poll::Pending, Poll::Ready)
    }
}

impl fmt::Debug for Completion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Completion").field("done", &self.is_done()).finish()
    }
}

impl Outcome {
    fn set(&self, result: Result<()>) {
        let mut state = self.state.lock();
        state.result = Some(result.clone());
        let (waker, then) = (state.waker.take(), state.then.take());
        drop(state);
        self.done.notify_all();
        waker.into_iter().for_each(Waker::wake);
        then.into_iter().for_each(|then| then(result.clone()));
    }
}

pub(crate) struct Poller {
    gate: Arc<Gate>,
    inbox: Mutex<Inbox>,
    arrived: Condvar,
}

#[derive(Default)]
struct Inbox {
    new: Vec<(Vec<Event>, Arc<Outcome>)>,
    running: Option<ThreadId>,
    closed: bool,
}

impl Poller {
    pub fn new(gate: Arc<Gate>) -> Arc<Poller> {
        Arc::new(Poller { gate, inbox: Mutex::default(), arrived: Condvar::new() })
    }

    pub fn watch(self: &Arc<Self>, events: Vec<Event>) -> Result<Completion> {
        let mut inbox = self.inbox.lock();
        if inbox.running.is_none() {
            let poller = self.clone();
            let thread = std::thread::Builder::new().name("ctxpool-poll".into()).spawn(move || poller.run());
            let thread = thread
                .map_err(|cause| err!(Driver, "cannot start a thread to watch device work: {cause}"))?;
            inbox.running = Some(thread.thread().id());
        }
        let outcome = Arc::<Outcome>::default();
        inbox.new.push((events, outcome.clone()));
        self.arrived.notify_one();
        Ok(Completion(outcome))
    }

    /// Completes every future, failing those whose work has not finished. Called after the devices have been
    /// drained.
    pub fn close(&self) {
        let mut inbox = self.inbox.lock();
        inbox.closed = true;
        self.arrived.notify_one();
        // A waker that the polling thread calls may be what closes the runtime.
        let me = std::thread::current().id();
        self.arrived.wait_while(&mut inbox, |inbox| inbox.running.is_some_and(|thread| thread != me));
    }

    fn run(&self) {
        let (mut watched, mut newest) = (Vec::new(), Instant::now());
        loop {
            let mut inbox = self.inbox.lock();
            if inbox.new.is_empty() && !inbox.closed {
                let nap = (newest.elapsed() / NAP_DIVISOR).clamp(SHORTEST_NAP, LONGEST_NAP);
                self.arrived.wait_for(&mut inbox, if watched.is_empty() { LINGER } else { nap });
            }
            if !inbox.new.is_empty() {
                newest = Instant::now();
            }
            watched.append(&mut inbox.new);
            if watched.is_empty() {
                inbox.running = None;
                self.arrived.notify_one();
                return;
            }
            let closed = inbox.closed;
            drop(inbox);

            // Without a pass the driver is out of bounds, but whoever shut the gate drains the device.
            let pass = self.gate.try_enter();
            let check = |event: &Event| if pass.is_some() { event.poll() } else { Ok(event.is_finished()) };
            let mut done = Vec::new();
            watched.retain(|(events, outcome)| {
                let result = match events.iter().map(check).find(|finished| !matches!(finished, Ok(true))) {
                    None => Ok(()),
                    Some(Err(error)) => Err(error),
                    Some(_) if closed => {
                        Err(err!(InvalidState, "the runtime was closed before the work finished"))
                    }
                    Some(_) => return true,
                };
                done.push((outcome.clone(), result));
                false
            });
            drop(pass);
            done.into_iter().for_each(|(outcome, result)| outcome.set(result));
        }
    }
}
