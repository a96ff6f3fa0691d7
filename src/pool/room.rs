//! The memory side of a queued acquire: its scopes' residency, and its reservation.
//!
//! A waiter pins and reserves nothing until the moment it gets its context. Until then it has only a
//! [`RoomRequest`], and the pool passes over it while its scopes are away.

use std::sync::{Arc, Weak};
use std::task::Wake;

use super::table::{Refusal, Waiter};
use super::{PoolInner, Request};
use crate::error::{Bytes, Error};
use crate::memory::{Goal, LeasedScopes, Need, Readiness, RequestTerms, RoomRequest, Verdict};

struct Serve(Weak<PoolInner>, usize);

impl Wake for Serve {
    fn wake(self: Arc<Self>) {
        if let Some(pool) = self.0.upgrade() {
            pool.serve(self.1, true);
        }
    }
}

impl Request {
    pub(super) fn is_resident(&self) -> bool {
        self.scopes.as_ref().is_none_or(|scopes| scopes.is_resident(self.nested))
    }
}

impl Waiter {
    /// Why its scopes or its reservation cannot be had at all.
    pub fn failure(&self) -> Option<Error> {
        let Verdict::Failed(error) = self.room.as_ref()?.verdict() else { return None };
        Some(Error::new(error.kind(), error.to_string()))
    }
}

impl PoolInner {
    /// Asks for a waiter's scopes and for room beside them, unless it has, and says what else it is waiting for.
    pub(super) fn ask_for_room(&self, waiter: &mut Waiter, readiness: Option<Readiness>) {
        let Request { scopes, device, reserve, nested, .. } = &waiter.request;
        let asked = waiter.room.get_or_insert_with(|| {
            let regions = scopes.as_ref().map(|scopes| scopes.regions.clone()).unwrap_or_default();
            let room = (*reserve > 0).then_some((*device, *reserve));
            let terms = RequestTerms::new(Need { regions, room }, Goal::Lease, waiter.timeout);
            let terms = RequestTerms { impatient: *nested, since: waiter.since, ..terms };
            let waker = Arc::new(Serve(self.this.clone(), *device)).into();
            self.heap(*device).shared.requests.submit(terms, waker)
        });
        readiness.into_iter().for_each(|readiness| asked.set_readiness(readiness));
    }

    /// Pins a waiter's scopes and makes its reservation, or does neither.
    pub(super) fn take_room(
        &self,
        Waiter { request, room, .. }: &Waiter,
    ) -> Result<Option<LeasedScopes>, Refusal> {
        let heap = self.heap(request.device);
        // While others wait for room, only the planner knows whose it is.
        let must_ask =
            request.reserve > 0 && heap.shared.requests.is_contended() && heap.shared.names.has_regions();
        if (must_ask && !room.as_ref().is_some_and(RoomRequest::is_cleared))
            || !heap.try_reserve(request.reserve)
        {
            return Err(Refusal::NoBytes);
        }
        let is_hit = !room.as_ref().is_some_and(RoomRequest::has_missed);
        request.scopes.clone().map(|scopes| scopes.lease(request.nested, true, is_hit)).transpose().map_err(
            |_| {
                heap.end_reservation(request.reserve);
                Refusal::Evicted
            },
        )
    }

    /// What a waiter that has timed out was lacking, if that was memory.
    pub(super) fn lack(&self, Waiter { request, room, .. }: &Waiter) -> Option<String> {
        let budget = || self.heap(request.device).describe_budget();
        let shortage = match room.as_ref().map(RoomRequest::verdict) {
            Some(Verdict::Short(error)) => Some(error.to_string()),
            _ => None,
        };
        if !request.is_resident() {
            let cause = shortage.unwrap_or_else(|| {
                format!(
                    "it was still waking, or waiting for other scopes' leases to close, with {}",
                    budget()
                )
            });
            return Some(format!("Its {} did not reach the device in time: {cause}", request.touch()));
        }
        let cause =
            shortage.map(|cause| format!(". Nothing could make the room: {cause}")).unwrap_or_default();
        (request.reserve > 0)
            .then(|| format!("It also needs {}, with {}{cause}", Bytes(request.reserve), budget()))
    }
}
