//! What happens when memory runs out, or a buffer's scope is not on the device. The policy lives here, apart from
//! the allocator, and runs with no lock or pass held.
//!
//! The heap has already drained pending frees and given up empty pieces when it reports a shortage. Then: evict
//! scopes; take back contexts' scratch; wait for memory that a checkpoint borrowed; have the embedder collect
//! garbage and call the application; and only then fail.
//!
//! Those steps are the *ladder*. A Java thread does not wait in here: it gets an error, waits or runs the embedder's
//! steps in Java, and calls again. Its place on the ladder is kept from one call to the next, until
//! [`Shared::stop_waiting`].

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::task::{Wake, Waker};
use std::time::{Duration, Instant};

use super::{Goal, Heap, Need, Regions, RequestTerms, RoomRequest, Shared, Verdict, is_impatient};
use crate::error::{Detail, Error, ErrorKind, Result, err};
use crate::gate::{Caller, Gate, Touch, would_block};

/// Device memory that a checkpoint has borrowed and will give back without anyone's help.
pub(crate) struct Loan {
    heap: Arc<Heap>,
    bytes: u64,
}

impl Drop for Loan {
    fn drop(&mut self) {
        let shared = &self.heap.shared;
        self.heap.lent.fetch_sub(self.bytes, SeqCst);
        shared.loans.fetch_sub(1, SeqCst);
        shared.repaid.fetch_add(1, SeqCst);
        if shared.are_loans_wanted() {
            shared.gate.wake_callers();
        }
        shared.requests.room_may_have_grown();
    }
}

/// Keeps new loans from being made, or overlapping checkpoints could leave no moment without one.
struct LoansWanted(Arc<Shared>);

impl Drop for LoansWanted {
    fn drop(&mut self) {
        self.0.loans_wanted.fetch_sub(1, SeqCst);
    }
}

struct WakeCallers(Arc<Gate>);

impl Wake for WakeCallers {
    fn wake(self: Arc<Self>) {
        self.0.wake_callers();
    }
}

/// One call's place on the ladder.
pub(super) struct Ladder {
    since: Instant,
    need: Need,
    request: Option<RoomRequest>,
    /// The request was met, and the call has been tried since.
    tried: bool,
    /// Why evicting will not help.
    no_eviction: Option<Error>,
    has_waited: bool,
    trimmed: bool,
    loans_wanted: Option<LoansWanted>,
    repaid: u64,
}

enum LadderStep {
    Retry,
    Wait,
    /// The embedder's rungs are next, and after them this error.
    Relieve(Error),
    Fail(Error),
}

impl Heap {
    /// Notes that `bytes` are about to be mapped outside the arenas, unless the limits have no room for them. An
    /// allocation that runs short waits for the loan to be dropped.
    pub fn lend(self: &Arc<Self>, bytes: u64) -> Option<Loan> {
        let mut core = self.core.lock();
        if bytes > self.room_under_limit(&core) {
            self.drain_lanes(&mut core, true);
        }
        let to_map = self.room_to_map(&core).saturating_sub(core.backing.spare_bytes());
        if bytes <= self.room_under_limit(&core).min(to_map) { Some(self.loan(bytes)) } else { None }
    }

    /// Makes a loan with no check for room. One of 0 bytes only makes allocations that run short wait until it is
    /// dropped.
    pub(super) fn loan(self: &Arc<Self>, bytes: u64) -> Loan {
        self.shared.loans.fetch_add(1, SeqCst);
        self.lent.fetch_add(bytes, SeqCst);
        Loan { heap: self.clone(), bytes }
    }

    /// Runs `attempt` until it has its memory or nothing more can be done. It must change nothing before that.
    #[inline]
    pub fn with_retry<T>(&self, attempt: impl FnMut() -> Result<T>) -> Result<T> {
        self.with_retry_unless(&|| Ok(()), attempt)
    }

    /// [`Heap::with_retry`] that asks `give_up` while it waits.
    #[inline]
    pub fn with_retry_unless<T>(
        &self,
        give_up: &dyn Fn() -> Result<()>,
        attempt: impl FnMut() -> Result<T>,
    ) -> Result<T> {
        self.retry(Some(0), give_up, attempt)
    }

    /// [`Heap::with_retry`] from inside another library's frames, where the embedder can neither wait nor be called.
    pub fn with_native_retry<T>(&self, attempt: impl FnMut() -> Result<T>) -> Result<T> {
        Caller { embedded: false, ..Caller::current() }.run(|| self.retry(None, &|| Ok(()), attempt))
    }

    /// `step` is the embedder's next rung, or `None` to leave its rungs out.
    #[inline]
    fn retry<T>(
        &self,
        mut step: Option<u32>,
        give_up: &dyn Fn() -> Result<()>,
        mut attempt: impl FnMut() -> Result<T>,
    ) -> Result<T> {
        let mut ladder = None;
        loop {
            match attempt() {
                Err(error) if error.detail() != Detail::None => {
                    self.climb(&mut ladder, &mut step, &error, give_up)?
                }
                outcome => return outcome,
            }
        }
    }

    /// Returns once the call is worth trying again.
    #[cold]
    fn climb(
        &self,
        own: &mut Option<Ladder>,
        step: &mut Option<u32>,
        error: &Error,
        give_up: &dyn Fn() -> Result<()>,
    ) -> Result<()> {
        let (shared, caller) = (&self.shared, Caller::current());
        let set_aside = |own: &mut Option<Ladder>| {
            shared.ladders.lock().extend(own.take().map(|ladder| (caller.id, ladder)))
        };
        if error.detail() == Detail::WouldBlock {
            if caller.embedded {
                set_aside(own);
                return Err(error.clone());
            }
            shared.gate.changes().wait(shared.gate.changes().seen(), Duration::from_millis(1));
            return Ok(());
        }
        let earlier = || if caller.embedded { shared.ladders.lock().remove(&caller.id) } else { None };
        let ladder = own.get_or_insert_with(|| earlier().unwrap_or_else(Ladder::new));
        loop {
            let seen = shared.gate.changes().seen();
            match ladder.next(self, error) {
                LadderStep::Retry => return Ok(()),
                LadderStep::Fail(error) => return Err(error),
                LadderStep::Wait if caller.embedded => {
                    ladder.has_waited = true;
                    set_aside(own);
                    return Err(would_block());
                }
                LadderStep::Wait => {
                    shared.gate.check_not_closed().and_then(|()| give_up())?;
                    shared.gate.changes().wait(seen, Duration::MAX);
                }
                LadderStep::Relieve(error) => {
                    let had_waited = ladder.has_waited;
                    *ladder = Ladder { has_waited: had_waited, since: ladder.since, ..Ladder::new() };
                    if caller.embedded {
                        // Kept so that its timeout goes on running. A new ladder would wait all over again after each
                        // step.
                        if had_waited {
                            set_aside(own);
                        }
                        return Err(error);
                    }
                    let (Detail::Shortage { device, bytes } | Detail::HostShortage { device, bytes }) =
                        error.detail()
                    else {
                        return Err(error);
                    };
                    let next =
                        step.and_then(|step| shared.gate.embedder().relieve(device, bytes, step, false));
                    *step = Some(next.ok_or(error)?);
                    return Ok(());
                }
            }
        }
    }
}

impl Ladder {
    fn new() -> Ladder {
        Ladder {
            since: Instant::now(),
            need: Need::default(),
            request: None,
            tried: false,
            no_eviction: None,
            has_waited: false,
            trimmed: false,
            loans_wanted: None,
            repaid: 0,
        }
    }

    fn next(&mut self, heap: &Heap, error: &Error) -> LadderStep {
        let shared = &heap.shared;
        if self.no_eviction.is_none()
            && let Some(step) = self.evict(heap, error)
        {
            return step;
        }
        let repaid = shared.repaid.load(SeqCst);
        if !std::mem::replace(&mut self.trimmed, true) && error.detail() != Detail::Evicted {
            self.repaid = repaid;
            return trim(heap, error).map_or_else(LadderStep::Fail, |()| LadderStep::Retry);
        }
        // A listener does not wait for loans: the checkpoint that has the loan may be waiting for that listener.
        if !matches!(error.detail(), Detail::HostShortage { .. }) && !shared.gate.is_in_listener() {
            self.loans_wanted.get_or_insert_with(|| {
                shared.loans_wanted.fetch_add(1, SeqCst);
                LoansWanted(shared.clone())
            });
            // Partitions share a card, so a loan on any device may be what is in the way.
            if shared.loans.load(SeqCst) > 0 {
                return LadderStep::Wait;
            }
            if std::mem::replace(&mut self.repaid, shared.repaid.load(SeqCst)) != self.repaid {
                self.no_eviction = None;
                return LadderStep::Retry;
            }
        }
        LadderStep::Relieve(self.no_eviction.take().unwrap_or_else(|| error.clone()))
    }

    /// `None` if no eviction can help.
    fn evict(&mut self, heap: &Heap, error: &Error) -> Option<LadderStep> {
        let shared = &heap.shared;
        let mut distrusts = false;
        if let Some(request) = &self.request {
            match request.verdict() {
                Verdict::Waiting => return Some(LadderStep::Wait),
                Verdict::Met if !std::mem::replace(&mut self.tried, true) => return Some(LadderStep::Retry),
                Verdict::Met => distrusts = !request.has_waited() && !is_explained(heap, error),
                Verdict::Failed(why) if why.kind() != ErrorKind::OutOfMemory => {
                    return Some(LadderStep::Fail(why));
                }
                Verdict::Short(why) | Verdict::Failed(why) => {
                    (self.request, self.no_eviction) = (None, Some(why));
                    return None;
                }
            }
        }
        match error.detail() {
            Detail::Shortage { device, bytes } if shared.names.has_regions() => {
                self.need.room = Some((device, bytes))
            }
            Detail::Evicted => {}
            _ => return None,
        }
        // The regions that earlier tries needed stay in the request, or waking one could evict another for ever.
        for region in error.attachment::<Regions>().into_iter().flatten() {
            if !self.need.regions.iter().any(|other| other.id == region.id) {
                self.need.regions.push(region.clone());
            }
        }
        let impatient = is_impatient(&shared.gate, &[Caller::current().id]);
        let terms = RequestTerms::new(self.need.clone(), Goal::Call, shared.limits.wait());
        let terms = RequestTerms { impatient, since: self.since, distrusts, ..terms };
        let waker = Waker::from(Arc::new(WakeCallers(shared.gate.clone())));
        (self.request, self.tried) = (Some(shared.requests.submit(terms, waker)), false);
        Some(LadderStep::Wait)
    }
}

/// For a call that was told that there was room, and failed again: whether there is a plain reason, such as another
/// thread taking the room under the limit. If there is none, the driver's figure for the card's free memory was wrong,
/// and the next request [distrusts](RequestTerms::distrusts) it.
fn is_explained(heap: &Heap, error: &Error) -> bool {
    match error.detail() {
        Detail::Shortage { device, bytes } if device == heap.index => {
            super::block_size(bytes) > heap.room_under_limit(&heap.core.lock())
        }
        detail => detail == Detail::Evicted,
    }
}

/// Gives back what the library keeps only for speed.
fn trim(heap: &Heap, error: &Error) -> Result<()> {
    let shared = &heap.shared;
    match error.detail() {
        Detail::HostShortage { bytes, .. } => {
            let pager = shared.requests.pager().ok_or_else(|| err!(InvalidState, "the runtime is closed"))?;
            let _pass = shared.gate.enter(heap.index, Touch::Driver)?;
            pager.make_host_room(bytes);
        }
        Detail::Shortage { bytes, .. } => {
            shared.gate.release_scratch();
            // The limit has room, so the shortage is a library's that asked the driver itself. The heap trims unasked
            // only for its own allocations.
            if let Some(_pass) = shared.gate.try_enter().filter(|_| heap.check_room(bytes).is_ok()) {
                heap.trim().and_then(|_| heap.drop_spares())?;
            }
        }
        _ => {}
    }
    Ok(())
}

impl Shared {
    pub fn are_loans_wanted(&self) -> bool {
        self.loans_wanted.load(SeqCst) > 0
    }

    /// Says that an embedded caller that was made to wait has finished its call, or given up.
    pub fn stop_waiting(&self, caller: u64) {
        let ladder = self.ladders.lock().remove(&caller);
        drop(ladder);
    }
}
