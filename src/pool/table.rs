//! The slow paths of a pool: the queue of waiters, and finding, making or sharing a context for each in turn.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::task::Waker;
use std::time::{Duration, Instant};

use super::stripe::{PoolEntry, stripe_of};
use super::upkeep::Backoff;
use super::{PoolInner, PoolOptions, Pools, Request, Ticket, Token};
use crate::context::DeviceContext;
use crate::error::{Result, err};
use crate::gate::Admission;

pub(super) struct PoolTable {
    pub per_device: Vec<DeviceTable>,
    /// What waiters have been told and have not yet collected.
    answers: HashMap<Ticket, Result<Token>>,
    issued: u64,
    /// Those asked for in case a lease has leaked.
    pub collections: Backoff,
}

/// One device's contexts and waiters.
#[derive(Default)]
pub(super) struct DeviceTable {
    /// By place: the context, and the stripe that has its entry unless that is among the spares.
    pub places: Vec<Option<(Arc<DeviceContext>, Option<usize>)>>,
    pub spares: Vec<PoolEntry>,
    pub waiters: BTreeMap<Ticket, Waiter>,
    /// How many of the waiters each owner is.
    owners: HashMap<u64, usize>,
    /// Where the last search for an idle context ended.
    cursor: usize,
}

pub(super) struct Waiter {
    pub request: Request,
    pub since: Instant,
    pub timeout: Duration,
    pub asked_for_collection: bool,
    /// Past its timeout, and about to be told so.
    pub expired: bool,
    waker: Option<Waker>,
}

/// Why a waiter was not served.
enum Refusal {
    NoContext,
    NoBytes,
    /// The gate has changed since it was asked.
    Stale,
}

/// Tickets carry their device in their low bits.
const DEVICE_BITS: u32 = 8;

impl Ticket {
    fn device(self) -> usize {
        self.0 as usize % (1 << DEVICE_BITS)
    }
}

impl PoolTable {
    pub fn new(pools: &Pools, options: &PoolOptions) -> PoolTable {
        let mut per_device: Vec<DeviceTable> = pools.devices.iter().map(|_| DeviceTable::default()).collect();
        per_device
            .iter_mut()
            .enumerate()
            .for_each(|(device, contexts)| contexts.grow(pools, options, device, options.size));
        PoolTable { per_device, answers: HashMap::new(), issued: 0, collections: Backoff::default() }
    }
}

impl DeviceTable {
    pub fn total(&self) -> usize {
        self.places.iter().flatten().count()
    }

    fn grow(&mut self, pools: &Pools, options: &PoolOptions, device: usize, by: usize) {
        self.places.resize_with(options.max_size, || None);
        for (place, slot) in self.places.iter_mut().enumerate().filter(|(_, slot)| slot.is_none()).take(by) {
            let context = Arc::new(DeviceContext::new(pools.devices[device].clone(), options.priority));
            *slot = Some((context.clone(), None));
            self.spares.push(PoolEntry::new(
                device * options.max_size + place,
                device,
                context,
                false,
                pools.now(),
            ));
        }
    }

    /// The stripes that have this device's entries, guests apart, some more than once.
    pub fn stripes(&self) -> impl Iterator<Item = usize> {
        self.places.iter().flatten().filter_map(|(_, stripe)| *stripe)
    }
}

impl PoolInner {
    /// Queues a request and serves the queue, so its answer may be ready at once.
    pub(super) fn enqueue(&self, request: Request, timeout: Duration) -> Ticket {
        let (device, owner) = (request.device, request.owner);
        let mut table = self.table.lock();
        table.issued += 1;
        let ticket = Ticket(table.issued << DEVICE_BITS | device as u64);
        let contexts = &mut table.per_device[device];
        let waiter = Waiter {
            request,
            since: Instant::now(),
            timeout,
            asked_for_collection: false,
            expired: false,
            waker: None,
        };
        contexts.waiters.insert(ticket, waiter);
        *contexts.owners.entry(owner).or_default() += 1;
        self.waiting[device].store(contexts.waiters.len(), SeqCst);
        // An owner that holds a context must not wait behind those who are waiting for it.
        let holds = self.stripes[stripe_of(owner)].lock().held_by(owner, device).is_some();
        drop(table);
        self.serve(device, holds);
        ticket
    }

    /// Collects a ticket's answer. If there is none yet, `waker` replaces the one that will be woken.
    pub fn poll(&self, ticket: Ticket, waker: Option<&Waker>) -> Option<Result<Token>> {
        let mut table = self.table.lock();
        match table.per_device.get_mut(ticket.device()).and_then(|contexts| contexts.waiters.get_mut(&ticket))
        {
            Some(waiter) if !waiter.expired => {
                waiter.waker = waker.cloned().or(waiter.waker.take());
                None
            }
            _ => {
                drop(table);
                Some(self.give_up(ticket))
            }
        }
    }

    /// Takes a ticket out of the queue: its answer if it has one, or else its waiter.
    pub(super) fn withdraw(&self, ticket: Ticket) -> Result<Result<Token>, Box<Waiter>> {
        let mut table = self.table.lock();
        if let Some(answer) = table.answers.remove(&ticket) {
            return Ok(answer);
        }
        let Some(waiter) = self.dequeue(&mut table, ticket) else {
            return Ok(Err(err!(InvalidState, "this wait for a context has already ended")));
        };
        drop(table);
        // Those behind it may have been held up only by its reservation.
        if waiter.request.reserve > 0 {
            self.serve(ticket.device(), false);
        }
        Err(Box::new(waiter))
    }

    fn dequeue(&self, table: &mut PoolTable, ticket: Ticket) -> Option<Waiter> {
        let contexts = table.per_device.get_mut(ticket.device())?;
        let waiter = contexts.waiters.remove(&ticket)?;
        self.waiting[ticket.device()].store(contexts.waiters.len(), SeqCst);
        let owner = waiter.request.owner;
        match contexts.owners.get_mut(&owner) {
            Some(count) if *count > 1 => *count -= 1,
            _ => drop(contexts.owners.remove(&owner)),
        }
        Some(waiter)
    }

    /// Marks the waiters that are past their timeout, and wakes them to collect that.
    pub(super) fn expire(&self, device: usize) {
        let mut table = self.table.lock();
        let late = table.per_device[device]
            .waiters
            .values_mut()
            .filter(|waiter| waiter.since.elapsed() >= waiter.timeout);
        let wakers: Vec<Waker> = late
            .filter_map(|waiter| {
                waiter.expired = true;
                waiter.waker.take()
            })
            .collect();
        drop(table);
        wakers.into_iter().for_each(Waker::wake);
    }

    /// Serves a device's waiters in order. Once one has to wait so do those behind it, except that with
    /// `look_behind` they are searched for owners that already hold a context.
    pub(super) fn serve(&self, device: usize, look_behind: bool) {
        let mut wakers = Vec::new();
        while self.waiting[device].load(SeqCst) > 0 {
            let admission = self.pools.gate.admission();
            let mut table = self.table.lock();
            let mut answers = Vec::new();
            let current = match self.check_usable(device).and(admission) {
                Ok(admission) => {
                    self.deal(&mut table.per_device[device], &admission, look_behind, &mut answers)
                }
                Err(error) => {
                    answers.extend(
                        table.per_device[device].waiters.keys().map(|&ticket| (ticket, Err(error.clone()))),
                    );
                    true
                }
            };
            for (ticket, answer) in answers {
                wakers.extend(self.dequeue(&mut table, ticket).and_then(|waiter| waiter.waker));
                table.answers.insert(ticket, answer);
            }
            if current {
                break;
            }
        }
        wakers.into_iter().for_each(Waker::wake);
    }

    /// Returns false if the gate changed meanwhile.
    fn deal(
        &self,
        contexts: &mut DeviceTable,
        admission: &Admission,
        mut look_behind: bool,
        answers: &mut Vec<(Ticket, Result<Token>)>,
    ) -> bool {
        let waiters = std::mem::take(&mut contexts.waiters);
        let (mut no_context, mut no_bytes, mut current) = (false, false, true);
        for (&ticket, Waiter { request, expired, .. }) in &waiters {
            let stalled = no_context || (no_bytes && !self.options.shares);
            if stalled && !look_behind {
                break;
            }
            let ids = [request.owner, request.acquirer, request.sponsor];
            if *expired
                || !(request.bound || request.urgent || admission.admits(&ids, request.scope.as_deref()))
            {
                continue;
            }
            match self.grant(contexts, request, admission, !stalled && (!no_bytes || request.reserve == 0)) {
                Ok(token) => {
                    look_behind |= contexts.owners[&request.owner] > 1;
                    answers.push((ticket, Ok(token)));
                }
                Err(Refusal::NoContext) => no_context |= !self.options.shares,
                Err(Refusal::NoBytes) => no_bytes = true,
                Err(Refusal::Stale) => {
                    current = false;
                    break;
                }
            }
        }
        contexts.waiters = waiters;
        current
    }

    /// Grants a request on its owner's context, or with `its_turn` on any that can be had.
    fn grant(
        &self,
        contexts: &mut DeviceTable,
        request: &Request,
        admission: &Admission,
        its_turn: bool,
    ) -> Result<Token, Refusal> {
        let (device, home, budget) =
            (request.device, stripe_of(request.owner), &self.pools.budgets[request.device]);
        loop {
            let mut stripe = self.stripes[home].lock();
            if !self.pools.gate.still(admission) {
                return Err(Refusal::Stale);
            }
            let own = stripe.held_by(request.owner, device);
            if let Some(entry) = own.or_else(|| stripe.idle_on(device).filter(|_| its_turn)) {
                if budget.try_take(request.reserve) {
                    return Ok(stripe.grant(entry, request, self.pools.now()));
                }
                stripe.entries.retain(|entry| !(entry.guest && entry.is_idle()));
                return Err(Refusal::NoBytes);
            }
            drop(stripe);
            // While anyone waits, the quick path takes no idle entry, so this one will still be there.
            let entry =
                its_turn.then(|| self.vacancy(contexts, device)).flatten().ok_or(Refusal::NoContext)?;
            if let (false, Some((_, stripe))) =
                (entry.guest, &mut contexts.places[entry.slot % self.options.max_size])
            {
                *stripe = Some(home);
            }
            self.stripes[home].lock().entries.push(entry);
        }
    }

    /// An idle entry: a spare, one from another stripe, a new one, or in a basic pool a guest's.
    fn vacancy(&self, contexts: &mut DeviceTable, device: usize) -> Option<PoolEntry> {
        if let Some(entry) = contexts.spares.pop() {
            return Some(entry);
        }
        let count = contexts.places.len();
        for place in (0..count).map(|step| (contexts.cursor + step) % count) {
            if let Some((_, Some(stripe))) = contexts.places[place] {
                let mut stripe = self.stripes[stripe].lock();
                if let Some(at) = stripe.idle_on(device) {
                    contexts.cursor = place + 1;
                    return Some(stripe.entries.swap_remove(at));
                }
            }
        }
        contexts.grow(&self.pools, &self.options, device, self.options.growth);
        contexts.spares.pop().or_else(|| {
            let place = self.options.shares.then(|| rand::random_range(0..count))?;
            let (context, _) = contexts.places[place].as_ref()?;
            Some(PoolEntry::new(device * count + place, device, context.clone(), true, self.pools.now()))
        })
    }
}
