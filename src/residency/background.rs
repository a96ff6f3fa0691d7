//! Prefetches, pins and evictions that the application asks for, which go on whether or not it waits.

use std::sync::Arc;
use std::task::Wake;

use parking_lot::Mutex;

use super::RegionPager;
use crate::error::{Error, Result, err};
use crate::gate::Caller;
use crate::memory::{Goal, Need, Regions, RequestTerms, RoomRequest, Verdict, is_impatient};
use crate::stream::Completion;

type Finish = Box<dyn FnOnce(Result<()>) + Send>;

/// Completes a future when its request has a verdict. It is that request's waker, so the queue keeps it alive until
/// then.
#[derive(Default)]
struct BackgroundRequest(Mutex<Option<(RoomRequest, Finish)>>);

impl Wake for BackgroundRequest {
    fn wake(self: Arc<Self>) {
        let mut background = self.0.lock();
        let outcome = match background.as_ref().map(|(request, _)| request.verdict()) {
            Some(Verdict::Met) => Ok(()),
            // The error loses its detail, or a retry loop around the caller would take it for a shortage of its own.
            Some(Verdict::Failed(error)) => Err(Error::new(error.kind(), error.to_string())),
            _ => return,
        };
        let ended = background.take();
        drop(background);
        if let Some((request, finish)) = ended {
            drop(request);
            finish(outcome);
        }
    }
}

impl RegionPager {
    pub fn start(&self, goal: Goal, regions: Regions) -> Result<Completion> {
        let (shared, (completion, finish)) = (&self.memory.shared, Completion::pending());
        if regions.is_empty() {
            finish(Ok(()));
            return Ok(completion);
        }
        let caller = Caller::current().id;
        shared.gate.check_may_await_lease(caller)?;
        if goal == Goal::Evict {
            let leases = shared.gate.open_leases();
            let own = || leases.iter().filter(|lease| lease.holder() == caller);
            if let Some(region) =
                regions.iter().find(|region| own().any(|lease| lease.names_part_of(&region.prefix)))
            {
                return Err(err!(
                    InvalidState,
                    "cannot evict scope {:?} inside a lease that names it",
                    region.name()
                ));
            }
        }
        // Only a pin can be impatient. A prefetch's caller need not wait for it, and may go on to close its lease.
        let impatient = goal == Goal::Keep && is_impatient(&shared.gate, &[caller]);
        let terms = RequestTerms {
            impatient,
            ..RequestTerms::new(Need { regions, room: None }, goal, shared.limits.wait())
        };
        let background = Arc::<BackgroundRequest>::default();
        let mut slot = background.0.lock();
        *slot = Some((shared.requests.submit(terms, background.clone().into()), Box::new(finish)));
        Ok(completion)
    }
}
