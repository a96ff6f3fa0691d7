//! Deciding who gets room, and which regions move for that.
//!
//! # Note: the plan
//!
//! Each plan starts afresh and takes the requests in order: the impatient first, then the oldest. A request may evict
//! only regions that no earlier one needs, and sets aside what it is waiting for, so the first always makes progress
//! and nobody starves. A later one still goes ahead if there is room for both. Room is made only for the wakes that are
//! about to start, or a long queue would empty the device of the scopes that could be serving meanwhile.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use super::amounts::Amounts;
use super::estimate::RoomEstimate;
use super::moves::Move;
use super::{Mode, PlannerState, RegionPager};
use crate::error::{Detail, Error, ErrorKind, Result, err};
use crate::memory::{
    Goal, Heap, Phase, Queued, Readiness, Region, RequestTerms, Residency, Transit, Verdict,
};

/// How many wakes from the host, and how many from disk, run at once for each device. More would only share the bus.
const WAKES: usize = 2;
/// How many more have their victims leaving meanwhile, so that the bus is never idle.
const PREPARED: usize = 1;
/// A wake that the driver refuses is tried this often.
const WAKE_TRIES: u32 = 3;
/// An acquire whose scopes have been resident this long, and that still has no context, goes to the back of the queue.
/// The holder of the context may be waiting for that room.
const UNUSED_FOR: Duration = Duration::from_millis(100);
/// An eviction that was postponed is tried again when a move ends, or after this long.
const POSTPONED_FOR: Duration = Duration::from_millis(20);

pub(super) struct Planning<'a> {
    pub pager: &'a RegionPager,
    pub planner: &'a mut PlannerState,
    /// Regions that an earlier request needs, and which a later one therefore cannot evict.
    pub needed: HashSet<u64>,
    /// Those of them that an earlier request is waking.
    claimed: HashSet<u64>,
    /// How many wakes from the host, and from disk, are under way or only waiting for their victims' copies.
    in_line: [usize; 2],
    /// Regions that an earlier request is sending away.
    pub evicting: HashMap<u64, Arc<Region>>,
    /// Someone is waiting for room to appear.
    pub contended: bool,
    /// The driver has refused nobody, so an earlier figure for the card may do.
    pub trusts_memory: bool,
    /// An earlier request has set room aside.
    pub has_first: bool,
    spares: Spares,
}

/// What becomes of the pieces that evictions have left mapped. Each outranks those before it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Spares {
    Unwanted,
    /// A wake is about to take them over.
    Wanted,
    /// Someone needs the driver to have their memory back.
    MustGo,
}

impl RegionPager {
    /// Returns the wakers of the requests whose verdicts have changed.
    pub(super) fn plan(&self, planner: &mut PlannerState) -> Vec<Waker> {
        let shared = &self.memory.shared;
        let queue = in_order(shared.requests.queued());
        if planner.mode == Mode::Paused {
            if !queue.is_empty() {
                shared.gate.demand();
            }
            return queue.iter().filter_map(|request| time_out_suspended(request)).collect();
        }
        self.follow_news();
        planner.failures.retain(|_, failure| queue.iter().any(|request| request.terms.since <= failure.at));
        planner.postponed.retain(|_, since| since.elapsed() < POSTPONED_FOR);
        let (needed, claimed, evicting) = Default::default();
        let trusts_memory =
            planner.failures.is_empty() && !queue.iter().any(|request| request.terms.distrusts);
        let in_line = [Residency::Host, Residency::Disk].map(|place| planner.wakes_from(place));
        let mut planning = Planning {
            pager: self,
            planner,
            in_line,
            trusts_memory,
            needed,
            claimed,
            evicting,
            contended: false,
            has_first: false,
            spares: Spares::Unwanted,
        };
        let mut estimate = None;
        let judge =
            |request: &Arc<Queued>| planning.judge(request, &mut estimate).unwrap_or_else(Verdict::Failed);
        let verdicts: Vec<Verdict> = queue.iter().map(judge).collect();
        planning.finish();
        let changed = queue.iter().zip(verdicts).filter_map(|(request, verdict)| announce(request, verdict));
        changed.collect()
    }
}

fn in_order(mut queue: Vec<Arc<Queued>>) -> Vec<Arc<Queued>> {
    let lacks_only_memory = |request: &Arc<Queued>| {
        let progress = request.progress.lock();
        matches!(progress.verdict, Verdict::Waiting)
            && (request.terms.goal != Goal::Lease || progress.readiness != Readiness::Queued)
    };
    if queue.iter().any(lacks_only_memory) {
        for request in queue.iter().filter(|request| request.terms.goal == Goal::Lease) {
            let mut progress = request.progress.lock();
            if matches!(progress.verdict, Verdict::Met)
                && progress.met_at.is_some_and(|at| at.elapsed() > UNUSED_FOR)
            {
                progress.requeued_at = Some(Instant::now());
            }
        }
    }
    queue.sort_by_cached_key(|request| {
        (
            !request.terms.impatient,
            request.progress.lock().requeued_at.unwrap_or(request.terms.since),
            request.id,
        )
    });
    queue
}

/// Times out a prefetch, pin or eviction during a suspension. Acquires and calls are left to the gate, which holds them
/// too.
fn time_out_suspended(request: &Queued) -> Option<Waker> {
    let RequestTerms { goal, since, timeout, .. } = request.terms;
    let is_late = !matches!(goal, Goal::Lease | Goal::Call)
        && since.elapsed() >= timeout
        && !matches!(request.progress.lock().verdict, Verdict::Met);
    let error = || {
        err!(
            PoolTimeout,
            "timed out after {} ms waiting for the runtime to resume",
            since.elapsed().as_millis()
        )
    };
    is_late.then(error).and_then(|error| announce(request, Verdict::Failed(error)))
}

fn announce(request: &Queued, verdict: Verdict) -> Option<Waker> {
    let (mut progress, is_met) = (request.progress.lock(), matches!(verdict, Verdict::Met));
    let changed = std::mem::discriminant(&progress.verdict) != std::mem::discriminant(&verdict);
    if changed {
        progress.met_at = is_met.then(Instant::now);
    }
    (progress.has_waited, progress.verdict) = (progress.has_waited || !is_met, verdict);
    (changed && !matches!(progress.verdict, Verdict::Waiting)).then(|| request.waker.clone())
}

impl<'a> Planning<'a> {
    pub fn devices(&self) -> usize {
        self.pager.memory.devices.len()
    }

    pub fn heap(&self, device: usize) -> &'a Arc<Heap> {
        self.pager.memory.devices[device].heap()
    }

    fn judge(&mut self, request: &Arc<Queued>, estimate: &mut Option<RoomEstimate>) -> Result<Verdict> {
        let (terms, before) = (&request.terms, request.progress.lock().verdict.clone());
        let regions = &terms.need.regions;
        match (&before, terms.goal) {
            (Verdict::Met, Goal::Call) => {
                // Its call is being tried, and may have taken the room already, so nothing more leaves for it.
                self.needed.extend(regions.iter().map(|region| region.id));
                return Ok(before);
            }
            (Verdict::Failed(_), _) | (Verdict::Short(_), Goal::Call) => return Ok(before),
            (Verdict::Met, goal) if goal != Goal::Lease => return Ok(before),
            _ => {}
        }
        self.check(terms)?;
        if terms.goal == Goal::Evict {
            return self.judge_eviction(terms);
        }
        if let Some(region) = regions.iter().find(|region| self.evicting.contains_key(&region.id)) {
            return self.held_up(
                terms,
                || format!("scope {:?}, which has to leave for an earlier request", region.name()),
                None,
            );
        }
        self.needed.extend(regions.iter().map(|region| region.id));

        let (mut need, mut absent, mut moving, mut can_start) =
            (Amounts::zero(self.devices()), Vec::new(), false, true);
        for region in regions {
            match region.status().phase {
                Phase::Resident | Phase::Draining => {}
                Phase::Arriving => moving = true,
                _ if self.claimed.contains(&region.id) => moving = true,
                phase => {
                    need += &self.size_to_wake(region);
                    can_start &= phase == Phase::Away;
                    absent.push(region);
                }
            }
        }
        let is_behind = |region: &&Arc<Region>| {
            self.in_line[usize::from(is_on_disk(region))] >= (WAKES + PREPARED) * self.devices()
        };
        if !absent.is_empty() && !terms.impatient && absent.iter().all(is_behind) {
            return self.check_possible(terms).map(|()| Verdict::Waiting);
        }
        let is_due = terms.goal != Goal::Lease
            || !absent.is_empty()
            || request.progress.lock().readiness == Readiness::LacksRoom;
        if !need.is_zero() || (terms.need.room.is_some() && is_due) {
            let estimate = match estimate {
                Some(estimate) => estimate,
                none => none.insert(self.measure()?),
            };
            self.add_room(request, estimate, &mut need);
            let unspent = !terms.impatient && (terms.goal != Goal::Call || !regions.is_empty());
            let wanted = if unspent { need.padded(&estimate.unspent) } else { need.clone() };
            if !absent.is_empty() {
                self.trim_for(estimate, &wanted)?;
            }
            if !(can_start && estimate.now.covers(&wanted) && estimate.soon.covers(&wanted)) {
                let verdict = self.wait_for_room(request, estimate, &need, &wanted, &absent)?;
                if matches!(verdict, Verdict::Waiting) {
                    self.claimed.extend(absent.iter().map(|region| region.id));
                    if !absent.is_empty() {
                        self.spares = self.spares.max(Spares::Wanted);
                    }
                }
                self.contended = true;
                return Ok(verdict);
            }
            estimate.now -= &need;
            estimate.soon -= &need;
            if terms.goal == Goal::Call && absent.is_empty() {
                self.spares = Spares::MustGo;
            }
        }
        self.claimed.extend(absent.iter().map(|region| region.id));
        if moving || !absent.is_empty() {
            self.join_line(&absent);
            absent.iter().for_each(|region| self.wake(region));
            return Ok(Verdict::Waiting);
        }
        if terms.goal == Goal::Keep {
            regions.iter().for_each(|region| region.keep(true));
        }
        Ok(Verdict::Met)
    }

    /// Fails a request that nothing can meet any more.
    fn check(&self, terms: &RequestTerms) -> Result<()> {
        let gate = &self.pager.memory.shared.gate;
        gate.check_not_closed()?;
        terms.need.room.iter().try_for_each(|&(device, _)| gate.poison().check(device))?;
        for region in &terms.need.regions {
            if region.status().ended {
                return Err(region.closed());
            }
            region.shares().iter().try_for_each(|(heap, _)| gate.poison().check(heap.index))?;
            if let Some(failure) =
                self.planner.failures.get(&region.id).filter(|failure| failure.at >= terms.since)
            {
                let tries_again = failure.waking
                    && failure.error.kind() == ErrorKind::OutOfMemory
                    && failure.count < WAKE_TRIES;
                if failure.waking != (terms.goal == Goal::Evict) && !tries_again {
                    return Err(failure.error.clone());
                }
            }
        }
        Ok(())
    }

    fn judge_eviction(&mut self, terms: &RequestTerms) -> Result<Verdict> {
        self.pager.memory.shared.requests.set_contended(true);
        let (mut busy, mut gone) = (None, true);
        for region in &terms.need.regions {
            let status = region.status();
            if status.kept {
                return Err(err!(
                    InvalidState,
                    "scope {:?} is pinned, so it cannot be evicted; unpin it first",
                    region.name()
                ));
            }
            gone &= status.phase == Phase::Away;
            if self.needed.contains(&region.id) || !self.send_away(region) {
                busy = Some(region);
            }
        }
        if gone {
            self.spares = Spares::MustGo;
        }
        match busy {
            _ if gone => Ok(Verdict::Met),
            Some(region) => {
                self.held_up(terms, || format!("the leases of scope {:?} to close", region.name()), None)
            }
            None => Ok(Verdict::Waiting),
        }
    }

    /// The verdict on a request that is waiting for others' leases to end: to go on waiting, or a timeout that says
    /// `what` it waited for. An acquire is timed out by its pool instead.
    pub fn held_up(
        &mut self,
        terms: &RequestTerms,
        what: impl FnOnce() -> String,
        shortage: Option<(usize, u64)>,
    ) -> Result<Verdict> {
        self.contended = true;
        if terms.goal == Goal::Lease || terms.since.elapsed() < terms.timeout {
            return Ok(Verdict::Waiting);
        }
        let message =
            format!("timed out after {} ms waiting for {}", terms.since.elapsed().as_millis(), what());
        let detail = shortage.map_or(Detail::None, |(device, bytes)| Detail::Shortage { device, bytes });
        Err(match terms.goal {
            Goal::Call => Error::detailed(ErrorKind::OutOfMemory, message, detail),
            _ => Error::new(ErrorKind::PoolTimeout, message),
        })
    }

    pub fn join_line(&mut self, regions: &[&Arc<Region>]) {
        regions.iter().for_each(|region| self.in_line[usize::from(is_on_disk(region))] += 1);
    }

    /// Starts a wake for which there is room, unless enough are under way.
    fn wake(&mut self, region: &Arc<Region>) {
        self.spares = self.spares.max(Spares::Wanted);
        let from = if is_on_disk(region) { Residency::Disk } else { Residency::Host };
        if self.planner.wakes_from(from) >= WAKES * self.devices() {
            return;
        }
        let mut transits = self.pager.transits(region);
        if Transit::admit(&mut transits, region, false) {
            self.pager.regions.arrive(region);
            self.planner.arriving.insert(region.id, from);
            self.planner.moves.push_back(Move::Wake(region.clone(), transits));
        } else {
            // An allocation has taken the room since it was measured.
            self.contended = true;
            self.pager.memory.shared.requests.review();
        }
    }

    fn finish(self) {
        let Planning { pager, planner, mut evicting, .. } = self;
        for (_, spared) in planner.draining.extract_if(|id, _| !evicting.contains_key(id)) {
            spared.set_draining(false);
        }
        evicting.retain(|_, region| region.status().phase == Phase::Draining);
        planner.draining = evicting;
        pager.memory.shared.requests.set_contended(self.contended);
        let unused = self.spares == Spares::Unwanted && planner.arriving.is_empty();
        if planner.has_spares && planner.mode != Mode::Closed && (self.spares == Spares::MustGo || unused) {
            let dropped = pager.memory.open_heaps().try_for_each(|heap| heap.drop_spares());
            planner.has_spares = dropped
                .inspect_err(|error| log::debug!("an evicted scope's memory stays mapped: {error}"))
                .is_err();
        }
    }
}

fn is_on_disk(region: &Region) -> bool {
    region.residency() == Residency::Disk
}
