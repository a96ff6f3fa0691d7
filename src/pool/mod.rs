//! Pools of contexts.
//!
//! A pool makes no driver call: a context's streams appear on its first use. What a pool keeps is who holds
//! what, in two tiers.
//!
//! - **Stripes** ([`stripe`]), chosen by owner. A context stays in the stripe of its last holder, so an owner
//!   that comes back finds it with one uncontended lock.
//! - **The table** ([`table`]), behind one lock: where each context is, and who is waiting. A context changes
//!   stripe only under this lock.
//!
//! A waiter is counted before the stripes are searched for it, and a release reads that count after it has
//! made its context idle. So either the search finds the context or the release finds the waiter. A pool may allow
//! [`overtaking`].

mod api;
mod context;
mod inner;
#[cfg(test)]
mod model;
mod options;
mod overtaking;
mod owner;
mod report;
mod room;
mod stripe;
mod table;
mod upkeep;

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

pub use api::{Acquire, Pool};
#[cfg(feature = "jvm")]
pub(crate) use context::Part;
pub use context::{Context, Lease};
pub(crate) use inner::{Attempt, PoolInner, Request, Ticket};
pub use options::{AcquireOptions, Affinity, PoolOptions};
pub use owner::Owner;
pub use report::PoolStats;
pub(crate) use stripe::Token;

use crate::error::Result;
use crate::gate::Gate;
use crate::memory::Device;

/// A runtime's pools, and what they share.
pub(crate) struct Pools {
    gate: Arc<Gate>,
    devices: Vec<Device>,
    all: Mutex<Vec<Weak<PoolInner>>>,
    started: Instant,
    /// Milliseconds from `started` to the last tick. Reading the real clock would double the cost of a lease.
    clock: AtomicU64,
}

impl Pools {
    pub fn new(gate: Arc<Gate>, devices: Vec<Device>) -> Arc<Pools> {
        Arc::new(Pools {
            gate,
            devices,
            all: Mutex::default(),
            started: Instant::now(),
            clock: AtomicU64::new(0),
        })
    }

    pub fn create(self: &Arc<Self>, options: PoolOptions) -> Result<Pool> {
        self.gate.check_not_closed()?;
        options.check(self.devices.len())?;
        let inner = PoolInner::new(self.clone(), options);
        self.gate.add_lease_source(Arc::downgrade(&inner) as Weak<_>);
        let mut all = self.all.lock();
        all.retain(|inner| inner.strong_count() > 0);
        all.push(Arc::downgrade(&inner));
        Ok(Pool::new(inner))
    }

    /// The pools that are open, oldest first.
    pub fn open(&self) -> Vec<Arc<PoolInner>> {
        self.all.lock().iter().filter_map(Weak::upgrade).filter(|inner| !inner.is_closed()).collect()
    }

    /// Advances the clock and does each pool's upkeep. Called many times a second.
    pub fn tick(&self) {
        self.clock.store(self.started.elapsed().as_millis() as u64, Relaxed);
        self.open().iter().for_each(|inner| inner.tick());
    }

    pub fn close(&self) {
        self.open().iter().for_each(|inner| inner.close());
    }

    #[inline]
    fn now(&self) -> u64 {
        self.clock.load(Relaxed)
    }

    /// The real clock.
    fn micros(&self) -> u64 {
        self.started.elapsed().as_micros() as u64
    }

    fn age(&self, stamp: u64) -> Duration {
        Duration::from_millis(self.now().saturating_sub(stamp))
    }
}
