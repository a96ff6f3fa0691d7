//! Virtual memory and copies.

use std::ptr::{null, null_mut};
use std::sync::Once;

use super::api::{self, CUdevice, CUstream, sys};
use super::bound::Bound;
use crate::backend::{Span, Transfer};
use crate::error::{Bytes, Result};

fn location(card: CUdevice) -> sys::CUmemLocation {
    sys::CUmemLocation { type_: sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE, id: card }
}

pub(super) fn map(cu: &Bound, card: CUdevice, range: Span) -> Result<()> {
    // SAFETY: zero is a valid value of every field, and the default of those that are not set below.
    let mut properties: sys::CUmemAllocationProp = unsafe { std::mem::zeroed() };
    properties.type_ = sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
    properties.location = location(card);
    let mut memory = 0;
    cu.check_allocation(
        // SAFETY: this only writes the handle.
        unsafe { cu.cuMemCreate(&mut memory, range.bytes as usize, &properties, 0) },
        range.bytes,
    )
    .map_err(|error| error.during(format_args!("mapping {}", Bytes(range.bytes))))?;
    attach(cu, card, memory, range)
}

/// Freeing memory and making it again would take several times as long.
pub(super) fn remap(cu: &Bound, card: CUdevice, from: Span, to: u64) -> Result<()> {
    let mut memory = 0;
    // SAFETY: by the driver's contract `from` is a whole mapping that is out of use.
    unsafe {
        cu.check(cu.cuMemRetainAllocationHandle(&mut memory, from.address as _))?;
        cu.check(cu.cuMemUnmap(from.address, from.bytes as usize))
            .inspect_err(|_| _ = cu.cuMemRelease(memory))?;
    }
    attach(cu, card, memory, Span { address: to, ..from })
}

/// Maps `memory`, and gives up the handle either way: from here the mapping alone keeps it.
fn attach(cu: &Bound, card: CUdevice, memory: u64, range: Span) -> Result<()> {
    let bytes = range.bytes as usize;
    // SAFETY: by the driver's contract the range is reserved and has nothing mapped.
    unsafe {
        let mapped = cu.cuMemMap(range.address, bytes, 0, memory, 0);
        let _ = cu.cuMemRelease(memory);
        cu.check_allocation(mapped, range.bytes)?;
        set_access(cu, card, range, true).inspect_err(|_| _ = cu.cuMemUnmap(range.address, bytes))
    }
}

pub(super) fn set_access(cu: &Bound, card: CUdevice, range: Span, enabled: bool) -> Result<()> {
    use sys::CUmemAccess_flags::{CU_MEM_ACCESS_FLAGS_PROT_NONE, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    let flags = if enabled { CU_MEM_ACCESS_FLAGS_PROT_READWRITE } else { CU_MEM_ACCESS_FLAGS_PROT_NONE };
    let access = sys::CUmemAccessDesc { location: location(card), flags };
    // SAFETY: there is one description, and the range is a whole mapping.
    cu.check(unsafe { cu.cuMemSetAccess(range.address, range.bytes as usize, &access, 1) })
}

pub(super) fn copy_rows(
    cu: &Bound,
    stream: CUstream,
    first: Transfer,
    rows: u64,
    from_pitch: u64,
    to_pitch: u64,
) -> Result<()> {
    if rows <= 1 || first.bytes == 0 || (from_pitch, to_pitch) == (first.bytes, first.bytes) {
        return cu.copy(stream, first.from, first.to, rows * first.bytes);
    }
    let copy = sys::CUDA_MEMCPY2D {
        srcXInBytes: 0,
        srcY: 0,
        srcMemoryType: sys::CUmemorytype::CU_MEMORYTYPE_UNIFIED,
        srcHost: null(),
        srcDevice: first.from,
        srcArray: null_mut(),
        srcPitch: from_pitch as usize,
        dstXInBytes: 0,
        dstY: 0,
        dstMemoryType: sys::CUmemorytype::CU_MEMORYTYPE_UNIFIED,
        dstHost: null_mut(),
        dstDevice: first.to,
        dstArray: null_mut(),
        dstPitch: to_pitch as usize,
        WidthInBytes: first.bytes as usize,
        Height: rows as usize,
    };
    // SAFETY: by the driver's contract every row stays mapped until the copy has run.
    let status = unsafe { cu.cuMemcpy2DAsync_v2(&copy, stream) };
    if status.code != api::INVALID_VALUE {
        return cu.check(status);
    }
    // The driver refuses pitches of 2 GiB, and may refuse ones that it did not choose.
    static TOLD: Once = Once::new();
    TOLD.call_once(|| {
        log::warn!(
            "the driver refused to copy {rows} rows of {} bytes with pitches of {from_pitch} and {to_pitch} at \
             once, so such copies are made in parts, which is slower",
            first.bytes
        );
    });
    // By halves, so that if only some rows are at fault the rest still go in a few copies.
    [0..rows / 2, rows / 2..rows].into_iter().try_for_each(|half| {
        let (from, to) = (first.from + half.start * from_pitch, first.to + half.start * to_pitch);
        copy_rows(cu, stream, Transfer { from, to, ..first }, half.end - half.start, from_pitch, to_pitch)
    })
}
