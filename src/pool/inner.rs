//! A pool's record of who holds what, and the paths that need only one stripe.
//!
//! Nothing here blocks. A request that must wait gets a [`Ticket`] and a wake-up, and the waiting is done by
//! whoever asked: a parked Rust thread, a future, or the JVM.

use std::sync::atomic::{
    AtomicBool, AtomicU64, AtomicUsize,
    Ordering::{Relaxed, SeqCst},
};
use std::sync::{Arc, Weak};
use std::task::Waker;
use std::time::Duration;

use crossbeam_utils::CachePadded;

use super::options::MOST_PRIORITY;
use super::overtaking::FirstWaiter;
use super::stripe::{PoolEntry, STRIPES, Stripe, stripe_of};
use super::table::PoolTable;
use super::{AcquireOptions, Affinity, PoolOptions, Pools, Token};
use crate::context::DeviceContext;
use crate::error::{Error, Result, ensure, err};
use crate::gate::{Caller, Gate, Touch, fresh_id};
use crate::memory::{Device, Heap, ScopeSet, is_impatient, no_such_device};
use crate::sync::{BriefLock, BusyLock};

pub(crate) struct PoolInner {
    pub id: u64,
    pub(super) this: Weak<PoolInner>,
    pub options: PoolOptions,
    pub(super) pools: Arc<Pools>,
    pub(super) stripes: Box<[CachePadded<BriefLock<Stripe>>]>,
    pub(super) table: BusyLock<PoolTable>,
    /// How many wait for each device. Changed under the table's lock.
    pub(super) waiting: Box<[AtomicUsize]>,
    pub(super) heads: Box<[CachePadded<FirstWaiter>]>,
    pub(super) closed: AtomicBool,
    pub(super) reclaimed: AtomicU64,
    pub(super) timeouts: AtomicU64,
    turn: AtomicUsize,
}

/// What an owner asks for.
#[derive(Clone, Debug)]
pub(crate) struct Request {
    pub owner: u64,
    pub name: Option<Arc<str>>,
    /// The caller that will hold the lease, or 0 if that is not known yet.
    pub acquirer: u64,
    /// See [`AcquireOptions::sponsor`].
    pub sponsor: u64,
    pub device: usize,
    /// A binding, which no cut waits for or holds, rather than a lease.
    pub bound: bool,
    pub scopes: Option<Arc<ScopeSet>>,
    /// Whoever asks is holding room already. Worked out only if the request has to queue.
    pub nested: bool,
    pub reserve: u64,
    pub priority: i32,
    /// Made in an interop block, which a cut is waiting for.
    pub urgent: bool,
}

impl Request {
    /// A plain lease for the current caller.
    #[inline]
    pub fn lease(owner: u64, acquirer: u64, device: usize) -> Request {
        Request {
            owner,
            name: None,
            acquirer,
            sponsor: 0,
            device,
            bound: false,
            scopes: None,
            nested: false,
            reserve: 0,
            priority: 0,
            urgent: false,
        }
    }

    pub fn with(self, options: &AcquireOptions) -> Request {
        let AcquireOptions { sponsor, reserve, priority, .. } = *options;
        Request {
            sponsor,
            reserve,
            priority,
            scopes: options.scopes.clone(),
            urgent: Gate::is_inside_call(),
            ..self
        }
    }

    #[inline]
    pub fn touch(&self) -> &Touch {
        self.scopes.as_ref().map_or(&Touch::Everything, |scopes| &scopes.touch)
    }

    pub fn names_regions(&self) -> bool {
        self.scopes.as_ref().is_some_and(|scopes| !scopes.regions.is_empty())
    }

    /// The owner, and the callers on whose behalf it asks.
    pub fn ids(&self) -> [u64; 3] {
        [self.owner, self.acquirer, self.sponsor]
    }
}

/// A place in a pool's queue. It must end in a `poll` that answers, a `give_up` or a `cancel`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Ticket(pub u64);

enum Lacking {
    Context,
    Other,
}

pub(crate) enum Attempt {
    Granted(Token),
    Queued(Ticket),
}

impl PoolInner {
    pub(super) fn new(pools: Arc<Pools>, options: PoolOptions) -> Arc<PoolInner> {
        Arc::new_cyclic(|this| PoolInner {
            this: this.clone(),
            id: fresh_id(),
            stripes: (0..STRIPES).map(|_| CachePadded::default()).collect(),
            table: BusyLock::new(PoolTable::new(&pools, &options)),
            waiting: pools.devices.iter().map(|_| AtomicUsize::new(0)).collect(),
            heads: pools.devices.iter().map(|_| CachePadded::default()).collect(),
            closed: AtomicBool::new(false),
            reclaimed: AtomicU64::new(0),
            timeouts: AtomicU64::new(0),
            turn: AtomicUsize::new(0),
            pools,
            options,
        })
    }

    pub fn is_closed(&self) -> bool {
        self.closed.load(SeqCst)
    }

    pub fn devices(&self) -> &[Device] {
        &self.pools.devices
    }

    pub(super) fn heap(&self, device: usize) -> &Arc<Heap> {
        self.pools.devices[device].heap()
    }

    pub fn device_of(&self, token: Token) -> &Device {
        &self.pools.devices[token.slot() / self.options.max_size]
    }

    pub(super) fn check_usable(&self, device: usize) -> Result<()> {
        let devices = self.devices();
        let heap = devices.get(device).ok_or_else(|| no_such_device(device, devices.len()))?.heap();
        if self.is_closed() {
            self.pools.gate.check_not_closed()?;
            return Err(err!(InvalidState, "{} is closed", self.label()));
        }
        heap.driver().poison().check(device)
    }

    /// The device for an owner that names none and has no home. Under round robin it becomes its home.
    pub fn choose_device(&self, owner: u64) -> usize {
        let count = self.devices().len();
        if let Affinity::Pinned(device) = self.options.affinity {
            return device;
        }
        let stripe = self.stripes[stripe_of(owner)].lock();
        if let Some(entry) = stripe.entries.iter().find(|entry| entry.owner == owner && !entry.is_idle()) {
            return entry.device;
        }
        drop(stripe);
        let first = self.turn.fetch_add(1, Relaxed);
        let mut healthy =
            (0..count).map(|step| (first + step) % count).filter(|&device| self.check_usable(device).is_ok());
        let chosen = match self.options.affinity {
            Affinity::LeastLoaded => {
                let loads = self.loads();
                healthy.min_by_key(|&device| loads[device])
            }
            _ => healthy.next(),
        };
        chosen.unwrap_or(0)
    }

    /// Grants a request that needs no waiting, no growth and no reservation. That takes one uncontended lock if its
    /// stripe has a context for it. The lease takes over the request's scopes.
    #[inline]
    pub fn try_quick(&self, request: &mut Request) -> Option<Token> {
        let waiting = self.waiting.get(request.device)?;
        if request.reserve > 0 || request.priority != 0 || self.pools.gate.poison().is_set(request.device) {
            return None;
        }
        // Threads that are parked on the table's lock are not in the queue yet, and each needs a core before it wakes
        // the next. With every core busy that takes half a second. Joining them would keep their line going for good.
        if self.table.has_parked() && waiting.load(SeqCst) == 0 {
            std::thread::yield_now();
        }
        match self.try_own_stripe(request) {
            Err(Lacking::Context) if waiting.load(SeqCst) == 0 => self.try_other_stripes(request),
            outcome => outcome.ok(),
        }
    }

    #[inline]
    fn try_own_stripe(&self, request: &mut Request) -> Result<Token, Lacking> {
        let (device, mut stripe) = (request.device, self.stripes[stripe_of(request.owner)].lock());
        if !self.pools.gate.admits_anyone(request.touch()) || self.is_closed() {
            return Err(Lacking::Other);
        }
        let is_next = |_: &usize| self.waiting[device].load(SeqCst) == 0 || self.may_overtake(device);
        let entry = stripe.held_by(request.owner, device).or_else(|| stripe.idle_on(device).filter(is_next));
        let entry = entry.ok_or(Lacking::Context)?;
        match request.scopes.take().map(|scopes| scopes.lease(false, false, true)).transpose() {
            Ok(scopes) => Ok(stripe.grant(entry, request, scopes, self.pools.now())),
            Err(refused) => {
                request.scopes = Some(refused);
                Err(Lacking::Other)
            }
        }
    }

    fn try_other_stripes(&self, request: &mut Request) -> Option<Token> {
        let mut table = self.table.lock();
        let contexts = &mut table.per_device[request.device];
        let entry = contexts.waiters.is_empty().then(|| self.take_idle(contexts, request.device))??;
        self.move_to(contexts, entry, stripe_of(request.owner));
        self.try_own_stripe(request).ok()
    }

    /// Grants a request, or queues it. `waker` is woken when its ticket has an answer, which is a timeout
    /// error if it is still queued a little after `timeout`.
    pub fn begin(&self, mut request: Request, timeout: Duration, waker: Waker) -> Result<Attempt> {
        self.check_usable(request.device)?;
        ensure!(
            (-MOST_PRIORITY..=MOST_PRIORITY).contains(&request.priority),
            InvalidArgument,
            "an acquire's priority is from -{MOST_PRIORITY} to {MOST_PRIORITY}, not {}",
            request.priority
        );
        self.heap(request.device).check_may_reserve(request.reserve)?;
        if let Some(token) = self.try_quick(&mut request) {
            return Ok(Attempt::Granted(token));
        }
        self.pools.gate.check_may_await_lease(request.acquirer)?;
        if request.names_regions()
            || (request.reserve > 0 && self.heap(request.device).shared.names.has_regions())
        {
            request.nested = is_impatient(&self.pools.gate, &request.ids());
        }
        request.scopes.iter().try_for_each(|scopes| scopes.check_open(request.nested))?;
        let (ticket, answer) = self.enqueue(request, timeout, &waker);
        match answer {
            Some(answer) => answer.map(Attempt::Granted),
            None => {
                self.pools.gate.demand();
                Ok(Attempt::Queued(ticket))
            }
        }
    }

    /// Grants a request only if that needs no waiting.
    pub fn try_now(&self, request: Request) -> Result<Option<Token>> {
        match self.begin(request, Duration::MAX, Waker::noop().clone())? {
            Attempt::Granted(token) => Ok(Some(token)),
            Attempt::Queued(ticket) => {
                // Joining the queue may only have nudged a waiter that cannot use a context yet.
                if self.allows_overtaking() {
                    self.serve(ticket.device(), false);
                }
                self.withdraw(ticket).ok().transpose()
            }
        }
    }

    /// Stops waiting. A grant that came first is kept; otherwise this is the timeout error.
    pub fn give_up(&self, ticket: Ticket) -> Result<Token> {
        self.withdraw(ticket).unwrap_or_else(|waiter| Err(self.timed_out(&waiter)))
    }

    /// Stops waiting, and releases a grant that came first.
    pub fn cancel(&self, ticket: Ticket) {
        if let Ok(Ok(token)) = self.withdraw(ticket) {
            self.release(token);
        }
    }

    /// Ends a lease or binding. Returns false if it had ended already.
    #[inline]
    pub fn release(&self, token: Token) -> bool {
        let mut stripe = self.stripes[token.stripe()].lock();
        let Some((at, hold)) = stripe.find(token) else { return false };
        let entry = &mut stripe.entries[at];
        let (device, hold) = (entry.device, entry.holds.swap_remove(hold));
        entry.idle_since = self.pools.now();
        let gone =
            (entry.is_idle() && (entry.guest || self.is_closed())).then(|| stripe.entries.swap_remove(at));
        drop(stripe);
        drop(gone);
        self.pools.gate.made_progress(hold.touch());
        let reserved = hold.reserved;
        drop(hold);
        if reserved > 0 {
            self.heap(device).end_reservation(reserved);
            self.pools.open().iter().for_each(|inner| inner.serve(device, false));
        } else if self.waiting[device].load(SeqCst) > 0 {
            self.offer(device);
        }
        true
    }

    /// [`PoolInner::release`] on behalf of a holder that died or lost its lease.
    pub fn reclaim(&self, token: Token) -> bool {
        // Counted first, so that whoever gets the context sees the count.
        let open = self.stripes[token.stripe()].lock().find(token).is_some();
        self.reclaimed.fetch_add(u64::from(open), SeqCst);
        open && self.release(token)
    }

    /// The context and scope behind a token, for a call that the current caller is about to make.
    pub fn resolve(&self, token: Token) -> Result<(Arc<DeviceContext>, Touch)> {
        let mut stripe = self.stripes[token.stripe()].lock();
        let Some((entry, hold)) = stripe.find(token) else {
            drop(stripe);
            return Err(self.returned());
        };
        let entry = &mut stripe.entries[entry];
        entry.holds[hold].callers[1] = Caller::current().id;
        Ok((entry.context.clone(), entry.holds[hold].touch().clone()))
    }

    /// Marks what a lease could write as torn, unless it has been released.
    pub fn tear(&self, token: Token) {
        let stripe = self.stripes[token.stripe()].lock();
        if let Some((entry, hold)) = stripe.find(token) {
            let PoolEntry { holds, device, .. } = &stripe.entries[entry];
            self.heap(*device)
                .shared
                .torn
                .mark_leased(holds[hold].scopes.as_ref().map(|scopes| &**scopes.set()));
        }
    }

    pub(super) fn is_held(&self, token: Token) -> bool {
        self.stripes[token.stripe()].lock().find(token).is_some()
    }

    #[cold]
    fn returned(&self) -> Error {
        self.pools.gate.check_not_closed().err().unwrap_or_else(|| {
            err!(
                InvalidState,
                "this context is closed: it has gone back to {}; acquire another",
                self.label()
            )
        })
    }
}
