//! Host pages, got the fastest way to pin: huge pages, first touched by several threads.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use memmap2::{Advice, MmapMut, MmapRaw, UncheckedAdvice};
use parking_lot::Mutex;

use crate::backend::{Span, cgroup};
use crate::error::{Bytes, Result, ensure, err};
use crate::parallel;

const PAGE: u64 = 4096;
const HUGE_PAGE: u64 = 2 << 20;
/// What one thread is given to touch, at the least.
const SHARE: u64 = 32 << 20;
/// What is left for the kernel's own use, and for what the process allocates between two looks at the room.
const HEADROOM: u64 = 16 << 20;

/// Zeroed, page-aligned host memory.
pub(crate) struct Mapping {
    /// Longer than `usable`, which has to start on a huge page if it is to have any.
    whole: MmapRaw,
    usable: Span,
}

impl Mapping {
    pub fn new(bytes: u64) -> Result<Mapping> {
        // Until its pages are touched a mapping counts for nothing, so two large ones could both find room.
        static LARGE: Mutex<()> = Mutex::new(());
        let _alone = if bytes >= SHARE { Some(LARGE.lock()) } else { None };
        static ROOM_CHECK: RoomCheck = RoomCheck(AtomicU64::new(0));
        ROOM_CHECK.admit(Mapping::length_for(bytes), available_memory)?;
        let alignment = if bytes >= HUGE_PAGE { HUGE_PAGE } else { PAGE };
        let bytes = Mapping::length_for(bytes);
        let length = bytes.saturating_add(alignment - PAGE);
        let whole = MmapMut::map_anon(length as usize)
            .map_err(|cause| err!(OutOfMemory, "cannot map {} of host memory: {cause}", Bytes(bytes)))?;
        let usable = Span { address: (whole.as_ptr() as u64).next_multiple_of(alignment), bytes };
        // Only the usable part, or its last few pages could take a whole huge one.
        let _ = whole.advise_range(
            Advice::HugePage,
            usable.address as usize - whole.as_ptr().addr(),
            bytes as usize,
        );
        let mapping = Mapping { whole: whole.into(), usable };
        mapping.touch()?;
        Ok(mapping)
    }

    pub fn length_for(bytes: u64) -> u64 {
        bytes.max(1).checked_next_multiple_of(PAGE).unwrap_or(u64::MAX)
    }

    /// Whole pages, at least as long as was asked for.
    pub fn span(&self) -> Span {
        self.usable
    }

    /// Gives the pages back, and keeps the addresses readable and writable.
    ///
    /// # Safety
    ///
    /// No reference to the bytes may be alive.
    pub(super) unsafe fn discard(&self) {
        // SAFETY: the caller has no reference whose bytes would change under it.
        let _ = unsafe { self.whole.unchecked_advise(UncheckedAdvice::DontNeed) };
    }

    fn touch(&self) -> Result<()> {
        let span = self.usable;
        let starts: Vec<u64> = (span.address..span.end()).step_by(SHARE as usize).collect();
        let threads = parallel::cores().min((span.bytes / SHARE) as usize);
        let touch_from = |_: &mut (), &start: &u64| {
            for address in (start..span.end().min(start + SHARE)).step_by(PAGE as usize) {
                // SAFETY: the address is in the mapping, which nobody else has seen yet.
                unsafe { (address as *mut u8).write_volatile(0) };
            }
            Ok(())
        };
        parallel::map_on(threads, &starts, touch_from).map(drop)
    }
}

/// Refuses to touch more memory than is available, for which the kernel would kill the process. Reading what is
/// available costs more than a small mapping does, so this holds the bytes that may be mapped before it is read again.
struct RoomCheck(AtomicU64);

impl RoomCheck {
    fn admit(&self, bytes: u64, available: impl FnOnce() -> Option<u64>) -> Result<()> {
        if self.0.fetch_update(Relaxed, Relaxed, |allowance| allowance.checked_sub(bytes)).is_ok() {
            return Ok(());
        }
        let room = available().unwrap_or(u64::MAX).saturating_sub(HEADROOM);
        self.0.store(room.saturating_sub(bytes).min(HEADROOM), Relaxed);
        ensure!(
            bytes <= room,
            OutOfMemory,
            "cannot pin {} of host memory: only {} is available, on this machine and within the process's cgroup",
            Bytes(bytes),
            Bytes(room)
        );
        Ok(())
    }
}

/// What the machine, and the process's control groups, could still give.
pub(crate) fn available_memory() -> Option<u64> {
    let machine = std::fs::read_to_string("/proc/meminfo").ok().and_then(|text| {
        let kibibytes = text.lines().find_map(|line| line.strip_prefix("MemAvailable:"))?;
        kibibytes.split_whitespace().next()?.parse::<u64>().ok()?.checked_mul(1024)
    });
    cgroup::limits().iter().map(cgroup::Limit::room).chain(machine).min()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn small_mappings_are_refused_too_once_they_add_up_and_few_of_them_look() {
        let (guard, mut left, mut looks) = (RoomCheck(AtomicU64::new(0)), 128 << 20, 0);
        let refusal = loop {
            let look = || {
                looks += 1;
                Some(left)
            };
            match guard.admit(1 << 20, look) {
                Ok(()) => left -= 1 << 20,
                Err(refusal) => break refusal,
            }
        };
        assert_eq!((left, looks, refusal.kind()), (HEADROOM, 8, crate::ErrorKind::OutOfMemory));
    }
}
