//! Residency, as a scope offers it. Each call acts on the evictable scope that this one is or is in, or else on all
//! of those inside it.

use super::Scope;
use crate::error::{Result, ensure};
use crate::memory::{Goal, Regions, Residency, ResidencyStats};
use crate::stream::Completion;

impl Scope {
    fn regions(&self) -> Regions {
        match &self.set().regions {
            own if own.is_empty() && !self.is_closed() => {
                self.core().memory.shared.names.regions(self.prefix()).into()
            }
            own => own.clone(),
        }
    }

    fn start(&self, goal: Goal) -> Result<Completion> {
        self.check_open()?;
        self.core().pager.start(goal, self.regions())
    }

    /// Where its bytes are now. Of several evictable scopes, the farthest from the device.
    pub fn residency(&self) -> Residency {
        self.regions().iter().map(|region| region.residency()).max().unwrap_or(Residency::Device)
    }

    /// Its hits, moves and waits. The root's include those of scopes that have closed.
    pub fn residency_stats(&self) -> ResidencyStats {
        match self.prefix().is_empty() {
            true => self.core().pager.stats(),
            false => self.regions().iter().map(|region| region.stats()).sum(),
        }
    }

    /// Starts bringing it to the device, evicting others if need be. It may leave again as any other.
    pub fn prefetch(&self) -> Result<Completion> {
        self.start(Goal::Prefetch)
    }

    /// Starts moving it off the device, once its open leases have ended. It is an error if it is pinned, or is not
    /// evictable.
    pub fn evict(&self) -> Result<Completion> {
        self.check_open()?;
        ensure!(
            !self.regions().is_empty(),
            InvalidState,
            "scope {:?} is not evictable; open it with that option",
            self.name()
        );
        self.start(Goal::Evict)
    }

    /// As [`prefetch`](Self::prefetch), but from its completion until [`unpin`](Self::unpin) it is never evicted.
    pub fn pin(&self) -> Result<Completion> {
        self.start(Goal::Keep)
    }

    /// Lets it be evicted again, however often it was pinned.
    pub fn unpin(&self) {
        self.regions().iter().for_each(|region| region.keep(false));
    }

    /// The device that has most of it, or else that of its first buffer.
    #[cfg(feature = "jvm")]
    pub(crate) fn home(&self) -> Option<usize> {
        self.set()
            .home()
            .or_else(|| Some(self.core().memory.shared.names.first_under(self.prefix())?.device()))
    }
}
