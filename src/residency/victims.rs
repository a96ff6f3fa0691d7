//! Choosing the regions that leave: idle ones, least recently used first, and failing that busy ones, once drained.

use std::sync::Arc;
use std::time::Duration;

use super::amounts::Amounts;
use super::estimate::RoomEstimate;
use super::moves::Move;
use super::plan::Planning;
use crate::error::{Bytes, Error, Result};
use crate::memory::{Goal, Phase, Queued, Region, Verdict};

/// The busy region that was chosen may have a long lease. Each time a request has waited this long, another drains.
const PATIENCE: Duration = Duration::from_millis(100);

struct Victims {
    victims: Vec<Arc<Region>>,
    /// The room once they have left.
    room: Amounts,
    /// Those that could leave too, but are in use or wanted by a later request.
    in_use: Vec<Arc<Region>>,
    /// Why one that could have helped did not leave.
    failure: Option<Error>,
}

impl Planning<'_> {
    /// Sends regions away for a request that cannot go ahead yet. `wanted` is its `need`, and what it must leave for
    /// reservations.
    pub fn wait_for_room(
        &mut self,
        request: &Arc<Queued>,
        estimate: &mut RoomEstimate,
        need: &Amounts,
        wanted: &Amounts,
        absent: &[&Arc<Region>],
    ) -> Result<Verdict> {
        let (terms, wakes) = (&request.terms, !absent.is_empty());
        self.check_possible(terms)?;
        let mut choice = self.choose_idle(request, &estimate.soon, wanted);
        let mut in_use = std::mem::take(&mut choice.in_use);
        // Regions that a queued request wants are evicted before those that are in use now.
        in_use.sort_by_cached_key(|region| region.status().busy);
        let mut in_use = in_use.into_iter().filter(|region| !(terms.impatient && region.status().busy));
        let mut with_passing = choice.room.clone();
        with_passing += &estimate.passing;
        let rounds = (terms.since.elapsed().as_millis() / PATIENCE.as_millis()) as usize;
        // If the end of reservations and loans would make the room, wait a round for that: it is usually soon, and
        // evicts nothing.
        if terms.impatient || rounds > 0 || !with_passing.covers(wanted) {
            while !choice.room.covers(wanted)
                && let Some(region) = in_use.next()
            {
                self.add_if_useful(&mut choice, region, wanted);
            }
        }
        let shortage = estimate.now.shortage(need).or(terms.need.room);
        let (device, bytes) = shortage.unwrap_or_default();
        let what = || {
            format!("{} of room on device {device}, which leases of other scopes are holding", Bytes(bytes))
        };
        let is_covered = choice.room.covers(wanted);
        if !is_covered {
            let could_have =
                if terms.impatient { choice.room.clone() } else { self.most_room(request, estimate) };
            if !could_have.covers(wanted) {
                return match choice.failure {
                    Some(failure) if wakes || terms.goal == Goal::Call => Err(failure),
                    stuck => self.short(request, estimate, wanted, could_have, wakes, stuck),
                };
            }
        }
        // Only the first such request sets aside room that no eviction covers yet. If all did, they would hold up
        // requests that could run now.
        if std::mem::replace(&mut self.has_first, true) && !is_covered && !terms.impatient {
            return self.held_up(terms, what, shortage);
        }
        self.spare_the_needless(&mut choice, wanted);
        let mut all_leave = is_covered;
        choice.victims.iter().for_each(|region| all_leave &= self.send_away(region));
        let before = std::mem::replace(&mut estimate.soon, choice.room);
        estimate.soon -= need;
        if all_leave {
            self.join_line(absent);
        }
        if all_leave && self.evicting.values().all(|region| region.status().phase != Phase::Draining) {
            return Ok(Verdict::Waiting);
        }
        let devices = self.devices();
        for region in
            in_use.filter(|region| before.gains_from(&Amounts::of(region, devices), wanted)).take(rounds)
        {
            region.set_draining(true);
            self.evicting.insert(region.id, region);
        }
        self.held_up(terms, what, shortage)
    }

    fn choose_idle(&self, request: &Queued, room: &Amounts, wanted: &Amounts) -> Victims {
        let mut choice =
            Victims { victims: Vec::new(), room: room.clone(), in_use: Vec::new(), failure: None };
        let mut regions = self.pager.regions.oldest_first();
        while !choice.room.covers(wanted)
            && let Some(region) = regions.next()
        {
            let status = region.status();
            let is_taken = self.needed.contains(&region.id) || self.evicting.contains_key(&region.id);
            if is_taken || status.kept || !matches!(status.phase, Phase::Resident | Phase::Draining) {
                continue;
            }
            match self.failure_to_leave(request, &region) {
                Some(error) => choice.failure = Some(error.clone()),
                None if status.busy || status.awaited => choice.in_use.push(region),
                None => self.add_if_useful(&mut choice, region, wanted),
            }
        }
        choice
    }

    /// A small victim that was chosen early may be needless beside a large one that was chosen later.
    fn spare_the_needless(&self, choice: &mut Victims, wanted: &Amounts) {
        for at in (0..choice.victims.len().saturating_sub(1)).rev() {
            let mut without = choice.room.clone();
            without -= &Amounts::of(&choice.victims[at], self.devices());
            if without.covers(wanted) {
                choice.room = without;
                choice.victims.remove(at);
            }
        }
    }

    fn failure_to_leave(&self, request: &Queued, region: &Region) -> Option<&Error> {
        let failure = self.planner.failures.get(&region.id)?;
        (!failure.waking && failure.at >= request.terms.since).then_some(&failure.error)
    }

    fn add_if_useful(&self, choice: &mut Victims, region: Arc<Region>, wanted: &Amounts) {
        let size = Amounts::of(&region, self.devices());
        if choice.room.gains_from(&size, wanted) {
            choice.room += &size;
            choice.victims.push(region);
        }
    }

    /// The room that a request would have if everyone else finished, and every region that can leave left.
    fn most_room(&self, request: &Queued, estimate: &mut RoomEstimate) -> Amounts {
        let size = |region: &Region| match region.status() {
            status if status.kept || status.phase == Phase::Away => Amounts::zero(self.devices()),
            _ => Amounts::of(region, self.devices()),
        };
        let evictable = estimate.evictable.get_or_insert_with(|| {
            let mut all = Amounts::zero(self.devices());
            self.pager.regions.oldest_first().for_each(|region| all += &size(&region));
            all
        });
        let mut room = estimate.measured.clone();
        room += evictable;
        room += &estimate.passing;
        let own = request.terms.need.regions.iter().filter(|region| region.status().phase != Phase::Leaving);
        own.for_each(|region| room -= &size(region));
        if !self.planner.failures.is_empty() {
            let stuck = self
                .pager
                .regions
                .oldest_first()
                .filter(|region| self.failure_to_leave(request, region).is_some());
            stuck.for_each(|region| room -= &size(&region));
        }
        room
    }

    /// Has a region leave, or else take no new leases. Returns whether it has left or is leaving.
    pub fn send_away(&mut self, region: &Arc<Region>) -> bool {
        self.evicting.insert(region.id, region.clone());
        region.set_draining(true);
        if !self.planner.postponed.contains_key(&region.id)
            && let Some(departure) = region.begin_leaving(false)
        {
            self.planner.leaving.insert(region.id, Amounts::of(region, self.devices()));
            self.planner.moves.push_back(Move::Evict(region.clone(), departure));
        }
        matches!(region.status().phase, Phase::Leaving | Phase::Away)
    }
}
