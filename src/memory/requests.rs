//! Asking for regions to be on the device, and for room beside them.
//!
//! A request pins nothing. It stands in a queue, and the [`Pager`] tries to keep it met for as long as it stands.
//! So whoever waits holds no memory that another could be waiting for.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed, Ordering::SeqCst};
use std::sync::{Arc, OnceLock, Weak};
use std::task::Waker;
use std::time::{Duration, Instant};

use super::{Region, Regions};
use crate::error::Error;
use crate::gate::{Gate, fresh_id};
use crate::sync::Mutex;

/// What evicts and wakes regions. [`crate::residency`] implements it.
pub(crate) trait Pager: Send + Sync + 'static {
    /// Has the requests looked at soon, on another thread. Called under locks, so it only signals.
    fn review(&self);

    /// Moves copies of regions out of pinned memory until `bytes` more would fit.
    fn make_host_room(&self, bytes: u64);
}

#[derive(Clone, Default)]
pub(crate) struct Need {
    pub regions: Regions,
    /// A device, and the bytes that it must have free.
    pub room: Option<(usize, u64)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Goal {
    /// An acquire. Its room is a reservation.
    Lease,
    /// A call or an allocation that has failed, and is tried again as soon as this is met.
    Call,
    Prefetch,
    /// A prefetch that ends with the regions pinned for good.
    Keep,
    /// The regions are to leave.
    Evict,
}

#[derive(Clone, Debug, Default)]
pub(crate) enum Verdict {
    #[default]
    Waiting,
    Met,
    /// No eviction would make the room, though closing buffers might.
    Short(Error),
    Failed(Error),
}

/// A request as the pager sees it.
pub(crate) struct Queued {
    pub id: u64,
    pub terms: RequestTerms,
    pub progress: Mutex<RequestProgress>,
    pub waker: Waker,
}

#[derive(Clone)]
pub(crate) struct RequestTerms {
    pub need: Need,
    pub goal: Goal,
    /// Its caller already holds room or is holding up other work. It must not wait for a busy region, whose holder
    /// could be waiting for it in turn.
    pub impatient: bool,
    pub since: Instant,
    pub timeout: Duration,
    /// The figures showed room, and the driver then refused the allocation. So something has to be evicted whatever
    /// they say.
    pub distrusts: bool,
}

#[derive(Default)]
pub(crate) struct RequestProgress {
    pub verdict: Verdict,
    pub met_at: Option<Instant>,
    /// It has been looked at, and was not met.
    pub has_waited: bool,
    /// Its place in the queue, if it has been sent to the back.
    pub requeued_at: Option<Instant>,
    /// If it distrusts the figures: the free memory that the card must show, which is more than when the driver
    /// refused.
    pub least_room: Option<i64>,
    pub pressure: PressureStage,
    pub readiness: Readiness,
}

/// What a queued acquire lacks, as its pool last saw it.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Readiness {
    /// It lacks a context. Its reservation is left out of the plan, or scopes would leave for room that cannot be used
    /// yet.
    #[default]
    Queued,
    /// A context is free, and its scopes are not on the device.
    LacksScopes,
    /// A context is free, and its reservation does not fit.
    LacksRoom,
}

/// How far the application has been asked to free memory for a request whose caller cannot ask for itself.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum PressureStage {
    #[default]
    Unasked,
    Asking,
    Asked,
}

/// Leaves the queue when it is dropped.
pub(crate) struct RoomRequest {
    requests: Arc<RoomRequests>,
    queued: Arc<Queued>,
    /// The regions that were not on the device when it was made.
    missed: Regions,
}

#[derive(Default)]
pub(crate) struct RoomRequests {
    queue: Mutex<HashMap<u64, Arc<Queued>>>,
    /// The regions that have been made or have ended since the pager last looked.
    news: Mutex<Vec<Arc<Region>>>,
    /// A request may be waiting for room, so the pager wants to hear when there could be more.
    contended: AtomicBool,
    clock: AtomicU64,
    pager: OnceLock<Weak<dyn Pager>>,
}

impl Need {
    /// Says on an error which regions its call needs, all at once.
    pub fn attach<'a>(error: &Error, regions: impl Iterator<Item = &'a Arc<Region>>) -> Error {
        let regions: Regions = regions.cloned().collect();
        if regions.is_empty() { error.clone() } else { error.attach(regions) }
    }
}

impl RequestTerms {
    pub fn new(need: Need, goal: Goal, timeout: Duration) -> RequestTerms {
        RequestTerms { need, goal, impatient: false, since: Instant::now(), timeout, distrusts: false }
    }
}

/// Whether a request for these owners and callers is [impatient](RequestTerms::impatient): one of them holds a region
/// or a reservation, or the current caller is inside a call or a callback.
pub(crate) fn is_impatient(gate: &Gate, ids: &[u64]) -> bool {
    Gate::is_inside_call()
        || gate.callback_scope().is_some()
        || gate.open_leases().iter().any(|lease| lease.holds_room_for(ids))
}

impl RoomRequests {
    pub fn set_pager(&self, pager: Weak<dyn Pager>) {
        self.pager.get_or_init(|| pager);
    }

    pub(super) fn pager(&self) -> Option<Arc<dyn Pager>> {
        self.pager.get()?.upgrade()
    }

    /// `waker` is woken, with no lock held, whenever the verdict changes.
    pub fn submit(self: &Arc<Self>, terms: RequestTerms, waker: Waker) -> RoomRequest {
        let (regions, goal) = (&terms.need.regions, terms.goal);
        if goal != Goal::Evict {
            regions.iter().for_each(|region| region.touch());
        }
        if goal == Goal::Lease {
            regions.iter().for_each(|region| region.add_waiter());
        }
        let queued = Arc::new(Queued { id: fresh_id(), terms, progress: Mutex::default(), waker });
        self.queue.lock().insert(queued.id, queued.clone());
        let RequestTerms { need, impatient, .. } = &queued.terms;
        let missed: Regions =
            need.regions.iter().filter(|region| !region.admits_lease(*impatient)).cloned().collect();
        // A lease that waits only for a context just keeps its place.
        if goal != Goal::Lease || !missed.is_empty() {
            self.review();
        }
        let counts = matches!(goal, Goal::Lease | Goal::Call);
        RoomRequest { requests: self.clone(), queued, missed: if counts { missed } else { Regions::new() } }
    }

    pub fn review(&self) {
        if let Some(pager) = self.pager() {
            pager.review();
        }
    }

    #[inline]
    pub fn is_contended(&self) -> bool {
        self.contended.load(SeqCst)
    }

    #[inline]
    pub fn room_may_have_grown(&self) {
        if self.is_contended() {
            self.review();
        }
    }

    /// The pager sets it before it looks at any region, so that one which then falls idle is not missed.
    pub fn set_contended(&self, contended: bool) {
        self.contended.store(contended, SeqCst);
    }

    pub fn queued(&self) -> Vec<Arc<Queued>> {
        self.queue.lock().values().cloned().collect()
    }

    pub fn is_empty(&self) -> bool {
        self.queue.lock().is_empty() && self.news.lock().is_empty()
    }

    pub fn take_news(&self) -> Vec<Arc<Region>> {
        std::mem::take(&mut self.news.lock())
    }

    pub(super) fn report(&self, region: &Arc<Region>) {
        self.news.lock().push(region.clone());
        self.room_may_have_grown();
    }

    /// The next stamp for least-recently-used order, for a region whose last was `previous`. The newest keeps its
    /// stamp, so that using one region again and again writes to nothing shared.
    #[inline]
    pub fn stamp(&self, previous: u64) -> u64 {
        if previous != 0 && previous == self.clock.load(Relaxed) {
            previous
        } else {
            self.clock.fetch_add(1, Relaxed) + 1
        }
    }
}

impl RoomRequest {
    pub fn terms(&self) -> &RequestTerms {
        &self.queued.terms
    }

    pub fn verdict(&self) -> Verdict {
        self.queued.progress.lock().verdict.clone()
    }

    /// Whether the pager has considered its reservation, and did not tell it to wait.
    pub fn is_cleared(&self) -> bool {
        let progress = self.queued.progress.lock();
        progress.readiness == Readiness::LacksRoom && !matches!(progress.verdict, Verdict::Waiting)
    }

    pub fn set_readiness(&self, readiness: Readiness) {
        let mut progress = self.queued.progress.lock();
        let has_changed = std::mem::replace(&mut progress.readiness, readiness) != readiness;
        if has_changed && readiness != Readiness::Queued {
            if matches!(progress.verdict, Verdict::Met) {
                progress.verdict = Verdict::Waiting;
            }
            drop(progress);
            self.requests.review();
        }
    }

    pub fn has_waited(&self) -> bool {
        self.queued.progress.lock().has_waited
    }

    pub fn has_missed(&self) -> bool {
        !self.missed.is_empty()
    }
}

impl Drop for RoomRequest {
    fn drop(&mut self) {
        self.requests.queue.lock().remove(&self.queued.id);
        let (terms, met_at) = (self.terms(), self.queued.progress.lock().met_at);
        let waited = met_at.unwrap_or_else(Instant::now).saturating_duration_since(terms.since);
        self.missed.iter().for_each(|region| region.count_miss(waited));
        if terms.goal == Goal::Lease {
            terms.need.regions.iter().for_each(|region| region.remove_waiter());
        }
        self.requests.room_may_have_grown();
    }
}
