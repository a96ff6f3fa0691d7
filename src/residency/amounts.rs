//! Bytes of each thing that can run out, on each device. See [`Heap::room`].

use std::ops::{AddAssign, SubAssign};

use crate::memory::{Heap, Region};

/// Three for each device: under the limit, to map, and on the card. Partitions use their first device's card.
#[derive(Clone, Debug)]
pub(super) struct Amounts(Vec<i64>);

impl Amounts {
    pub fn zero(devices: usize) -> Amounts {
        Amounts(vec![0; 3 * devices])
    }

    /// What a region takes, or would take.
    pub fn of(region: &Region, devices: usize) -> Amounts {
        let mut amounts = Amounts::zero(devices);
        for (heap, share) in region.shares() {
            amounts.add(&heap, share.blocks, heap.mapped_bytes_of(region));
        }
        amounts
    }

    pub fn add(&mut self, heap: &Heap, in_buffers: u64, mapped: u64) {
        self.0[3 * heap.index] += signed(in_buffers);
        self.0[3 * heap.index + 1] += signed(mapped);
        *self.on_card(heap) += signed(mapped);
    }

    pub fn set(&mut self, heap: &Heap, under_limit: u64, to_map: u64, on_card: u64) {
        (self.0[3 * heap.index], self.0[3 * heap.index + 1]) = (signed(under_limit), signed(to_map));
        *self.on_card(heap) = signed(on_card);
    }

    pub fn on_card(&mut self, heap: &Heap) -> &mut i64 {
        let first = heap.driver().devices().iter().position(|other| other.ordinal == heap.info().ordinal);
        &mut self.0[3 * first.unwrap_or(heap.index) + 2]
    }

    pub fn is_zero(&self) -> bool {
        self.0.iter().all(|&bytes| bytes == 0)
    }

    /// This need, with `other` added wherever it needs anything at all.
    pub fn padded(&self, other: &Amounts) -> Amounts {
        Amounts(
            self.0.iter().zip(&other.0).map(|(&own, &more)| if own > 0 { own + more } else { 0 }).collect(),
        )
    }

    fn lacks(&self, need: &Amounts) -> impl Iterator<Item = usize> {
        (0..self.0.len()).filter(|&at| need.0[at] > self.0[at].max(0))
    }

    pub fn covers(&self, need: &Amounts) -> bool {
        self.lacks(need).next().is_none()
    }

    /// Whether `more` has any of what this lacks.
    pub fn gains_from(&self, more: &Amounts, need: &Amounts) -> bool {
        self.lacks(need).any(|at| more.0[at] > 0)
    }

    pub fn lacks_mapped(&self, need: &Amounts) -> bool {
        self.lacks(need).any(|at| at % 3 != 0)
    }

    /// The first device on which it falls short, and the bytes that are needed there.
    pub fn shortage(&self, need: &Amounts) -> Option<(usize, u64)> {
        let at = self.lacks(need).next()?;
        let in_buffers = need.0[at - at % 3];
        Some((at / 3, if in_buffers > 0 { in_buffers } else { need.0[at] } as u64))
    }
}

/// Caps "no limit" at a value that sums cannot overflow.
fn signed(bytes: u64) -> i64 {
    bytes.min(1 << 56) as i64
}

impl AddAssign<&Amounts> for Amounts {
    fn add_assign(&mut self, other: &Amounts) {
        self.0.iter_mut().zip(&other.0).for_each(|(own, other)| *own += other);
    }
}

impl SubAssign<&Amounts> for Amounts {
    fn sub_assign(&mut self, other: &Amounts) {
        self.0.iter_mut().zip(&other.0).for_each(|(own, other)| *own -= other);
    }
}
