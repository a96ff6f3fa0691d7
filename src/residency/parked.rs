//! The devices' memory, moved to the host for a suspension. The regions are evicted, and the rest has one image.

use std::sync::Arc;

use super::image::Runs;
use super::{Image, RegionPager};
use crate::error::{Bytes, Result, ensure};
use crate::memory::{Copier, Heap, Phase, Placement, Region, Transit};

pub(crate) struct Parked {
    pager: Arc<RegionPager>,
    pub image: Arc<Image>,
    placements: Vec<Placement>,
    /// The regions that were on the devices, most recently used first.
    regions: Vec<Arc<Region>>,
}

/// Whether work cannot go on without it: it is pinned for good, or by a lease that was paused.
fn is_needed(region: &Region) -> bool {
    let status = region.status();
    !status.ended && (status.kept || status.busy)
}

impl Parked {
    /// Stops the pager, and finds the memory to park and a place for it. Moves nothing. The devices have been drained.
    pub fn plan(pager: &Arc<RegionPager>) -> Result<Parked> {
        pager.pause();
        let plan = || {
            let placement = |heap: &Arc<Heap>| heap.trim().map(|_| heap.plain_placement());
            let placements: Vec<Placement> =
                pager.memory.open_heaps().map(placement).collect::<Result<_>>()?;
            let runs = Runs::of(&placements);
            let body = pager.copies.place_parked(&runs)?;
            pager.follow_news();
            let mut regions: Vec<_> = pager.regions.oldest_first().collect();
            regions.reverse();
            Ok(Parked { pager: pager.clone(), image: Arc::new(Image::new(runs, body)), placements, regions })
        };
        plan().inspect_err(|_| pager.unpause())
    }

    fn heap(&self, device: usize) -> &Arc<Heap> {
        self.pager.memory.devices[device].heap()
    }

    /// Copies everything out, unmapping each piece while the next is copied. After a failure, the pieces that
    /// are unmapped have been copied.
    pub fn move_out(&self) -> Result<()> {
        self.evict_regions()?;
        let copier = Copier::new(&self.pager.memory);
        self.image
            .copy_out(&copier, &self.placements, &mut |device, piece| self.heap(device).unmap_piece(piece))
    }

    fn evict_regions(&self) -> Result<()> {
        for region in self.regions.iter().rev() {
            region
                .begin_leaving(true)
                .map_or(Ok(()), |departure| self.pager.evict(region, departure, true))?;
        }
        self.pager.memory.open_heaps().try_for_each(|heap| heap.drop_spares())
    }

    /// The bytes that each device must have free for [`Parked::move_back`].
    pub fn needs(&self) -> Vec<u64> {
        let mut needs = vec![0; self.pager.memory.devices.len()];
        self.absent().iter().for_each(|placement| needs[placement.device] += placement.mapped_bytes());
        for region in self.away().filter(|region| is_needed(region)) {
            region.shares().iter().for_each(|(heap, _)| needs[heap.index] += heap.mapped_bytes_of(region));
        }
        needs
    }

    fn absent(&self) -> Vec<Placement> {
        let mut absent = self.placements.clone();
        absent.iter_mut().for_each(|Placement { device, pieces, .. }| {
            pieces.retain(|&it| !self.heap(*device).is_mapped(it))
        });
        absent
    }

    fn away(&self) -> impl Iterator<Item = &Arc<Region>> {
        self.regions.iter().filter(|region| region.status().phase == Phase::Away && !region.status().ended)
    }

    /// Brings everything back, and starts the pager again. A failure leaves all of it parked, except that a region
    /// which nobody needs yet may stay away.
    pub fn move_back(&self) -> Result<()> {
        for (device, needed) in self.needs().into_iter().enumerate().filter(|&(_, needed)| needed > 0) {
            let free = self.heap(device).room(false)?.on_card;
            ensure!(
                needed <= free,
                OutOfMemory,
                "device {device} has {} free, and the parked buffers need {}",
                Bytes(free),
                Bytes(needed)
            );
        }
        let (absent, copier) = (self.absent(), Copier::new(&self.pager.memory));
        let outcome = self.away().filter(|region| is_needed(region)).try_for_each(|region| self.wake(region));
        let outcome =
            outcome.and_then(|()| match absent.iter().all(|placement| placement.pieces.is_empty()) {
                true => Ok(()),
                false => self
                    .image
                    .copy_in(&copier, &absent, &mut |device, piece| self.heap(device).map_piece(piece)),
            });
        if outcome.is_err() {
            for Placement { device, pieces, .. } in &absent {
                if let Err(error) = pieces.iter().try_for_each(|&piece| self.heap(*device).unmap_piece(piece))
                {
                    // A piece that stays mapped would be taken for restored by the next resume, though its content is
                    // undefined.
                    return Err(self.pager.memory.shared.gate.poison().record(*device, &error.to_string()));
                }
            }
            return self.evict_regions().and(outcome);
        }
        for error in self.away().filter_map(|region| self.wake(region).err()) {
            log::warn!("after a resume: {error}");
        }
        self.pager.unpause();
        Ok(())
    }

    fn wake(&self, region: &Arc<Region>) -> Result<()> {
        let mut transits = self.pager.transits(region);
        Transit::admit(&mut transits, region, true);
        self.pager.regions.arrive(region);
        let outcome = self.pager.wake(region, transits);
        self.pager.memory.open_heaps().try_for_each(|heap| heap.drop_spares()).and(outcome)
    }
}
