//! What a device has room for, and the words for when it has none.
//!
//! Three things can run out. `memoryLimit` bounds the bytes in buffers, `mappedLimit` the pieces taken from the
//! driver, and the card its memory, which other libraries and processes share.

use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use super::Heap;
use super::heap::HeapCore;
use crate::error::{Bytes, Detail, Error, ErrorKind, Result};

/// Asking the driver for a card's free memory is a system call, and each eviction would make several. So when the card
/// has this much more free than the whole limit, the answer is reused for [`AMPLE_FOR`].
const AMPLE: u64 = 1 << 30;
const AMPLE_FOR: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Limits {
    /// For each device.
    pub buffers: Option<u64>,
    pub mapped: Option<u64>,
    /// For all the pinned memory.
    pub host: Option<u64>,
    /// How long a call waits for a scope to wake, or for one to leave.
    pub wait: Option<Duration>,
}

/// A device's room at one moment. Spare pieces count as free, and what waking regions have yet to map does not.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Room {
    pub under_limit: u64,
    pub to_map: u64,
    pub on_card: u64,
    /// Mapped for plain buffers, and not in use.
    pub slack: u64,
    /// Reserved by leases, and not yet allocated.
    pub unspent: u64,
    /// In leases' reservations and checkpoints' loans, which end by themselves.
    pub passing: u64,
    pub anonymous: u64,
}

impl Limits {
    pub fn wait(&self) -> Duration {
        self.wait.unwrap_or(Duration::from_secs(30))
    }
}

impl Heap {
    /// The most that buffers could ever take.
    pub fn capacity(&self) -> u64 {
        let Limits { buffers, mapped, .. } = self.shared.limits;
        buffers.into_iter().chain(mapped).fold(self.info().total_memory, u64::min)
    }

    /// The capacity, less the buffers that are in no region.
    pub fn room_for_regions(&self) -> u64 {
        let resident = self.resident.lock().bytes;
        self.capacity().saturating_sub(self.usage().bytes().saturating_sub(resident))
    }

    pub(super) fn room_under_limit(&self, core: &HeapCore) -> u64 {
        self.capacity().saturating_sub(core.held + self.resident.lock().blocks + self.lent.load(SeqCst))
    }

    pub(super) fn room_to_map(&self, core: &HeapCore) -> u64 {
        let taken = self.mapped_bytes() - core.backing.spare_bytes() + core.promised + self.lent.load(SeqCst);
        self.shared.limits.mapped.unwrap_or(u64::MAX).saturating_sub(taken)
    }

    pub(super) fn room_on_card(&self, core: &HeapCore) -> Result<u64> {
        let free =
            if self.is_open() { self.driver().free_memory(self.index)? } else { self.info().total_memory };
        Ok((free + core.backing.spare_bytes()).saturating_sub(core.promised))
    }

    fn slack(&self, core: &HeapCore) -> u64 {
        let pieces = core.arenas.iter().flatten().flat_map(|arena| core.backing.pieces_of(arena));
        pieces.map(|piece| piece.bytes).sum::<u64>().saturating_sub(core.held)
    }

    pub fn room(&self, trusts_memory: bool) -> Result<Room> {
        let mut core = self.core.lock();
        if core.arenas.is_some() {
            self.drain_lanes(&mut core, true);
            self.tidy_regions(&mut core, false)?;
        }
        let recent = core.ample_room.filter(|(at, _)| trusts_memory && at.elapsed() < AMPLE_FOR);
        let on_card = recent.map_or_else(|| self.room_on_card(&core), |(_, room)| Ok(room))?;
        if recent.is_none() {
            core.ample_room =
                (on_card >= self.capacity().saturating_add(AMPLE)).then(|| (Instant::now(), on_card));
        }
        let (usage, (reserved, unspent)) = (self.usage(), self.reserved_and_unspent());
        Ok(Room {
            under_limit: self.room_under_limit(&core),
            to_map: self.room_to_map(&core),
            on_card,
            slack: self.slack(&core),
            unspent,
            passing: reserved + self.lent.load(SeqCst),
            anonymous: usage.anonymous_bytes,
        })
    }

    /// Fails as an allocation would, unless the limit has room for blocks of `bytes` in all.
    pub fn check_room(&self, bytes: u64) -> Result<()> {
        let mut core = self.open_core()?;
        if bytes > self.room_under_limit(&core) {
            self.drain_lanes(&mut core, true);
        }
        match bytes {
            _ if bytes > self.capacity() => Err(self.never_fits(&core, bytes)),
            _ if bytes > self.room_under_limit(&core) => Err(self.shortage(&core, bytes)),
            _ => Ok(()),
        }
    }

    pub(super) fn shortage(&self, core: &HeapCore, bytes: u64) -> Error {
        Error::detailed(
            ErrorKind::OutOfMemory,
            self.describe_shortage(core, bytes),
            Detail::Shortage { device: self.index, bytes },
        )
    }

    pub(super) fn never_fits(&self, core: &HeapCore, bytes: u64) -> Error {
        Error::new(ErrorKind::OutOfMemory, self.describe_shortage(core, bytes))
    }

    /// The error of an allocation of `bytes` that has no room.
    pub fn no_room(&self, bytes: u64) -> Error {
        self.shortage(&self.core.lock(), bytes)
    }

    fn describe_shortage(&self, core: &HeapCore, bytes: u64) -> String {
        let (usage, limits, mapped) = (self.usage(), self.shared.limits, self.mapped_bytes());
        let mut limit =
            limits.buffers.map_or("no limit is set".into(), |limit| format!("the limit is {}", Bytes(limit)));
        if let Some(most) = limits.mapped {
            limit += &format!(", {} is mapped of the {} that mappedLimit allows", Bytes(mapped), Bytes(most));
        }
        let free = self.is_open().then(|| self.driver().free_memory(self.index).ok()).flatten();
        let could_map = self.room_to_map(core).min(free.unwrap_or(u64::MAX));
        let scattered = (mapped - core.backing.spare_bytes()).saturating_sub(usage.bytes());
        let is_fragmented =
            bytes <= self.room_under_limit(core) && bytes > could_map && bytes - could_map <= scattered;
        let advice = match is_fragmented {
            true => format!(
                "The cause is fragmentation: {} of what is mapped lies between live buffers, in gaps too small for \
                 this. Close buffers that were made together, or give long-lived ones an evictable scope",
                Bytes(scattered)
            ),
            false => "Close buffers, or ask for less".into(),
        };
        format!(
            "device {} has no room for {}: {} in {} live buffers ({} named), {limit}, and the device has {} free of \
             {}. {advice}",
            self.index,
            Bytes(bytes),
            Bytes(usage.bytes()),
            usage.buffers,
            Bytes(usage.named_bytes),
            free.map_or("unknown".into(), |free| Bytes(free).to_string()),
            Bytes(self.info().total_memory),
        )
    }
}
