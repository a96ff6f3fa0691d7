//! Seeing inside a pool: figures, holders, waiters, and the message of a timeout.

use std::collections::HashSet;
use std::fmt::Write;
use std::sync::atomic::Ordering::SeqCst;

use super::PoolInner;
use super::stripe::PoolEntry;
use super::table::Waiter;
use crate::error::{Error, err};
use crate::gate::Holding;

/// A pool's figures, over all devices.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct PoolStats {
    /// Contexts in the pool.
    pub total: usize,
    /// Contexts that are leased or bound.
    pub active: usize,
    /// Contexts that nobody holds.
    pub idle: usize,
    /// Acquires that are waiting.
    pub waiting: usize,
    /// Leases and bindings ever granted.
    pub acquired: u64,
    /// Leases and bindings taken back because their holder lost them or died.
    pub reclaimed: u64,
    /// Acquires that timed out.
    pub timeouts: u64,
}

impl PoolInner {
    pub(super) fn label(&self) -> String {
        self.options.name.as_ref().map_or("the pool".into(), |name| format!("pool {name:?}"))
    }

    /// Visits the entries that are held. A held entry stays in its stripe, so none is missed or seen twice.
    fn each_held(&self, mut visit: impl FnMut(&PoolEntry)) {
        for stripe in &self.stripes {
            stripe.lock().entries.iter().filter(|entry| !entry.is_idle()).for_each(&mut visit);
        }
    }

    /// The holders and waiters on each device.
    pub(super) fn loads(&self) -> Vec<usize> {
        let mut loads: Vec<usize> = self.waiting.iter().map(|waiting| waiting.load(SeqCst)).collect();
        self.each_held(|entry| loads[entry.device] += 1);
        loads
    }

    pub fn holdings(&self, with_bindings: bool) -> Vec<Holding> {
        let mut holdings = Vec::new();
        self.each_held(|entry| {
            holdings.extend(entry.holds.iter().filter(|hold| with_bindings || !hold.bound).map(|hold| {
                Holding {
                    owner: entry.owner,
                    name: entry.name.clone(),
                    callers: hold.callers,
                    touch: hold.touch().clone(),
                    holds_room: hold.holds_room(),
                    device: entry.device,
                    bound: hold.bound,
                    age: self.pools.age(hold.since),
                }
            }));
        });
        holdings
    }

    /// The figures for one device, or for all.
    pub fn stats(&self, device: Option<usize>) -> PoolStats {
        let wanted = |other: usize| device.is_none_or(|device| device == other);
        let mut stats = PoolStats::default();
        let table = self.table.lock();
        for (_, contexts) in table.per_device.iter().enumerate().filter(|&(device, _)| wanted(device)) {
            stats.total += contexts.total();
            stats.waiting += contexts.waiters.len();
        }
        let mut active = HashSet::new();
        self.each_held(|entry| active.extend(wanted(entry.device).then_some(entry.slot)));
        drop(table);
        stats.active = active.len();
        // A closed pool has no table, only the leases that are still out.
        stats.total = stats.total.max(stats.active);
        stats.idle = stats.total - stats.active;
        stats.acquired = crate::gate::LeaseSource::leases_granted(self);
        (stats.reclaimed, stats.timeouts) = (self.reclaimed.load(SeqCst), self.timeouts.load(SeqCst));
        stats
    }

    pub(super) fn timed_out(&self, waiter: &Waiter) -> Error {
        self.timeouts.fetch_add(1, SeqCst);
        let (gate, request) = (&self.pools.gate, &waiter.request);
        let PoolStats { total, active, idle, waiting, .. } = self.stats(Some(request.device));
        let mut holdings = self.holdings(true);
        holdings.retain(|holding| holding.device == request.device);
        let advice = match gate.obstacle(request.touch()) {
            Some(obstacle) => format!("New leases wait because {obstacle}"),
            None => self.lack(waiter).unwrap_or_else(|| {
                "Close leases sooner, release bound contexts, or raise the pool's size or timeout".into()
            }),
        };
        let what = if request.is_resident() { "a context".into() } else { request.touch().to_string() };
        err!(
            PoolTimeout,
            "timed out after {} ms waiting for {what} on device {} of {} (total={total}, active={active}, \
             idle={idle}, waiting={waiting}). Held by {}. {advice}",
            waiter.since.elapsed().as_millis(),
            request.device,
            self.label(),
            Holding::describe(&mut holdings, 8, gate.embedder())
        )
    }

    /// The figures, then a line for each holder and each waiter, longest first.
    pub fn dump(&self) -> String {
        let PoolStats { total, active, idle, waiting, reclaimed, .. } = self.stats(None);
        let mut text = format!(
            "{}: total={total}, active={active}, idle={idle}, waiting={waiting}, reclaimed={reclaimed}\n",
            self.label()
        );
        let table = self.table.lock();
        let waiters = table.per_device.iter().flat_map(|contexts| contexts.waiters.values());
        let waiters: Vec<Holding> = waiters
            .map(|Waiter { request, since, .. }| Holding {
                owner: request.owner,
                name: request.name.clone(),
                callers: [0, 0],
                touch: request.touch().clone(),
                holds_room: false,
                device: request.device,
                bound: request.bound,
                age: since.elapsed(),
            })
            .collect();
        drop(table);
        let names = self.pools.gate.embedder().names();
        for (role, mut lines) in [("holder", self.holdings(true)), ("waiter", waiters)] {
            lines.sort_by_key(|line| std::cmp::Reverse(line.age));
            for line in lines {
                let _ = writeln!(text, "  {role} {}", line.line(&names));
            }
        }
        text
    }
}
