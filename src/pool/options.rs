//! The choices for a pool and for one acquire.

use std::sync::Arc;
use std::time::Duration;

use crate::backend::StreamPriority;
use crate::error::{Result, ensure};
use crate::memory::{ScopeSet, no_such_device};

/// The most contexts that a pool can have on one device.
const MOST_CONTEXTS: usize = 4096;

/// An acquire's priority is at most this far from 0.
pub(super) const MOST_PRIORITY: i32 = 8;
const LONGEST_AGEING: Duration = Duration::from_secs(3600);

/// Which device an owner gets when it names none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Affinity {
    /// The next in turn on its first use, and the same one from then on.
    #[default]
    RoundRobin,
    /// The one with the fewest holders and waiters, unless it already holds a context.
    LeastLoaded,
    /// Always this one.
    Pinned(usize),
}

/// How to make a [`Pool`](super::Pool). The default is a limited pool of 32 that grows by 16 up to 96.
#[derive(Clone, Debug)]
pub struct PoolOptions {
    pub(crate) name: Option<String>,
    /// At the cap, share a context rather than wait.
    pub(crate) shares: bool,
    pub(crate) size: usize,
    pub(crate) growth: usize,
    pub(crate) max_size: usize,
    timeout: Option<Duration>,
    idle_timeout: Option<Duration>,
    pub(crate) affinity: Affinity,
    pub(crate) priority: StreamPriority,
    pub(super) overtaking: Duration,
    pub(super) ageing: Duration,
}

impl Default for PoolOptions {
    fn default() -> Self {
        PoolOptions::limited(32, 96)
    }
}

impl PoolOptions {
    /// Exclusive contexts: `size` on each device, growing up to `max_size`, after which callers wait in order.
    pub fn limited(size: usize, max_size: usize) -> Self {
        PoolOptions {
            name: None,
            shares: false,
            size,
            growth: 16,
            max_size,
            timeout: None,
            idle_timeout: None,
            affinity: Affinity::default(),
            priority: StreamPriority::default(),
            overtaking: Duration::ZERO,
            ageing: Duration::from_secs(1),
        }
    }

    /// A context for each owner, made on demand. Past the cap owners share them, and nobody waits for one.
    pub fn basic(max_contexts_per_device: usize) -> Self {
        PoolOptions { shares: true, growth: 1, ..PoolOptions::limited(0, max_contexts_per_device) }
    }

    /// What messages call the pool.
    pub fn name(self, name: impl Into<String>) -> Self {
        PoolOptions { name: Some(name.into()), ..self }
    }

    /// How many contexts are added at a time.
    pub fn growth(self, growth: usize) -> Self {
        PoolOptions { growth, ..self }
    }

    /// How long an acquire waits unless it says otherwise. The default is the `acquireTimeout` setting,
    /// or 30 seconds.
    pub fn timeout(self, timeout: Duration) -> Self {
        PoolOptions { timeout: Some(timeout), ..self }
    }

    /// How long a context may be idle before its streams and scratch are freed, and the pool shrinks back
    /// towards its size. The default is the `idleTimeout` setting, or 10 minutes.
    pub fn idle_timeout(self, idle_timeout: Duration) -> Self {
        PoolOptions { idle_timeout: Some(idle_timeout), ..self }
    }

    /// Which device an owner gets when it names none.
    pub fn affinity(self, affinity: Affinity) -> Self {
        PoolOptions { affinity, ..self }
    }

    /// The priority of the contexts' streams.
    pub fn priority(self, priority: StreamPriority) -> Self {
        PoolOptions { priority, ..self }
    }

    /// Lets a running thread take its last context again, ahead of the waiters, until the first of them has been first
    /// for this long. A long queue divides it. A millisecond suits. With zero, the default, order is strict.
    pub fn overtaking(self, overtaking: Duration) -> Self {
        PoolOptions { overtaking, ..self }
    }

    /// How much waiting one level of [priority](AcquireOptions::priority) is worth: a second by default, an hour at most.
    pub fn ageing(self, ageing: Duration) -> Self {
        PoolOptions { ageing, ..self }
    }

    /// Fills in the timeouts that were not set.
    pub(crate) fn or_timeouts(self, acquire: Option<Duration>, idle: Option<Duration>) -> Self {
        PoolOptions { timeout: self.timeout.or(acquire), idle_timeout: self.idle_timeout.or(idle), ..self }
    }

    pub(crate) fn wait_limit(&self) -> Duration {
        self.timeout.unwrap_or(Duration::from_secs(30))
    }

    pub(super) fn idle_limit(&self) -> Duration {
        self.idle_timeout.unwrap_or(Duration::from_secs(600))
    }

    pub(super) fn check(&self, devices: usize) -> Result<()> {
        let PoolOptions { size, max_size, .. } = *self;
        ensure!(
            (1..=MOST_CONTEXTS).contains(&max_size),
            InvalidArgument,
            "a pool's most contexts per device must be from 1 to {MOST_CONTEXTS}, not {max_size}"
        );
        ensure!(
            size <= max_size,
            InvalidArgument,
            "a pool's size, {size}, cannot exceed its maximum, {max_size}"
        );
        ensure!(self.growth > 0, InvalidArgument, "a pool's growth must be at least 1");
        ensure!(
            self.ageing <= LONGEST_AGEING,
            InvalidArgument,
            "a pool's ageing is at most an hour, not {:?}",
            self.ageing
        );
        match self.affinity {
            Affinity::Pinned(device) if device >= devices => Err(no_such_device(device, devices)),
            _ => Ok(()),
        }
    }
}

/// The rarer choices for one acquire.
#[derive(Clone, Debug, Default)]
pub struct AcquireOptions {
    pub(crate) device: Option<usize>,
    pub(crate) timeout: Option<Duration>,
    pub(crate) reserve: u64,
    pub(crate) priority: i32,
    pub(crate) scopes: Option<Arc<ScopeSet>>,
    /// A caller whose open leases let this acquire through a cut that is waiting for them; or 0.
    pub(crate) sponsor: u64,
}

impl AcquireOptions {
    /// The pool's defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// The device that was asked for, or else that of an evictable scope that was named.
    pub(super) fn chosen_device(&self) -> Option<usize> {
        self.device.or_else(|| self.scopes.as_ref()?.home())
    }

    /// The device, in place of the pool's affinity.
    pub fn device(self, device: usize) -> Self {
        AcquireOptions { device: Some(device), ..self }
    }

    /// How long to wait, in place of the pool's timeout.
    pub fn timeout(self, timeout: Duration) -> Self {
        AcquireOptions { timeout: Some(timeout), ..self }
    }

    /// From -8 to 8, and 0 by default. It queues as if it had come one [`ageing`](PoolOptions::ageing) earlier for each
    /// level, so it passes those of lower priority who have not waited that long.
    pub fn priority(self, priority: i32) -> Self {
        AcquireOptions { priority, ..self }
    }

    /// Also waits until this many bytes of device memory fit beside other leases' reservations.
    pub fn reserve_bytes(self, bytes: u64) -> Self {
        AcquireOptions { reserve: bytes, ..self }
    }
}
