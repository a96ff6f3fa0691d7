//! A buffer's memory, kept for a library that has a pointer to it and cannot be told when it closes.

use std::fmt;
use std::sync::Arc;

use super::ordering::Kept;
use super::{Buffer, Exposure, Heap};
use crate::error::{Result, ensure};

/// Keeps a buffer's memory allocated until dropped, even if the buffer, its scope or the runtime closes first.
pub struct RetainedMemory {
    address: u64,
    _kept: Kept,
    _heap: OpenHeap,
}

#[derive(Default)]
pub(super) struct Retainers {
    count: u64,
    /// The runtime has closed, and left the heap to the last of them. The value is whether the driver was usable.
    closing: Option<bool>,
}

/// Puts off the close of a heap.
struct OpenHeap(Arc<Heap>);

impl Buffer {
    /// As [`address`](Self::address), for a library that keeps the pointer, such as in a tensor.
    ///
    /// It promises that work through the pointer is declared by an interop block, or has finished when its lease
    /// ends. So the scope's checkpoints and evictions need not wait for the whole device.
    pub fn retain(&self) -> Result<RetainedMemory> {
        self.retain_as(Exposure::Ordered)
    }

    /// As [`retain`](Self::retain), with the promise that an interop block declares every write. So work goes on
    /// while a checkpoint copies the buffer. One that finds the promise broken is taken again, or fails if it was
    /// asynchronous, and the scope's later ones hold work until they have their copy.
    pub fn retain_for_interop(&self) -> Result<RetainedMemory> {
        self.retain_as(Exposure::Declared)
    }

    fn retain_as(&self, exposure: Exposure) -> Result<RetainedMemory> {
        let heap = OpenHeap::new(self.heap())?;
        let kept = Kept::new(self);
        self.check_open()?;
        Ok(RetainedMemory { address: self.hand_out(exposure)?, _kept: kept, _heap: heap })
    }
}

impl RetainedMemory {
    /// The device pointer. If the scope is evictable, or the runtime can be suspended, it is valid only in a lease
    /// that names the scope or an interop block that declares the buffer.
    pub fn address(&self) -> u64 {
        self.address
    }
}

impl fmt::Debug for RetainedMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "RetainedMemory({:#x})", self.address)
    }
}

impl OpenHeap {
    fn new(heap: &Arc<Heap>) -> Result<OpenHeap> {
        let mut retainers = heap.retainers.lock();
        ensure!(retainers.closing.is_none(), InvalidState, "the runtime is closed");
        retainers.count += 1;
        Ok(OpenHeap(heap.clone()))
    }
}

impl Drop for OpenHeap {
    /// This drop may call the driver, since a closed runtime is never suspended and has no sweep to leave it to.
    fn drop(&mut self) {
        let mut retainers = self.0.retainers.lock();
        retainers.count -= 1;
        if let Some(driver_usable) = retainers.closing.filter(|_| retainers.count == 0) {
            self.0.close(driver_usable);
        }
    }
}

impl Heap {
    pub(super) fn close_unless_retained(&self, driver_usable: bool) {
        let mut retainers = self.retainers.lock();
        retainers.closing = Some(driver_usable);
        if retainers.count == 0 {
            self.close(driver_usable);
        }
    }
}
