//! How much room the devices have, and how much a request needs.

use super::amounts::Amounts;
use super::plan::Planning;
use crate::backend::GRANULE;
use crate::error::Result;
use crate::memory::{Goal, Queued, Region, block_size};

/// Each time the driver refuses a wake, the next try has this much more room on the card.
const MARGIN: u64 = 64 << 20;

/// The devices' room, measured once in a plan if anyone needs some.
pub(super) struct RoomEstimate {
    pub measured: Amounts,
    /// `now` is what was measured, less what earlier requests have taken. `soon` adds what the planned evictions will
    /// free.
    pub now: Amounts,
    pub soon: Amounts,
    pub unspent: Amounts,
    /// What reservations and loans will give back.
    pub passing: Amounts,
    pub anonymous: Amounts,
    /// What every region that is not pinned for good would leave, once someone has asked.
    pub evictable: Option<Amounts>,
    slack: Vec<u64>,
    trimmed: bool,
}

impl Planning<'_> {
    pub fn size_to_wake(&self, region: &Region) -> Amounts {
        let mut size = Amounts::of(region, self.devices());
        if let Some(failure) = self.planner.failures.get(&region.id).filter(|failure| failure.waking) {
            region
                .shares()
                .iter()
                .for_each(|(heap, _)| *size.on_card(heap) += (MARGIN * u64::from(failure.count)) as i64);
        }
        size
    }

    pub fn add_room(&self, request: &Queued, estimate: &mut RoomEstimate, need: &mut Amounts) {
        let Some((device, bytes)) = request.terms.need.room else { return };
        // A reservation can use memory that is mapped and free. An allocation has tried that already, and it did not
        // fit.
        let slack = if request.terms.goal == Goal::Lease { estimate.slack[device] } else { 0 };
        let heap = self.heap(device);
        need.add(heap, block_size(bytes), bytes.saturating_sub(slack).next_multiple_of(GRANULE));
        if request.terms.distrusts {
            let least =
                *request.progress.lock().least_room.get_or_insert(*estimate.measured.on_card(heap) + 1);
            *need.on_card(heap) = least.max(*need.on_card(heap));
        }
    }

    pub fn measure(&self) -> Result<RoomEstimate> {
        let shared = &self.pager.memory.shared;
        shared.requests.set_contended(true);
        let [mut measured, mut unspent, mut passing, mut anonymous] =
            std::array::from_fn(|_| Amounts::zero(self.devices()));
        let mut slack = vec![0; self.devices()];
        for heap in (0..self.devices())
            .filter(|&device| !shared.gate.poison().is_set(device))
            .map(|device| self.heap(device))
        {
            let room = heap.room(self.trusts_memory)?;
            measured.set(heap, room.under_limit, room.to_map, room.on_card);
            unspent.add(heap, room.unspent, room.unspent.saturating_sub(room.slack));
            passing.add(heap, room.passing, room.passing);
            anonymous.add(heap, room.anonymous, room.anonymous);
            slack[heap.index] = room.slack;
        }
        let (now, mut soon) = (measured.clone(), measured.clone());
        self.planner.leaving.values().for_each(|size| soon += size);
        Ok(RoomEstimate {
            measured,
            now,
            soon,
            unspent,
            passing,
            anonymous,
            evictable: None,
            slack,
            trimmed: false,
        })
    }

    /// Gives the driver the plain arenas' empty pieces, before any scope has to leave for want of them.
    pub fn trim_for(&self, estimate: &mut RoomEstimate, wanted: &Amounts) -> Result<()> {
        if estimate.soon.lacks_mapped(wanted) && !std::mem::replace(&mut estimate.trimmed, true) {
            let mut freed = Amounts::zero(self.devices());
            for heap in self.pager.memory.open_heaps().filter(|heap| estimate.slack[heap.index] >= GRANULE) {
                freed.add(heap, 0, heap.trim_finished()?);
            }
            [&mut estimate.measured, &mut estimate.now, &mut estimate.soon]
                .into_iter()
                .for_each(|room| *room += &freed);
        }
        Ok(())
    }
}
