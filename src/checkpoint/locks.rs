//! The order of whole operations, most of whose time is spent outside the cut.
//!
//! A scope has one checkpoint, restore, load or export at a time. Suspending waits for all of them, so the
//! holder of a scope's lock may call the driver without a pass unless the runtime was suspended already.
//! Resuming waits for none of them.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::error::Result;
use crate::gate::fresh_id;

/// How often a waiter is asked whether it gives up.
pub(super) const PATIENCE: Duration = Duration::from_millis(5);

#[derive(PartialEq, Eq)]
pub(super) enum LockTarget {
    Scope(Arc<str>),
    Resume,
    Everything,
}

/// Tickets and their targets, oldest first.
type Waiting = VecDeque<(u64, LockTarget)>;

#[derive(Clone, Default)]
pub(super) struct OperationLocks(Arc<(Mutex<Waiting>, Condvar)>);

pub(super) struct OperationLock {
    locks: OperationLocks,
    ticket: u64,
}

impl OperationLocks {
    /// Waits until nobody ahead has a target that conflicts. `give_up` is asked with no lock held, once at
    /// first and again after each wait.
    pub fn take(&self, target: LockTarget, give_up: &dyn Fn() -> Result<()>) -> Result<OperationLock> {
        let lock = OperationLock { locks: self.clone(), ticket: fresh_id() };
        let (queue, changed) = &*self.0;
        let mut queue = queue.lock();
        queue.push_back((lock.ticket, target));
        loop {
            MutexGuard::unlocked(&mut queue, give_up)?;
            let place = queue.iter().position(|(ticket, _)| *ticket == lock.ticket).expect("it is queued");
            let own = &queue[place].1;
            let conflicts = |other| other == own || [other, own].contains(&&LockTarget::Everything);
            if !queue.range(..place).any(|(_, other)| conflicts(other)) {
                drop(queue);
                return Ok(lock);
            }
            changed.wait_for(&mut queue, PATIENCE);
        }
    }
}

impl Drop for OperationLock {
    fn drop(&mut self) {
        self.locks.0.0.lock().retain(|(ticket, _)| *ticket != self.ticket);
        self.locks.0.1.notify_all();
    }
}
