//! The slow paths of a pool: the queue of waiters, and finding, making or sharing a context for each in turn.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::task::Waker;
use std::time::{Duration, Instant};

use super::options::MOST_PRIORITY;
use super::stripe::{PoolEntry, stripe_of};
use super::{PoolInner, PoolOptions, Pools, Request, Ticket, Token};
use crate::context::DeviceContext;
use crate::error::{Result, err};
use crate::gate::{Admission, Backoff};
use crate::memory::{Readiness, RoomRequest};

pub(super) struct PoolTable {
    pub per_device: Vec<DeviceTable>,
    /// What waiters have been told and have not yet collected.
    answers: HashMap<Ticket, Result<Token>>,
    /// The time of the last ticket, in microseconds. No two have the same.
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
    /// The first of them, where the pool allows overtaking.
    pub head: Option<Ticket>,
    /// Whether they lacked a context when last served. Whoever frees one then serves them, so a newcomer need not.
    is_exhausted: bool,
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
    pub room: Option<RoomRequest>,
    pub waker: Option<Waker>,
}

/// Why a waiter was not served.
pub(super) enum Refusal {
    NoContext,
    NoBytes,
    /// One of its scopes is not on the device.
    Evicted,
    /// By the gate.
    Held,
}

/// From the low bits a ticket has its device, its rank, and the time at which it counts as having come. So the queue's
/// order never has to change as its waiters age.
const DEVICE_BITS: u32 = 8;
const RANK_BITS: u32 = 5;

impl Ticket {
    pub(super) fn device(self) -> usize {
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
    /// Queues a request and serves the queue. If that gives it no answer, `waker` is woken for one.
    pub(super) fn enqueue(
        &self,
        request: Request,
        timeout: Duration,
        waker: &Waker,
    ) -> (Ticket, Option<Result<Token>>) {
        let (device, owner) = (request.device, request.owner);
        let wants_scopes = request.names_regions();
        let mut table = self.table.lock();
        table.issued = self.pools.micros().max(table.issued + 1);
        let rank = (MOST_PRIORITY - request.priority) as u64;
        let time = table.issued + rank * self.options.ageing.as_micros() as u64;
        let ticket = Ticket((time << RANK_BITS | rank) << DEVICE_BITS | device as u64);
        let contexts = &mut table.per_device[device];
        // An owner that holds a context must not wait behind those who are waiting for it.
        let holds = self.stripes[stripe_of(owner)].lock().held_by(owner, device).is_some();
        let is_behind = contexts.waiters.keys().next().is_some_and(|&first| first < ticket);
        let only_waits = contexts.is_exhausted && is_behind && !holds && !wants_scopes;
        let waiter = Waiter {
            request,
            since: Instant::now(),
            timeout,
            asked_for_collection: false,
            expired: false,
            room: None,
            waker: only_waits.then(|| waker.clone()),
        };
        contexts.waiters.insert(ticket, waiter);
        *contexts.owners.entry(owner).or_default() += 1;
        self.waiting[device].store(contexts.waiters.len(), SeqCst);
        self.note_head(contexts, device);
        drop(table);
        if only_waits {
            return (ticket, None);
        }
        if holds || !self.nudge(device) {
            self.serve(device, holds);
        }
        if wants_scopes && let Some(waiter) = self.table.lock().per_device[device].waiters.get_mut(&ticket) {
            self.ask_for_room(waiter, None);
        }
        (ticket, self.poll(ticket, Some(waker)))
    }

    /// Collects a ticket's answer. If there is none yet, `waker` replaces the one that will be woken.
    pub fn poll(&self, ticket: Ticket, waker: Option<&Waker>) -> Option<Result<Token>> {
        let mut table = self.table.lock();
        if let Some(answer) = table.answers.remove(&ticket) {
            return Some(answer);
        }
        let device = ticket.device();
        if table.per_device.get(device).is_some_and(|it| it.head == Some(ticket))
            && self.heads[device].is_nudged.load(SeqCst)
        {
            drop(table);
            self.serve(device, false);
            table = self.table.lock();
        }
        match table.per_device.get_mut(device).and_then(|contexts| contexts.waiters.get_mut(&ticket)) {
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
        // Those behind it may have been held up only by its reservation, or it may have had the nudge.
        if waiter.request.reserve > 0 || self.allows_overtaking() {
            self.offer(ticket.device());
        }
        Err(Box::new(waiter))
    }

    fn dequeue(&self, table: &mut PoolTable, ticket: Ticket) -> Option<Waiter> {
        let contexts = table.per_device.get_mut(ticket.device())?;
        let waiter = contexts.waiters.remove(&ticket)?;
        contexts.is_exhausted &= !contexts.waiters.is_empty();
        self.waiting[ticket.device()].store(contexts.waiters.len(), SeqCst);
        self.note_head(contexts, ticket.device());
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
        while self.waiting[device].load(SeqCst) > 0
            && self.serve_some(device, look_behind)
            && !self.nudge(device)
        {}
    }

    /// Returns whether it stopped short, as it does under overtaking: a context that is idle for a moment is probably
    /// still wanted, and its thread would queue in turn.
    fn serve_some(&self, device: usize, look_behind: bool) -> bool {
        let admission = self.pools.gate.admission();
        let mut table = self.table.lock();
        let contexts = &mut table.per_device[device];
        if self.allows_overtaking() {
            self.heads[device].is_nudged.store(false, SeqCst);
        }
        let (answers, is_short) = match self.check_usable(device).and(admission) {
            Ok(admission) => self.deal(contexts, &admission, look_behind),
            Err(error) => {
                (contexts.waiters.keys().map(|&ticket| (ticket, Err(error.clone()))).collect(), false)
            }
        };
        let mut served = Vec::new();
        for (ticket, answer) in answers {
            served.extend(self.dequeue(&mut table, ticket));
            table.answers.insert(ticket, answer);
        }
        drop(table);
        for Waiter { room, waker, .. } in served {
            drop(room);
            waker.into_iter().for_each(Waker::wake);
        }
        is_short
    }

    fn deal(
        &self,
        contexts: &mut DeviceTable,
        admission: &Admission<'_>,
        mut look_behind: bool,
    ) -> (Vec<(Ticket, Result<Token>)>, bool) {
        let (mut waiters, mut answers) = (std::mem::take(&mut contexts.waiters), Vec::new());
        let (mut no_context, mut no_bytes, mut lacking_room, mut is_short) = (false, false, 0, false);
        for (&ticket, waiter) in waiters.iter_mut().filter(|(_, waiter)| !waiter.expired) {
            let stalled = no_context || (no_bytes && !self.options.shares);
            if stalled && !look_behind {
                break;
            }
            if let Some(error) = waiter.failure() {
                answers.push((ticket, Err(error)));
                continue;
            }
            let is_next = !stalled && (!no_bytes || waiter.request.reserve == 0);
            match self.grant(contexts, waiter, admission, is_next) {
                Ok(token) => {
                    look_behind |= contexts.owners[&waiter.request.owner] > 1;
                    answers.push((ticket, Ok(token)));
                    if self.allows_overtaking() && !look_behind {
                        is_short = true;
                        break;
                    }
                }
                Err(Refusal::NoContext) => no_context |= !self.options.shares,
                Err(Refusal::NoBytes) => {
                    // One that only has to hear from the planner, or waits for a busy scope, holds up nobody here.
                    no_bytes |= !self.heap(waiter.request.device).shared.names.has_regions();
                    // No more can use their reservations than there are contexts.
                    lacking_room += 1;
                    let is_near = lacking_room <= self.options.max_size || self.options.shares;
                    self.ask_for_room(waiter, is_near.then_some(Readiness::LacksRoom));
                }
                Err(Refusal::Evicted) => {
                    let Request { owner, device, .. } = waiter.request;
                    let has_context =
                        !no_context || self.stripes[stripe_of(owner)].lock().held_by(owner, device).is_some();
                    self.ask_for_room(
                        waiter,
                        Some(if has_context { Readiness::LacksScopes } else { Readiness::Queued }),
                    );
                }
                Err(Refusal::Held) => {}
            }
        }
        (contexts.waiters, contexts.is_exhausted) = (waiters, no_context);
        (answers, is_short)
    }

    /// Grants a request on its owner's context, or if it `is_next` on any that can be had.
    fn grant(
        &self,
        contexts: &mut DeviceTable,
        waiter: &Waiter,
        admission: &Admission<'_>,
        is_next: bool,
    ) -> Result<Token, Refusal> {
        let request = &waiter.request;
        let (device, home) = (request.device, stripe_of(request.owner));
        loop {
            let mut stripe = self.stripes[home].lock();
            let own = stripe.held_by(request.owner, device);
            let outcome =
                if !(request.bound || request.urgent || admission.admits(&request.ids(), request.touch())) {
                    Some(Err(Refusal::Held))
                } else if !request.is_resident() {
                    Some(Err(Refusal::Evicted))
                } else {
                    let entry = own.or_else(|| stripe.idle_on(device).filter(|_| is_next));
                    entry.map(|entry| {
                        self.take_room(waiter)
                            .map(|scopes| stripe.grant(entry, request, scopes, self.pools.now()))
                    })
                };
            if let Some(outcome) = outcome {
                stripe.entries.retain(|entry| !(entry.guest && entry.is_idle()));
                return outcome;
            }
            drop(stripe);
            // Only a thread that overtakes can take this one before the next round.
            let entry =
                is_next.then(|| self.vacancy(contexts, device)).flatten().ok_or(Refusal::NoContext)?;
            self.move_to(contexts, entry, home);
        }
    }

    pub(super) fn move_to(&self, contexts: &mut DeviceTable, entry: PoolEntry, home: usize) {
        if let (false, Some((_, stripe))) =
            (entry.guest, &mut contexts.places[entry.slot % self.options.max_size])
        {
            *stripe = Some(home);
        }
        self.stripes[home].lock().entries.push(entry);
    }

    /// A spare, or an idle entry out of any stripe.
    pub(super) fn take_idle(&self, contexts: &mut DeviceTable, device: usize) -> Option<PoolEntry> {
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
        None
    }

    /// An idle entry, or else a new one, or in a basic pool a guest's.
    fn vacancy(&self, contexts: &mut DeviceTable, device: usize) -> Option<PoolEntry> {
        if let Some(entry) = self.take_idle(contexts, device) {
            return Some(entry);
        }
        let count = contexts.places.len();
        contexts.grow(&self.pools, &self.options, device, self.options.growth);
        contexts.spares.pop().or_else(|| {
            let place = self.options.shares.then(|| rand::random_range(0..count))?;
            let (context, _) = contexts.places[place].as_ref()?;
            Some(PoolEntry::new(device * count + place, device, context.clone(), true, self.pools.now()))
        })
    }
}
