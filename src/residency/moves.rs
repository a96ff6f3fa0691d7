//! Evicting one region, and waking it. A panic in either is caught: the move has to end, or the region's callers would
//! wait for ever.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::copies::{EarlierCopy, RegionCopy};
use super::image::Runs;
use super::{FailedMove, Image, PlannerState, RegionPager};
use crate::backend::Span;
use crate::error::{ErrorKind, Result, catch_panic, err};
use crate::memory::{Copier, Departure, Exposure, Placement, Region, Residency, Transit};

pub(super) enum Move {
    Evict(Arc<Region>, Departure),
    Wake(Arc<Region>, Vec<Transit>),
}

/// A move that has ended well.
pub(crate) struct Moved<'a> {
    pub scope: &'a str,
    pub from: Residency,
    pub to: Residency,
    pub bytes: u64,
    pub elapsed: Duration,
}

impl RegionPager {
    pub(super) fn carry_out(&self, next: Move) {
        let successes = self.planner.lock().successes;
        let (region, waking, outcome) = match next {
            Move::Evict(region, departure) => (region.clone(), false, self.evict(&region, departure, false)),
            Move::Wake(region, transits) => (region.clone(), true, self.wake(&region, transits)),
        };
        let mut planner = self.planner.lock();
        let earlier = planner.failures.remove(&region.id).filter(|failure| failure.waking == waking);
        let host_may_clear = planner.running > 1
            || planner.successes != successes
            || self.memory.shared.pinned_cache.is_lent();
        match outcome {
            Ok(()) => {
                planner.successes += 1;
                planner.postponed.clear();
            }
            Err(error) if !waking && error.kind() == ErrorKind::OutOfMemory && host_may_clear => {
                planner.postponed.insert(region.id, Instant::now());
            }
            Err(error) => {
                log::warn!("{error}");
                let count = earlier.map_or(1, |failure| failure.count + 1);
                planner.failures.insert(region.id, FailedMove { at: Instant::now(), error, waking, count });
            }
        }
        planner.running -= 1;
        self.move_ended.notify_all();
    }

    pub(super) fn transits(&self, region: &Region) -> Vec<Transit> {
        self.memory.open_heaps().filter_map(|heap| heap.begin_transit(region)).collect()
    }

    /// Ends a region's leaving. Its memory is let go only once a copy is safe.
    pub(super) fn evict(&self, region: &Arc<Region>, departure: Departure, forced: bool) -> Result<()> {
        let (began, transits) = (Instant::now(), self.transits(region));
        let copied = catch_panic(|| self.save(region, &departure, &placements(&transits)));
        let mut planner = self.planner.lock();
        let left = region.end_leaving(copied.as_ref().ok().copied(), forced);
        if left {
            transits.iter().for_each(Transit::abandon);
        }
        self.end_move(&mut planner, region, transits);
        drop(planner);
        if left {
            self.report(region, Residency::Device, began);
        }
        copied
            .map(drop)
            .map_err(|error| error.during(format_args!("scope {:?} cannot leave the device", region.name())))
    }

    /// Sees that the region has a copy of what it holds now, and returns how many bytes that took.
    fn save(&self, region: &Arc<Region>, departure: &Departure, placements: &[Placement]) -> Result<u64> {
        let (driver, copier) = (&self.memory.shared.driver, Copier::new(&self.memory));
        departure.marks.synchronize()?;
        if departure.exposure == Exposure::Unordered {
            placements.iter().try_for_each(|placement| driver.synchronize_device(placement.device))?;
        }
        // Writes through a raw pointer do not mark the region dirty, so fingerprints have to tell whether its old copy
        // is current.
        let print = |Placement { device, runs, .. }: &Placement| {
            let prints = driver.fingerprint(copier.stream(*device)?.raw(), &[&runs[..]])?;
            Ok((runs.clone(), prints[0]))
        };
        let exposed =
            placements.iter().filter(|it| departure.exposure != Exposure::None && !it.runs.is_empty());
        let prints: Vec<(Vec<Span>, u128)> = exposed.map(print).collect::<Result<_>>()?;
        let is_current =
            |copy: &RegionCopy| !departure.dirty && copy.prints == prints && copy.image.is_intact();
        let stale = match self.copies.check_earlier(region, is_current) {
            EarlierCopy::Current => return Ok(0),
            EarlierCopy::Stale(image) => Some(image),
            EarlierCopy::None => None,
        };
        let runs = Runs::of(placements);
        let body = self.copies.place(region, &runs, stale)?;
        let image = Image::new(runs, body);
        image.copy_out(&copier, placements, &mut |_, _| Ok(()))?;
        let bytes = image.bytes();
        self.copies.insert(RegionCopy { region: region.clone(), image: Arc::new(image), prints });
        Ok(bytes)
    }

    /// Ends a region's arriving. It comes whole, or stays away.
    pub(super) fn wake(&self, region: &Arc<Region>, mut transits: Vec<Transit>) -> Result<()> {
        let (began, from, placements) = (Instant::now(), region.residency(), placements(&transits));
        let outcome = catch_panic(|| {
            let image = self.copies.of_absent(region).ok_or_else(|| region.closed())?;
            image.copy_in(&Copier::new(&self.memory), &placements, &mut |device, piece| {
                let transit = transits.iter_mut().find(|transit| transit.placement.device == device);
                transit.ok_or_else(|| err!(Internal, "device {device} has no part in this wake"))?.map(piece)
            })
        });
        let mut planner = self.planner.lock();
        if outcome.is_err() {
            transits.iter().for_each(Transit::abandon);
        }
        region.end_arriving(outcome.is_ok());
        self.end_move(&mut planner, region, transits);
        drop(planner);
        outcome.map_err(|error| error.during(format_args!("cannot wake scope {:?}", region.name())))?;
        self.report(region, from, began);
        Ok(())
    }

    fn end_move(&self, planner: &mut PlannerState, region: &Region, transits: Vec<Transit>) {
        drop(transits);
        planner.leaving.remove(&region.id);
        planner.arriving.remove(&region.id);
        planner.has_spares = true;
        if region.status().ended {
            self.copies.forget(region);
        }
    }

    fn report(&self, region: &Region, from: Residency, began: Instant) {
        if let Some(observer) = self.observer.get() {
            let bytes = region.shares().iter().map(|(_, share)| share.bytes).sum();
            observer(&Moved {
                scope: region.name(),
                from,
                to: region.residency(),
                bytes,
                elapsed: began.elapsed(),
            });
        }
    }
}

fn placements(transits: &[Transit]) -> Vec<Placement> {
    transits.iter().map(|transit| transit.placement.clone()).collect()
}
