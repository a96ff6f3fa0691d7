//! What a pool does unasked: timing out, trimming, suspecting leaks, following the gate, and closing.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use super::PoolInner;
use super::stripe::PoolEntry;
use super::table::{PoolTable, Waiter};
use crate::gate::{Backoff, Holding, LeaseSource};

/// A wait this long, or half its timeout, behind a lease as old, may be a wait for a leaked lease.
const LONG_WAIT: Duration = Duration::from_secs(1);

impl PoolInner {
    pub(super) fn tick(&self) {
        for device in 0..self.waiting.len() {
            if self.waiting[device].load(SeqCst) > 0 {
                // Freed memory and poison reach waiters only here.
                self.serve(device, true);
                self.expire(device);
                self.suspect_leaks(device);
            }
        }
        self.trim(self.options.idle_limit());
    }

    /// Asks for a garbage collection if a long wait may be for a leaked lease.
    fn suspect_leaks(&self, device: usize) {
        let gate = &self.pools.gate;
        if gate.is_suspended() {
            return;
        }
        let leases = gate.open_leases();
        let oldest = leases.iter().filter(|lease| lease.device == device).map(|lease| lease.age).max();
        let is_long = |waiter: &Waiter, age: Duration| {
            waiter.since.elapsed().min(age) >= LONG_WAIT.min(waiter.timeout / 2)
        };
        let mut table = self.table.lock();
        let PoolTable { per_device, collections, .. } = &mut *table;
        let waiters = &mut per_device[device].waiters;
        let for_lease = oldest.is_some_and(|age| {
            waiters.values().any(|waiter| !waiter.asked_for_collection && is_long(waiter, age))
        }) && collections.is_due();
        if for_lease {
            waiters.values_mut().for_each(|waiter| waiter.asked_for_collection = true);
            drop(table);
            gate.embedder().collect();
        }
    }

    /// Says that a collection found a leaked lease, so any long wait may ask for another at once.
    pub fn found_leak(&self) {
        let mut table = self.table.lock();
        table.collections = Backoff::default();
        let waiters = table.per_device.iter_mut().flat_map(|contexts| contexts.waiters.values_mut());
        waiters.for_each(|waiter| waiter.asked_for_collection = false);
    }

    /// Frees the streams and scratch of contexts idle for this long, and drops those beyond the pool's size.
    pub fn trim(&self, idle_for: Duration) {
        let stale = |entry: &PoolEntry| entry.is_idle() && self.pools.age(entry.idle_since) >= idle_for;
        let mut table = self.table.lock();
        for (device, contexts) in table.per_device.iter_mut().enumerate() {
            let mut trimmed: Vec<PoolEntry> = contexts.spares.extract_if(.., |entry| stale(entry)).collect();
            for stripe in contexts.stripes() {
                let mut stripe = self.stripes[stripe].lock();
                while let Some(at) = stripe
                    .entries
                    .iter()
                    .position(|entry| entry.device == device && !entry.guest && stale(entry))
                {
                    trimmed.push(stripe.entries.swap_remove(at));
                }
            }
            let mut excess = contexts.total().saturating_sub(self.options.size);
            for mut entry in trimmed {
                let place = &mut contexts.places[entry.slot % self.options.max_size];
                // The entry and its place have a reference each. Another is a guest's, or a call's.
                let unused = std::sync::Arc::strong_count(&entry.context) == 2;
                if unused && excess > 0 {
                    (*place, excess) = (None, excess - 1);
                    continue;
                }
                if unused {
                    entry.context.trim();
                }
                *place = Some((entry.context.clone(), None));
                entry.idle_since = self.pools.now();
                contexts.spares.push(entry);
            }
        }
    }

    /// Fails the waiters and ends the bindings. Open leases work until they are closed.
    pub fn close(&self) {
        if self.closed.swap(true, SeqCst) {
            return;
        }
        self.gate_changed();
        let mut table = self.table.lock();
        let mut gone = Vec::new();
        for stripe in &self.stripes {
            let mut stripe = stripe.lock();
            for mut entry in std::mem::take(&mut stripe.entries) {
                entry.holds.retain(|hold| !hold.bound);
                if entry.is_idle() { gone.push(entry) } else { stripe.entries.push(entry) }
            }
        }
        for contexts in &mut table.per_device {
            contexts.places.clear();
            gone.append(&mut contexts.spares);
        }
    }
}

impl LeaseSource for PoolInner {
    fn open_leases(&self, into: &mut Vec<Holding>) {
        into.extend(self.holdings(false));
    }

    fn leases_granted(&self) -> u64 {
        self.stripes.iter().map(|stripe| stripe.lock().granted).sum()
    }

    fn release_scratch(&self) {
        let table = self.table.lock();
        let places = table.per_device.iter().flat_map(|contexts| contexts.places.iter().flatten());
        places.for_each(|(context, _)| context.release_scratch());
    }

    fn gate_changed(&self) {
        (0..self.waiting.len()).for_each(|device| self.serve(device, true));
    }
}
