//! Whom the gate lets have a new lease. A pool asks under the lock that [`LeaseSource::open_leases`] takes, so
//! either a cut's search finds the lease, or the pool finds the cut.
//!
//! [`LeaseSource::open_leases`]: super::LeaseSource::open_leases

use super::{CutPhase, Gate, Touch};
use crate::error::Result;

pub(crate) struct Admission<'a> {
    gate: &'a Gate,
    /// The owners and callers that had a lease a moment ago. Empty unless a cut was draining.
    holders: Vec<u64>,
}

impl Gate {
    /// Whether nothing stands in the way of such a lease, whoever asks.
    #[inline]
    pub fn admits_anyone(&self, touch: &Touch) -> bool {
        self.is_open() || {
            let state = self.state.lock();
            !state.closed && !state.suspended && state.phase(touch).is_none()
        }
    }

    /// Called with no pool lock held.
    pub fn admission(&self) -> Result<Admission<'_>> {
        self.check_not_closed()?;
        let mut holders = Vec::new();
        if !self.is_open() && self.state.lock().cuts.values().any(|cut| cut.phase == CutPhase::Draining) {
            holders.extend(self.open_leases().iter().flat_map(|lease| lease.ids()));
        }
        Ok(Admission { gate: self, holders })
    }

    /// Refuses a lease to a callback while suspended, since the resume would have to wait for the callback.
    pub fn check_may_await_lease(&self, caller: u64) -> Result<()> {
        if self.is_open() { Ok(()) } else { self.state.lock().check_may_await_resume(caller) }
    }

    /// Why such leases are held, if they are.
    pub fn obstacle(&self, touch: &Touch) -> Option<&'static str> {
        let state = self.state.lock();
        if state.suspended {
            return Some("the runtime is suspended");
        }
        state.phase(touch).map(|_| "a checkpoint, restore or suspend is under way")
    }
}

impl Admission<'_> {
    /// `ids` are the owner and the callers on whose behalf it asks.
    pub fn admits(&self, ids: &[u64], touch: &Touch) -> bool {
        if self.gate.is_open() {
            return true;
        }
        let mut state = self.gate.state.lock();
        let passes = match state.phase(touch) {
            None => true,
            Some(CutPhase::Draining) if ids.iter().any(|id| self.holders.contains(id)) => true,
            Some(_) => ids.iter().any(|&id| state.is_in_callback(id)),
        };
        if !passes {
            state.refuse(touch);
        }
        passes && !state.suspended && !state.closed
    }
}
