//! # Note: overtaking
//!
//! Handing a context to a parked thread leaves it unused for the whole of a wake-up, and parks the thread that had it.
//! So where a pool allows it, a release leaves the context in its stripe, and only *nudges* the first waiter, which
//! takes any context that is idle once it runs. One nudge is out at a time. It ends under the table's lock, before a
//! search, so a release that finds it out is sure to have its context seen. Once a waiter has been first for the pool's
//! limit, nobody overtakes, and the next release hands it the context.
//!
//! The limit counts from becoming first, and not from joining. In a crowd even strict order has everyone wait over a
//! millisecond, so a limit on the whole wait would end overtaking for good. Instead a long queue divides the limit.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};

use super::table::DeviceTable;
use super::{PoolInner, Request};

/// In a queue longer than this, the limit is divided.
const SHORT_QUEUE: u64 = 4;

/// How the first of one device's waiters stands. Changed under the table's lock.
#[derive(Default)]
pub(super) struct FirstWaiter {
    /// In the pools' microseconds.
    may_be_overtaken_until: AtomicU64,
    pub is_nudged: AtomicBool,
}

impl Request {
    /// A future is woken only for its answer, and a reservation is more than a context.
    fn may_be_overtaken(&self) -> bool {
        self.acquirer != 0 && self.priority <= 0 && self.reserve == 0
    }
}

impl PoolInner {
    #[inline]
    pub(super) fn allows_overtaking(&self) -> bool {
        !self.options.overtaking.is_zero()
    }

    #[inline]
    pub(super) fn may_overtake(&self, device: usize) -> bool {
        self.allows_overtaking()
            && self.pools.micros() < self.heads[device].may_be_overtaken_until.load(SeqCst)
    }

    /// Called after each change to the queue.
    pub(super) fn note_head(&self, contexts: &mut DeviceTable, device: usize) {
        if !self.allows_overtaking() {
            return;
        }
        let first = contexts.waiters.first_key_value();
        let ticket = first.map(|(ticket, _)| *ticket);
        if std::mem::replace(&mut contexts.head, ticket) != ticket {
            let limit = u64::try_from(self.options.overtaking.as_micros()).unwrap_or(u64::MAX);
            let limit = limit / (contexts.waiters.len() as u64).div_ceil(SHORT_QUEUE).max(1);
            let is_patient = first.is_some_and(|(_, waiter)| waiter.request.may_be_overtaken());
            let until = if is_patient { self.pools.micros().saturating_add(limit) } else { 0 };
            self.heads[device].may_be_overtaken_until.store(until, SeqCst);
            self.heads[device].is_nudged.store(false, SeqCst);
        }
    }

    /// Sees that the waiters get a context that has become idle, unless a running thread takes it first.
    pub(super) fn offer(&self, device: usize) {
        if !self.nudge(device) {
            self.serve(device, false);
        }
    }

    /// Whether the first waiter is going to look for itself.
    pub(super) fn nudge(&self, device: usize) -> bool {
        if !self.may_overtake(device) {
            return false;
        }
        if self.heads[device].is_nudged.load(SeqCst) {
            return true;
        }
        let table = self.table.lock();
        let first =
            table.per_device[device].waiters.values().next().filter(|it| it.request.may_be_overtaken());
        let Some(waker) = first.and_then(|waiter| waiter.waker.clone()) else { return false };
        self.heads[device].is_nudged.store(true, SeqCst);
        drop(table);
        waker.wake();
        true
    }
}
