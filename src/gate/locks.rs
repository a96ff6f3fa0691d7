//! Locks on scopes. Related scopes are served in order of arrival, and unrelated ones never meet.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::fresh_id;
use crate::error::Result;
use crate::prefix::{ByPrefix, PrefixMap};
use crate::sync::{Mutex, Signal};

/// For each scope, the tickets of its holder and its waiters, oldest first.
type Queues = PrefixMap<VecDeque<(u64, Arc<Signal>)>>;

#[derive(Clone, Default)]
pub(crate) struct ScopeLocks(Arc<Mutex<Queues>>);

pub(crate) struct ScopeLock {
    locks: ScopeLocks,
    prefix: Arc<str>,
    ticket: u64,
}

impl ScopeLocks {
    /// Waits for the lock, or gives `None` at the deadline. `give_up` is called with no lock held, and with whether the
    /// lock is still taken. Its error ends the wait.
    pub fn take(
        &self,
        prefix: Arc<str>,
        deadline: Option<Instant>,
        give_up: &dyn Fn(bool) -> Result<()>,
    ) -> Result<Option<ScopeLock>> {
        let (signal, mut queues) = (Arc::<Signal>::default(), self.0.lock());
        let ticket = fresh_id();
        queues.entry(prefix.clone()).or_default().push_back((ticket, signal.clone()));
        drop(queues);
        let lock = ScopeLock { locks: self.clone(), prefix, ticket };
        loop {
            let seen = signal.seen();
            let waits = self.0.lock().related(&lock.prefix).any(|(_, queue)| queue[0].0 < ticket);
            give_up(waits)?;
            if !waits {
                return Ok(Some(lock));
            }
            let Some(left) = time_left(deadline) else { return Ok(None) };
            signal.wait(seen, left);
        }
    }
}

/// `None` once the deadline has passed.
pub(crate) fn time_left(deadline: Option<Instant>) -> Option<Duration> {
    deadline.map_or(Some(Duration::MAX), |deadline| deadline.checked_duration_since(Instant::now()))
}

impl Drop for ScopeLock {
    fn drop(&mut self) {
        let mut queues = self.locks.0.lock();
        let queue = queues.get_mut(&self.prefix).expect("a lock is queued until it is dropped");
        queue.remove(queue.partition_point(|(ticket, _)| *ticket < self.ticket));
        if queue.is_empty() {
            queues.remove(&self.prefix);
        }
        queues.related(&self.prefix).for_each(|(_, queue)| queue[0].1.raise());
    }
}
