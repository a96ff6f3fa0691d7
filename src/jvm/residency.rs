//! `NativeResidency`: where evictable scopes are, and moving them.

use super::events::{Event, complete, post};
use crate::memory::Residency;
use crate::residency::Moved;
use crate::runtime::Scope;

/// Has Java hear of every wake and eviction.
pub(super) fn report_moves(root: &Scope) {
    root.core().pager.observe(|&Moved { scope, from, to, bytes, elapsed }| {
        post(Event::Moved(format!("{}\0{}\0{bytes}\0{}\0{scope}", from as u8, to as u8, elapsed.as_nanos())));
    });
}

natives! { NativeResidency;
    /// The ordinal.
    plain fn residency(scope: Scope) -> i32 {
        scope.check_open().map(|()| scope.residency() as i32)
    }

    /// The device for a lease that names it, or -1. With `evictable_only`, a plain scope has none.
    plain fn home(scope: Scope, evictable_only: bool) -> i32 {
        Ok(if evictable_only { scope.set().home() } else { scope.home() }.map_or(-1, |device| device as i32))
    }

    /// The figures, for the constructor of `ResidencyStats`.
    plain fn stats(scope: Scope) -> Vec<i64> {
        let (stats, places) = (scope.residency_stats(), [Residency::Device, Residency::Host, Residency::Disk]);
        let counts = [stats.hits, stats.misses, stats.wait_time.as_nanos() as u64, stats.wakes, stats.evictions, stats.copied_bytes];
        let all = counts.into_iter().chain(places.map(|it| stats.scopes(it))).chain(places.map(|it| stats.bytes(it)));
        Ok(all.map(|figure| figure as i64).collect())
    }

    gated fn prefetch(scope: Scope, future: u64) {
        scope.prefetch().map(|completion| complete(future, completion))
    }

    gated fn evict(scope: Scope, future: u64) {
        scope.evict().map(|completion| complete(future, completion))
    }

    gated fn pin(scope: Scope, future: u64) {
        scope.pin().map(|completion| complete(future, completion))
    }

    plain fn unpin(scope: Scope) {
        scope.unpin();
        Ok(())
    }
}
