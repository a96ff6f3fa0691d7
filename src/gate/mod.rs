//! The gate, which every driver call and every lease passes, and which a checkpoint shuts to hold them still.
//!
//! # Note: the cut
//!
//! Checkpoint, restore and suspend each need a moment at which nobody is halfway through something in their scope.
//! Cuts of related scopes queue, and those of unrelated scopes run at once. A cut ignores every lease and call that
//! cannot [`Touch`] its scope, and deals with the rest in three phases.
//!
//! 1. *Draining.* New leases are held, unless their owner already has one. Calls still pass, whoever makes
//!    them, because an open lease may be waiting on any thread. The phase ends when every lease is closed
//!    or belongs to a caller that is itself asking for a cut. A lease belongs to whoever last used it.
//! 2. *Closing.* New calls are held too, and those in flight finish, with the calls that they make.
//! 3. *Held.* Only callbacks pass. That includes other cuts' callbacks, or two could wait for each other, but
//!    those wait before they write a buffer of this scope.
//!
//! A suspended gate holds everyone, between cuts as well.
//!
//! # Note: lock order
//!
//! A [`Pass`] comes first. Then: a context, buffers' submit locks by address, name creation, the planner, a heap's
//! core, a heap's lanes, the names, a buffer's state, a region's state, a stream's fence. A pool's table comes
//! before its stripes, and both before a heap's lanes. The gate's own lock is last, and is never held over a hook.

mod admission;
mod callback;
mod caller;
mod cut;
mod fairness;
mod hooks;
mod locks;
#[cfg(test)]
mod model;
mod touch;

use std::cell::Cell;
use std::collections::HashMap;
use std::marker::PhantomData;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Weak};
use std::time::Duration;

use crossbeam_utils::CachePadded;
use smallvec::SmallVec;

pub(crate) use admission::Admission;
pub(crate) use caller::{Caller, fresh_id};
pub(crate) use cut::{Cut, Paused, Reach};
pub(crate) use hooks::{Backoff, Embedder, Holding, LeaseSource};
pub(crate) use locks::{ScopeLock, ScopeLocks, time_left};
pub(crate) use touch::Touch;

use crate::backend::{Driver, Poison};
use crate::error::{Detail, Error, ErrorKind, Result, ensure, err};
use crate::prefix::PrefixMap;
use crate::sync::{BriefLock, Mutex, Signal};
use cut::{ActiveCut, CutPhase};
use fairness::Fairness;

const STRIPES: usize = 64;

thread_local! {
    /// The passes that this thread holds. Above 0 in application code only inside an interop block.
    static DEPTH: Cell<u32> = const { Cell::new(0) };
}

pub(crate) struct Gate {
    /// Set while there is a cut or a suspension, or once closed. While it is clear, callers pass without locking
    /// `state`.
    shut: AtomicBool,
    calls: [CachePadded<BriefLock<Calls>>; STRIPES],
    state: Mutex<State>,
    queue: ScopeLocks,
    /// Raised when someone who was held may pass, and when a call ends after the close.
    changed: Signal,
    sources: Mutex<Vec<Weak<dyn LeaseSource>>>,
    driver: Arc<dyn Driver>,
    embedder: Arc<dyn Embedder>,
}

#[derive(Default)]
struct Calls {
    /// The calls in flight, each with its serial number in this stripe.
    in_flight: SmallVec<[(u64, Touch); 2]>,
    made: u64,
}

#[derive(Default)]
struct State {
    cuts: PrefixMap<ActiveCut>,
    fairness: Fairness,
    /// The callers whose leases count as paused, and how many times over.
    paused: HashMap<u64, usize>,
    /// The callers that are running a callback, and the scope of the operation that called it.
    callbacks: Vec<(u64, Arc<str>)>,
    suspended: bool,
    /// Told when someone is held by a suspension.
    on_demand: Option<Arc<dyn Fn() + Send + Sync>>,
    /// How often a callback was refused the device by a suspension that ends on demand. A checkpoint that sees this
    /// change resumes the runtime and tries again.
    unmet_demands: u64,
    closed: bool,
    /// Closed, and nothing is in flight any more.
    ended: bool,
}

/// The right to call the driver, until dropped.
pub(crate) struct Pass<'a> {
    gate: &'a Gate,
    calls: &'a BriefLock<Calls>,
    number: u64,
    on_this_thread: PhantomData<*const ()>,
}

impl Drop for Pass<'_> {
    #[inline]
    fn drop(&mut self) {
        DEPTH.set(DEPTH.get() - 1);
        let mut calls = self.calls.lock();
        let at = calls.in_flight.iter().rposition(|(number, _)| *number == self.number);
        let (_, touch) = calls.in_flight.swap_remove(at.expect("a pass is listed until it is dropped"));
        drop(calls);
        self.gate.made_progress(&touch);
    }
}

impl Gate {
    pub fn new(driver: Arc<dyn Driver>, embedder: Arc<dyn Embedder>) -> Arc<Gate> {
        Arc::new(Gate {
            shut: AtomicBool::new(false),
            calls: std::array::from_fn(|_| CachePadded::default()),
            state: Mutex::default(),
            queue: ScopeLocks::default(),
            changed: Signal::default(),
            sources: Mutex::default(),
            driver,
            embedder,
        })
    }

    pub fn embedder(&self) -> &dyn Embedder {
        &*self.embedder
    }

    #[inline]
    pub fn poison(&self) -> &Poison {
        self.driver.poison()
    }

    pub fn add_lease_source(&self, source: Weak<dyn LeaseSource>) {
        let mut sources = self.sources.lock();
        sources.retain(|source| source.strong_count() > 0);
        sources.push(source);
    }

    /// Whether everyone passes.
    #[inline]
    pub fn is_open(&self) -> bool {
        !self.shut.load(SeqCst)
    }

    pub fn is_suspended(&self) -> bool {
        self.state.lock().suspended
    }

    #[cfg(feature = "grpc")]
    pub fn is_cutting(&self) -> bool {
        !self.state.lock().cuts.is_empty()
    }

    pub fn check_not_closed(&self) -> Result<()> {
        if self.is_open() { Ok(()) } else { self.state.lock().check_not_closed() }
    }

    /// Lets a call on `device` through, waiting if it must. An embedded caller gets `WouldBlock` instead.
    #[inline]
    pub fn enter(&self, device: usize, touch: Touch) -> Result<Pass<'_>> {
        let caller = Caller::current();
        self.driver.poison().check(device)?;
        self.pass(caller, touch, || self.is_open()).or_else(|touch| self.enter_shut(caller, device, touch))
    }

    /// A pass for background work, if one can be had at once. Never wakes a suspended runtime.
    ///
    /// It is granted even while the gate is closing, because an interop block that the close is waiting for may need
    /// background work to complete a future.
    pub fn try_enter(&self) -> Option<Pass<'_>> {
        let caller = Caller::current();
        self.pass(caller, Touch::Driver, || self.is_open()).ok().or_else(|| {
            let state = self.state.lock();
            let free =
                !state.ended && !state.suspended && state.phase(&Touch::Driver) < Some(CutPhase::Closing);
            self.pass(caller, Touch::Driver, || free).ok()
        })
    }

    #[cold]
    fn enter_shut(&self, caller: Caller, device: usize, mut touch: Touch) -> Result<Pass<'_>> {
        loop {
            let seen = self.changed.seen();
            let mut state = self.state.lock();
            state.check_not_closed()?;
            self.driver.poison().check(device)?;
            state.check_may_await_resume(caller.id)?;
            let passes = !state.suspended
                && match state.phase(&touch) {
                    None | Some(CutPhase::Draining) => true,
                    Some(CutPhase::Closing) if Gate::is_inside_call() => true,
                    Some(_) => state.is_in_callback(caller.id),
                };
            touch = match self.pass(caller, touch, || passes) {
                Ok(pass) => return Ok(pass),
                Err(touch) => touch,
            };
            state.refuse(&touch);
            drop(state);
            self.demand();
            if caller.embedded {
                return Err(would_block());
            }
            self.changed.wait(seen, Duration::MAX);
        }
    }

    /// `passes` is asked under the lock that a cut's search takes, so either that search sees this call, or this
    /// call sees the cut.
    #[inline]
    fn pass(&self, caller: Caller, touch: Touch, passes: impl FnOnce() -> bool) -> Result<Pass<'_>, Touch> {
        let stripe = &*self.calls[caller.id as usize % STRIPES];
        let mut calls = stripe.lock();
        if !passes() {
            return Err(touch);
        }
        calls.made += 1;
        let number = calls.made;
        calls.in_flight.push((number, touch));
        DEPTH.set(DEPTH.get() + 1);
        Ok(Pass { gate: self, calls: stripe, number, on_this_thread: PhantomData })
    }

    /// Whether this thread is inside a call, which application code is only in an interop block.
    pub fn is_inside_call() -> bool {
        DEPTH.get() > 0
    }

    /// Tells the cuts that may be waiting for it that a lease or call has ended.
    #[inline]
    pub fn made_progress(&self, touch: &Touch) {
        if !self.is_open() {
            let state = self.state.lock();
            state
                .cuts_over(touch)
                .filter(|cut| cut.phase != CutPhase::Held)
                .for_each(|cut| cut.progress.raise());
            if state.closed {
                self.changed.raise();
            }
        }
    }

    /// Changes when a callback is refused the device by a suspension that ends on demand.
    pub fn unmet_demands(&self) -> u64 {
        self.state.lock().unmet_demands
    }

    /// Says that someone is waiting for the device, which may end a suspension.
    pub fn demand(&self) {
        if self.is_open() {
            return;
        }
        let state = self.state.lock();
        let demand = state.on_demand.clone().filter(|_| state.suspended);
        drop(state);
        if let Some(demand) = demand {
            demand();
        }
    }

    pub fn open_leases(&self) -> Vec<Holding> {
        let mut leases = Vec::new();
        self.sources().iter().for_each(|source| source.open_leases(&mut leases));
        leases
    }

    /// Has the contexts that are in no call give up their scratch memory.
    pub fn release_scratch(&self) {
        self.sources().iter().for_each(|source| source.release_scratch());
    }

    /// A number that changes with every call and lease, or `None` while a call or lease is open.
    pub fn activity(&self) -> Option<u64> {
        self.activity_so_far().filter(|_| self.open_leases().is_empty())
    }

    /// The same number, even while leases are open.
    pub fn activity_so_far(&self) -> Option<u64> {
        let idle = !self.in_flight(|_| true);
        let leases: u64 = self.sources().iter().map(|source| source.leases_granted()).sum();
        idle.then(|| leases + self.calls.iter().map(|calls| calls.lock().made).sum::<u64>())
    }

    fn in_flight(&self, counts: impl Fn(&Touch) -> bool) -> bool {
        self.calls.iter().any(|calls| calls.lock().in_flight.iter().any(|(_, touch)| counts(touch)))
    }

    fn sources(&self) -> Vec<Arc<dyn LeaseSource>> {
        self.sources.lock().iter().filter_map(Weak::upgrade).collect()
    }

    fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state.lock();
        let outcome = change(&mut state);
        self.shut.store(state.closed || state.suspended || !state.cuts.is_empty(), SeqCst);
        outcome
    }

    /// Has everyone who is held, here, in a pool or in the embedder, look again. Called with no lock held.
    pub fn wake(&self) {
        self.sources().iter().for_each(|source| source.gate_changed());
        self.wake_callers();
    }

    /// Ends the wait of those who were told `WouldBlock`.
    pub fn wake_callers(&self) {
        self.changed.raise();
        self.embedder.gate_changed();
    }

    /// What [`Gate::wake_callers`] raises, for a caller that is not embedded to wait on.
    pub fn changes(&self) -> &Signal {
        &self.changed
    }

    /// Refuses everyone from now on, and waits for the calls and the cuts in flight.
    pub fn close(&self) {
        self.change(|state| {
            state.closed = true;
            state.cuts.values().for_each(|cut| cut.progress.raise());
        });
        self.wake();
        loop {
            let seen = self.changed.seen();
            let mut state = self.state.lock();
            state.ended = state.cuts.is_empty() && !self.in_flight(|_| true);
            if state.ended {
                return;
            }
            drop(state);
            self.changed.wait(seen, Duration::MAX);
        }
    }
}

impl State {
    fn cuts_over<'a>(&'a self, touch: &'a Touch) -> impl Iterator<Item = &'a ActiveCut> {
        let process = self.cuts.get("").filter(|cut| *touch == Touch::Driver && cut.stops_driver);
        touch.among(&self.cuts).map(|(_, cut)| cut).chain(process)
    }

    /// The furthest that a cut over such work has got.
    fn phase(&self, touch: &Touch) -> Option<CutPhase> {
        self.cuts_over(touch).map(|cut| cut.phase).max()
    }

    /// Notes that such work was held, if it reaches beyond the scope of a cut that holds it. See [`fairness`].
    fn refuse(&mut self, touch: &Touch) {
        if touch.among(&self.cuts).any(|(prefix, _)| !touch.is_within(prefix)) {
            self.fairness.refuse();
        }
    }

    fn is_in_callback(&self, caller: u64) -> bool {
        self.callbacks.iter().any(|(other, _)| *other == caller)
    }

    fn check_may_await_resume(&mut self, caller: u64) -> Result<()> {
        let refused = self.suspended && self.is_in_callback(caller);
        self.unmet_demands += u64::from(refused && self.on_demand.is_some());
        ensure!(!refused, InvalidState, "a callback cannot use the device while it is suspended");
        Ok(())
    }

    fn check_not_closed(&self) -> Result<()> {
        if self.closed { Err(err!(InvalidState, "the runtime is closed")) } else { Ok(()) }
    }
}

/// What an embedded caller gets in place of a wait. [`Embedder::gate_changed`] ends it.
pub(crate) fn would_block() -> Error {
    Error::detailed(ErrorKind::InvalidState, "the call has to wait", Detail::WouldBlock)
}

/// The model checker runs all its threads on one real thread, so each has to save its thread-locals across a switch.
#[cfg(test)]
pub(crate) fn keeping_thread_locals(switch: impl FnOnce()) {
    let depth = DEPTH.replace(0);
    Caller { id: 0, embedded: false }.run(switch);
    DEPTH.set(depth);
}
