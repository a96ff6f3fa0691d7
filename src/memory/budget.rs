//! Leases' reservations on one device, over all pools. They hold back leases and wakes; they set no memory aside.

use super::{Heap, Usage};
use crate::error::{Bytes, Result, ensure};

#[derive(Default)]
pub(super) struct Budget {
    reserved: u64,
    /// Anonymous bytes that were there before the reservations, and so are not being spent out of them.
    earlier: u64,
}

impl Budget {
    /// The bytes that a new reservation cannot have.
    fn committed(&mut self, usage: Usage) -> u64 {
        let anonymous = usage.anonymous_bytes;
        self.earlier = if self.reserved == 0 { anonymous } else { self.earlier.min(anonymous) };
        usage.named_bytes + anonymous.max(self.earlier + self.reserved)
    }
}

impl Heap {
    pub fn check_may_reserve(&self, bytes: u64) -> Result<()> {
        ensure!(
            bytes == 0 || bytes <= self.capacity(),
            OutOfMemory,
            "cannot reserve {} on device {}, whose buffers can take {} at most",
            Bytes(bytes),
            self.index,
            Bytes(self.capacity())
        );
        Ok(())
    }

    pub fn try_reserve(&self, bytes: u64) -> bool {
        if bytes == 0 {
            return true;
        }
        let (usage, mut budget) = (self.usage(), self.budget.lock());
        let fits = budget.committed(usage) + bytes <= self.capacity();
        budget.reserved += if fits { bytes } else { 0 };
        fits
    }

    pub fn end_reservation(&self, bytes: u64) {
        self.budget.lock().reserved -= bytes;
        self.shared.requests.room_may_have_grown();
    }

    pub fn reserved_and_unspent(&self) -> (u64, u64) {
        let (usage, mut budget) = (self.usage(), self.budget.lock());
        let committed = budget.committed(usage);
        (budget.reserved, committed - usage.bytes())
    }

    pub fn describe_budget(&self) -> String {
        let (used, reserved) = (self.usage().bytes(), self.budget.lock().reserved);
        format!("{} reserved and {} in buffers, of {}", Bytes(reserved), Bytes(used), Bytes(self.capacity()))
    }
}
