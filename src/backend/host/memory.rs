//! Reserved and mapped address ranges. What is not mapped faults when touched, as on a GPU.

use std::collections::BTreeMap;
use std::io;

use parking_lot::RwLock;

use crate::backend::{GRANULE, Span, cgroup};
use crate::error::{Bytes, Detail, Error, ErrorKind, Result, ensure, err};

/// The memory that all of a runtime's host devices draw on.
pub(super) struct HostRam {
    pub total: u64,
    state: RwLock<State>,
}

#[derive(Default)]
struct State {
    mapped_bytes: u64,
    mappings: BTreeMap<u64, MappedPiece>,
}

struct MappedPiece {
    bytes: u64,
    /// One bit for each ordinal that may touch it.
    cards: u64,
}

impl HostRam {
    pub fn new() -> Self {
        Self { total: machine_memory(), state: RwLock::default() }
    }

    pub fn free(&self) -> u64 {
        self.total - self.state.read().mapped_bytes
    }

    pub fn map(&self, device: usize, card: usize, range: Span) -> Result<()> {
        let mut state = self.state.write();
        let shortage = |why: String| {
            let message = format!("host device {device} cannot map {}: {why}", Bytes(range.bytes));
            Error::detailed(ErrorKind::OutOfMemory, message, Detail::Shortage { device, bytes: range.bytes })
        };
        let free = self.total - state.mapped_bytes;
        if range.bytes > free {
            return Err(shortage(format!("{} of {} is free", Bytes(free), Bytes(self.total))));
        }
        ensure!(
            range.bytes > 0 && (range.address | range.bytes).is_multiple_of(GRANULE),
            Internal,
            "{range:x?} is not whole granules"
        );
        ensure!(state.overlapping(range).next().is_none(), Internal, "{range:x?} is already mapped");
        let access = libc::PROT_READ | libc::PROT_WRITE;
        // SAFETY: the range is part of one of our reservations, and nothing is mapped there.
        if unsafe { libc::mprotect(range.address as _, range.bytes as usize, access) } != 0 {
            return Err(shortage(io::Error::last_os_error().to_string()));
        }
        state.mappings.insert(range.address, MappedPiece { bytes: range.bytes, cards: 1 << card });
        state.mapped_bytes += range.bytes;
        Ok(())
    }

    pub fn unmap(&self, range: Span) -> Result<()> {
        let mut state = self.state.write();
        state.exactly(range)?;
        // SAFETY: this replaces a mapping of ours, on which no work is in flight.
        unsafe { map_inaccessible(range.address, range.bytes, libc::MAP_FIXED) }
            .map_err(|cause| err!(Driver, "cannot unmap {}: {cause}", Bytes(range.bytes)))?;
        state.mappings.remove(&range.address);
        state.mapped_bytes -= range.bytes;
        Ok(())
    }

    pub fn set_access(&self, card: usize, range: Span, enabled: bool) -> Result<()> {
        let mut state = self.state.write();
        let mapping = state.exactly(range)?;
        mapping.cards = mapping.cards & !(1 << card) | u64::from(enabled) << card;
        Ok(())
    }

    /// Refuses what a GPU could not do: touch another card's memory without a grant.
    pub fn check_reachable(&self, card: usize, range: Span) -> Result<()> {
        let granted = self.state.read().overlapping(range).all(|mapping| mapping.cards >> card & 1 == 1);
        ensure!(granted, Internal, "card {card} has no peer access to {range:x?}");
        Ok(())
    }
}

impl State {
    fn overlapping(&self, range: Span) -> impl Iterator<Item = &MappedPiece> {
        let below = self.mappings.range(..range.end()).rev();
        below
            .take_while(move |&(&address, mapping)| range.overlaps(Span { address, bytes: mapping.bytes }))
            .map(|(_, mapping)| mapping)
    }

    fn exactly(&mut self, range: Span) -> Result<&mut MappedPiece> {
        let mapping = self.mappings.get_mut(&range.address).filter(|mapping| mapping.bytes == range.bytes);
        mapping.ok_or_else(|| err!(Internal, "{range:x?} is not what one call mapped"))
    }
}

pub(super) fn reserve(hint: u64, bytes: u64) -> Result<u64> {
    if hint != 0 {
        // SAFETY: this flag never replaces a mapping.
        match unsafe { map_inaccessible(hint, bytes, libc::MAP_FIXED_NOREPLACE) } {
            Ok(address) if address == hint => return Ok(hint),
            // Kernels before 4.17 ignore the flag and choose an address themselves.
            Ok(address) => unreserve(Span { address, bytes }),
            Err(_) => {}
        }
    }
    // SAFETY: the kernel chooses a free address.
    let start = unsafe { map_inaccessible(0, bytes.saturating_add(GRANULE), 0) }.map_err(|cause| {
        err!(Driver, "cannot reserve {} of addresses: {cause}. Check `ulimit -v`", Bytes(bytes))
    })?;
    let aligned = start.next_multiple_of(GRANULE);
    unreserve(Span { address: start, bytes: aligned - start });
    unreserve(Span { address: aligned + bytes, bytes: start + GRANULE - aligned });
    Ok(aligned)
}

pub(super) fn unreserve(range: Span) {
    if range.bytes > 0 {
        // SAFETY: the range is a reservation of ours that nothing uses.
        unsafe { libc::munmap(range.address as _, range.bytes as usize) };
    }
}

/// memmap2 has neither `PROT_NONE` nor `MAP_FIXED`.
///
/// # Safety
///
/// With `MAP_FIXED`, the range must be ours and out of use.
unsafe fn map_inaccessible(address: u64, bytes: u64, flags: i32) -> io::Result<u64> {
    let flags = flags | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
    // SAFETY: the caller vouches for whatever this replaces.
    let start = unsafe { libc::mmap(address as _, bytes as usize, libc::PROT_NONE, flags, -1, 0) };
    if start == libc::MAP_FAILED { Err(io::Error::last_os_error()) } else { Ok(start as u64) }
}

/// The machine's RAM or the tightest limit of this process's cgroups, in whole granules.
fn machine_memory() -> u64 {
    // SAFETY: sysconf only reads.
    let ram =
        unsafe { libc::sysconf(libc::_SC_PHYS_PAGES) as u64 * libc::sysconf(libc::_SC_PAGESIZE) as u64 };
    cgroup::limits().iter().map(|limit| limit.bytes).fold(ram, u64::min) / GRANULE * GRANULE
}
