//! Who may work now.
//!
//! # Note: the cut
//!
//! Checkpoint, restore and suspend each need a moment at which nobody is halfway through something. They
//! queue for it, and take it in two phases.
//!
//! 1. *Draining.* New leases are held, unless their owner already has one. Calls still pass, whoever makes
//!    them, because an open lease may be waiting on any thread. The phase ends when every lease is closed
//!    or belongs to a caller that is itself asking for a cut. A lease belongs to whoever last used it.
//! 2. *Held.* New calls are held too, and those in flight finish. Only callbacks pass.
//!
//! A cut of one scope ignores leases and calls that name an unrelated scope. A suspended gate holds
//! everyone, between cuts as well.
//!
//! # Note: lock order
//!
//! A [`Pass`] comes first. Then: a context's queue, buffers' turns by address, name creation, a heap's core,
//! a heap's lanes, a buffer's state, a stream's fence. A pool's table comes before its stripes, and both before
//! a heap's lanes. The gate's own lock is last, and is never held over a hook.

mod caller;
mod cut;
mod hooks;

use std::cell::Cell;
use std::collections::VecDeque;
use std::marker::PhantomData;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use crossbeam_utils::CachePadded;
use parking_lot::{Condvar, Mutex};

pub(crate) use caller::{Caller, fresh_id};
pub(crate) use cut::{Cut, Paused, Reach};
pub(crate) use hooks::{Embedder, Holding, LeaseSource};

use crate::backend::{Driver, Poison};
use crate::error::{Detail, Error, ErrorKind, Result, ensure, err};

const STRIPES: usize = 64;
/// Bits of `Gate::word`. The rest counts changes.
const SHUT: u64 = 1;
const BANK: u64 = 2;
const CHANGE: u64 = 4;
/// A stripe counts calls in flight in its low half, and calls ever made in its high half.
const ENTER: u64 = (1 << 32) + 1;
/// Poisoning cannot take the gate's lock to wake its waiters, so they also look this often.
const RECHECK: Duration = Duration::from_millis(50);

thread_local! {
    /// The passes that this thread holds. Above 0 in application code only inside an interop block.
    static DEPTH: Cell<u32> = const { Cell::new(0) };
}

/// What a call may read or change, which decides the cuts that hold it.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Touch<'a> {
    /// Named buffers whose names start with this. The empty prefix is all of them.
    Names(&'a str),
    /// The driver but no named buffer, so only suspension holds it.
    Driver,
}

pub(crate) struct Gate {
    word: AtomicU64,
    /// Calls in flight. A cut swaps banks and waits for the old one, so later calls cannot starve it.
    banks: [[CachePadded<AtomicU64>; STRIPES]; 2],
    state: Mutex<State>,
    changed: Condvar,
    /// Signalled when a lease or call ends while the gate is shut.
    progress: Condvar,
    sources: Mutex<Vec<Weak<dyn LeaseSource>>>,
    driver: Arc<dyn Driver>,
    embedder: Arc<dyn Embedder>,
}

#[derive(Default)]
struct State {
    /// Tickets and callers that want a cut. The first has the turn.
    cutters: VecDeque<(u64, u64)>,
    /// Callers whose leases count as paused though they are not in that queue.
    paused: Vec<u64>,
    cut: Option<(Reach, Phase)>,
    /// Callers that are running a callback.
    callbacks: Vec<u64>,
    /// When the callback that saves or restores state now, of which there is one at most, counts as stuck.
    stuck_at: Option<Instant>,
    suspended: bool,
    /// Told when someone is held by a suspension.
    on_demand: Option<Arc<dyn Fn() + Send + Sync>>,
    /// How often a callback has been refused by a suspension that anyone else would have ended.
    unmet_demands: u64,
    closed: bool,
    /// Closed, and nothing is in flight any more.
    ended: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Draining,
    Held,
}

/// The right to call the driver, until dropped.
pub(crate) struct Pass<'a> {
    gate: &'a Gate,
    count: &'a AtomicU64,
    on_this_thread: PhantomData<*const ()>,
}

impl Drop for Pass<'_> {
    #[inline]
    fn drop(&mut self) {
        DEPTH.set(DEPTH.get() - 1);
        self.count.fetch_sub(1, SeqCst);
        self.gate.made_progress();
    }
}

/// Whom the gate lets have a new lease. Holds only while [`Gate::still`] says so.
pub(crate) struct Admission {
    word: u64,
    suspended: bool,
    /// A cut, and the owners and callers that pass it.
    cut: Option<(Reach, Vec<u64>)>,
}

impl Admission {
    /// `ids` are the owner and the callers on whose behalf it asks.
    pub fn admits(&self, ids: &[u64], scope: Option<&str>) -> bool {
        let passes = |(reach, passing): &(Reach, Vec<u64>)| {
            !reach.covers(Touch::Names(scope.unwrap_or(""))) || ids.iter().any(|id| passing.contains(id))
        };
        !self.suspended && self.cut.as_ref().is_none_or(passes)
    }

    /// Why some are held, if any are.
    pub fn obstacle(&self) -> Option<&'static str> {
        if self.suspended {
            Some("the runtime is suspended")
        } else {
            self.cut.as_ref().map(|_| "a checkpoint, restore or suspend is holding new leases")
        }
    }
}

impl Gate {
    pub fn new(driver: Arc<dyn Driver>, embedder: Arc<dyn Embedder>) -> Arc<Gate> {
        Arc::new(Gate {
            word: AtomicU64::new(0),
            banks: std::array::from_fn(|_| std::array::from_fn(|_| CachePadded::default())),
            state: Mutex::default(),
            changed: Condvar::new(),
            progress: Condvar::new(),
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

    /// Whether everyone passes. A pool asks under the lock that [`LeaseSource::open_leases`] takes.
    #[inline]
    pub fn is_open(&self) -> bool {
        self.word.load(SeqCst) & SHUT == 0
    }

    pub fn is_suspended(&self) -> bool {
        self.state.lock().suspended
    }

    #[cfg(feature = "grpc")]
    pub fn is_cutting(&self) -> bool {
        self.state.lock().cut.is_some()
    }

    pub fn check_not_closed(&self) -> Result<()> {
        if self.is_open() { Ok(()) } else { self.state.lock().check_not_closed() }
    }

    /// Lets a call on `device` through, waiting if it must. An embedded caller gets `WouldBlock` instead.
    #[inline]
    pub fn enter(&self, device: usize, touch: Touch<'_>) -> Result<Pass<'_>> {
        let caller = Caller::current();
        self.driver.poison().check(device)?;
        match self.enter_open(caller) {
            Some(pass) => Ok(pass),
            None => self.enter_shut(caller, device, touch),
        }
    }

    /// A pass for background work, if one can be had at once. Never wakes a suspended runtime.
    ///
    /// It goes on while a close waits, since an interop block may be waiting for a future.
    pub fn try_enter(&self) -> Option<Pass<'_>> {
        let caller = Caller::current();
        self.enter_open(caller).or_else(|| {
            let state = self.state.lock();
            let free = !state.ended && !state.suspended && !state.holds(Touch::Driver);
            free.then(|| self.pass(self.word.load(SeqCst), caller))
        })
    }

    #[inline]
    fn enter_open(&self, caller: Caller) -> Option<Pass<'_>> {
        let word = self.word.load(SeqCst);
        if word & SHUT != 0 {
            return None;
        }
        // Either the cut sees this count, or this thread sees the cut's change to the word.
        let pass = self.pass(word, caller);
        (self.word.load(SeqCst) == word).then_some(pass)
    }

    #[cold]
    fn enter_shut(&self, caller: Caller, device: usize, touch: Touch<'_>) -> Result<Pass<'_>> {
        let mut state = self.state.lock();
        loop {
            state.check_not_closed()?;
            self.driver.poison().check(device)?;
            let in_callback = state.callbacks.contains(&caller.id);
            if state.suspended {
                state.check_may_await_resume(caller.id)?;
                if let Some(demand) = state.on_demand.clone() {
                    parking_lot::MutexGuard::unlocked(&mut state, &*demand);
                    if !state.suspended {
                        continue;
                    }
                }
            } else if in_callback || DEPTH.get() > 0 || !state.holds(touch) {
                return Ok(self.pass(self.word.load(SeqCst), caller));
            }
            if caller.embedded {
                return Err(would_block());
            }
            self.changed.wait_for(&mut state, RECHECK);
        }
    }

    #[inline]
    fn pass(&self, word: u64, caller: Caller) -> Pass<'_> {
        let count = &*self.banks[usize::from(word & BANK != 0)][caller.id as usize % STRIPES];
        count.fetch_add(ENTER, SeqCst);
        DEPTH.set(DEPTH.get() + 1);
        Pass { gate: self, count, on_this_thread: PhantomData }
    }

    /// Whether this thread is inside a call, which application code is only in an interop block.
    pub fn is_inside_call() -> bool {
        DEPTH.get() > 0
    }

    /// Tells a cut that is waiting that a lease or call has ended.
    #[inline]
    pub fn made_progress(&self) {
        if !self.is_open() {
            self.progress.notify_all();
        }
    }

    /// Whom to give new leases now. Called with no pool lock held.
    pub fn admission(&self) -> Result<Admission> {
        let word = self.word.load(SeqCst);
        if word & SHUT == 0 {
            return Ok(Admission { word, suspended: false, cut: None });
        }
        let state = self.state.lock();
        state.check_not_closed()?;
        let (word, suspended, cut) = (self.word.load(SeqCst), state.suspended, state.cut.clone());
        let mut passing = state.callbacks.clone();
        drop(state);
        if let Some((_, Phase::Draining)) = cut {
            for lease in self.open_leases() {
                passing.extend([lease.owner].into_iter().chain(lease.callers).filter(|&id| id != 0));
            }
        }
        Ok(Admission { word, suspended, cut: cut.map(|(reach, _)| (reach, passing)) })
    }

    /// Refuses a lease to a callback while suspended, since the resume would have to wait for the callback.
    pub fn check_may_await_lease(&self, caller: u64) -> Result<()> {
        if self.is_open() { Ok(()) } else { self.state.lock().check_may_await_resume(caller) }
    }

    /// Changes when a callback is refused the device by a suspension that ends on demand.
    pub fn unmet_demands(&self) -> u64 {
        self.state.lock().unmet_demands
    }

    /// Whether an admission is still the gate's word. Asked under the same lock as [`Gate::is_open`].
    pub fn still(&self, admission: &Admission) -> bool {
        self.word.load(SeqCst) == admission.word
    }

    /// Says that someone is waiting for a lease, which may end a suspension.
    pub fn demand(&self) {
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

    /// A number that changes with every call, or `None` while a call or lease is open.
    pub fn activity(&self) -> Option<u64> {
        let idle = !self.in_flight(0) && !self.in_flight(BANK) && self.open_leases().is_empty();
        idle.then(|| self.banks.iter().flatten().map(|count| count.load(SeqCst) >> 32).sum())
    }

    fn in_flight(&self, word: u64) -> bool {
        self.banks[usize::from(word & BANK != 0)].iter().any(|count| count.load(SeqCst) as u32 != 0)
    }

    fn sources(&self) -> Vec<Arc<dyn LeaseSource>> {
        self.sources.lock().iter().filter_map(Weak::upgrade).collect()
    }

    /// Changes the state, and has everyone who waits look again.
    fn change(&self, change: impl FnOnce(&mut State)) {
        let mut state = self.state.lock();
        change(&mut state);
        let shut = state.closed || state.suspended || state.cut.is_some();
        self.word.store(((self.word.load(SeqCst) & !SHUT) + CHANGE) | u64::from(shut), SeqCst);
        drop(state);
        self.wake();
    }

    /// Has everyone who waits, here, in a pool or in the embedder, look again. Called with no lock held.
    pub fn wake(&self) {
        self.changed.notify_all();
        self.sources().iter().for_each(|source| source.gate_changed());
        self.embedder.gate_changed();
    }

    /// Refuses everyone from now on, and waits for the calls and the cut in flight.
    pub fn close(&self) {
        self.change(|state| state.closed = true);
        let mut state = self.state.lock();
        while state.cut.is_some() || self.in_flight(0) || self.in_flight(BANK) {
            self.progress.wait_for(&mut state, cut::POLL);
        }
        state.ended = true;
    }
}

impl State {
    fn check_may_await_resume(&mut self, caller: u64) -> Result<()> {
        let refused = self.suspended && self.callbacks.contains(&caller);
        self.unmet_demands += u64::from(refused && self.on_demand.is_some());
        ensure!(!refused, InvalidState, "a callback cannot use the device while it is suspended");
        Ok(())
    }

    fn holds(&self, touch: Touch<'_>) -> bool {
        self.cut.as_ref().is_some_and(|(reach, phase)| *phase == Phase::Held && reach.covers(touch))
    }

    fn check_not_closed(&self) -> Result<()> {
        if self.closed { Err(err!(InvalidState, "the runtime is closed")) } else { Ok(()) }
    }
}

/// What an embedded caller gets in place of a wait. [`Embedder::gate_changed`] ends it.
pub(crate) fn would_block() -> Error {
    Error::detailed(ErrorKind::InvalidState, "the call has to wait", Detail::WouldBlock)
}
