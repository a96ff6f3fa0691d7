//! `NativeBuffer`: device buffers, their views, and pinned buffers.

use std::sync::Arc;

use super::checkpoints::having_waited;
use super::convert::{Shape, count, device_index};
use super::env::Object;
use super::handles::{Table, input_by_handle};
use super::runtime::{Hosted, RUNTIMES, init};
use crate::dtype::DType;
use crate::memory::{Buffer, PinnedBuffer, RetainedMemory};

pub(super) static BUFFERS: Table<Buffer> = Table::new("the buffer");
static PINNED: Table<PinnedBuffer> = Table::new("the pinned buffer");
static RETAINED: Table<Arc<RetainedMemory>> = Table::new("the retained memory");

input_by_handle!(Buffer, BUFFERS);
input_by_handle!(PinnedBuffer, PINNED);

/// What the anonymous buffers of one device have in common.
fn family(runtime: u64, device: i32) -> u64 {
    runtime << 32 | u64::from(device as u32)
}

#[inline]
fn give_up(handle: u64, close: bool) {
    if let Some(buffer) = &BUFFERS.retire(handle, |buffer| close && buffer.empty())
        && close
    {
        having_waited(|| buffer.close());
    }
}

natives! { NativeBuffer;
    gated fn allocate(runtime: u64, device: i32, dtype: DType, shape: Shape, zeros: bool) -> u64 {
        let allocate = |hosted: &Arc<Hosted>| hosted.runtime.device(device_index(device)?)?.anonymous(dtype, &shape.0, init(zeros));
        Ok(BUFFERS.insert_into(family(runtime, device), RUNTIMES.with(runtime, allocate)?))
    }

    /// The quick way to an uninitialized anonymous buffer of the first `rank` lengths. 0 if there is none.
    plain fn reuse(caller: u64, runtime: u64, device: i32, dtype: DType, rank: i32, a: u64, b: u64, c: u64, d: u64) -> u64 {
        let refill = |shell: &mut Buffer| [a, b, c, d].get(..rank as usize).is_some_and(|shape| shell.refill(dtype, shape));
        Ok(BUFFERS.revive(caller, family(runtime, device), refill).unwrap_or(0))
    }

    /// Its device, the ordinal of its type, its serial number, then its shape.
    plain fn describe(buffer: Buffer) -> Vec<i64> {
        let head = [buffer.device() as u64, buffer.dtype() as u64, buffer.serial()];
        Ok(head.iter().chain(buffer.shape()).map(|&value| value as i64).collect())
    }

    plain fn name(buffer: Buffer) -> Option<String> {
        Ok(buffer.name().map(str::to_owned))
    }

    gated fn address(buffer: Buffer) -> u64 {
        buffer.address()
    }

    gated fn retain(buffer: Buffer, for_interop: bool) -> u64 {
        Ok(RETAINED.insert(Arc::new(if for_interop { buffer.retain_for_interop() } else { buffer.retain() }?)))
    }

    plain fn retainedAddress(handle: u64) -> u64 {
        RETAINED.with(handle, |memory| memory.address())
    }

    plain fn forgetRetained(handle: u64) {
        RETAINED.remove(handle);
        Ok(())
    }

    plain fn isOpen(handle: u64) -> bool {
        Ok(BUFFERS.get(handle).is_ok_and(|buffer| buffer.check_open().is_ok()))
    }

    plain fn slice(buffer: Buffer, from_row: i64, rows: i64) -> u64 {
        Ok(BUFFERS.insert(buffer.slice(count("the first row", from_row)?, count("the number of rows", rows)?)?))
    }

    plain fn reshape(buffer: Buffer, shape: Shape) -> u64 {
        Ok(BUFFERS.insert(buffer.reshape(&shape.0)?))
    }

    /// Gives up the handle, and with `close` the memory too.
    plain fn forget(handle: u64, close: bool) {
        give_up(handle, close);
        Ok(())
    }

    plain fn closeAll(handles: Vec<i64>) {
        handles.into_iter().for_each(|handle| give_up(handle as u64, true));
        Ok(())
    }

    /// Frees an anonymous buffer that became unreachable.
    plain fn reclaim(handle: u64) {
        BUFFERS.remove(handle).inspect(Buffer::close_leaked);
        Ok(())
    }

    gated fn allocatePinned(hosted: Arc<Hosted>, device: i32, bytes: i64) -> u64 {
        Ok(PINNED.insert(hosted.runtime.device(device_index(device)?)?.allocate_pinned(count("a size", bytes)?)?))
    }

    /// Another handle, which keeps the addresses mapped even after a close.
    plain fn retainPinned(pinned: PinnedBuffer) -> u64 {
        Ok(PINNED.insert(pinned))
    }

    plain fn view[env](pinned: PinnedBuffer, offset: i64, length: i32) -> Object {
        pinned.check_open()?;
        let span = pinned.part(count("an offset", offset)?, count("a length", length)?)?;
        // SAFETY: Java keeps the handle that it passed, and so the mapping, until the view is unreachable.
        unsafe { env.new_direct_bytes(span.address, length) }
    }

    /// Gives up the handle, and with `close` the memory too.
    plain fn forgetPinned(handle: u64, close: bool) {
        PINNED.remove(handle).filter(|_| close).inspect(PinnedBuffer::close);
        Ok(())
    }
}
