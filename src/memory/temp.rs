//! Memory that an operation borrows: what a device has to spare, and one region of pinned host memory that is
//! kept from one use to the next, since pinning takes several times as long as copying.

use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use parking_lot::Mutex;

use super::{Heap, Loan, PinnedMemory, available_memory};
use crate::backend::{Backend, GRANULE, Span};
use crate::error::{ErrorKind, Result};

/// Mapping costs about the same for any piece, and a larger one is harder to find.
const PIECE_BYTES: u64 = 1 << 30;
/// This fraction of a card is left for libraries that allocate for themselves, and cannot be made to wait.
const HEADROOM_DIVISOR: u64 = 16;

/// Device memory outside the arenas. An allocation that runs short waits for it to be dropped, which must be
/// under a scope's lock and after its copies have finished.
pub(crate) struct TempMemory {
    heap: Arc<Heap>,
    range: Span,
    mapped: Vec<Span>,
    _loan: Loan,
}

impl TempMemory {
    /// How much an open device could lend now.
    pub fn room(heap: &Heap, limit: u64) -> Result<u64> {
        let shared = &heap.shared;
        if limit == 0 || shared.are_loans_wanted() || shared.requests.is_contended() {
            return Ok(0);
        }
        let mut free = heap.driver().free_memory(heap.index)?;
        free = free.saturating_sub(heap.info().total_memory / HEADROOM_DIVISOR);
        if heap.driver().backend() == Backend::Host {
            // Mapping always succeeds there; it is touching too much that gets the process killed.
            free = free.min(available_memory().unwrap_or(0) / 2);
        }
        let lent = heap.lent.load(SeqCst);
        free = free.min(shared.limits.mapped.unwrap_or(u64::MAX).saturating_sub(heap.mapped_bytes() + lent));
        let under_limit = heap.capacity().saturating_sub(heap.usage().bytes() + lent);
        // Or a wake would wait for another scope's write, whatever else left.
        let beside_a_wake = heap.room_for_regions().saturating_sub(heap.largest_evicted.load(SeqCst) + lent);
        Ok((free.min(under_limit).min(beside_a_wake) / GRANULE * GRANULE).min(limit))
    }

    /// `None` if somebody else got the memory first.
    pub fn borrow(heap: &Arc<Heap>, bytes: u64) -> Result<Option<TempMemory>> {
        let (driver, bytes) = (heap.driver(), bytes.max(1).next_multiple_of(GRANULE));
        let Some(loan) = heap.lend(bytes) else { return Ok(None) };
        let attempt = || {
            let range = Span { address: driver.reserve(heap.index, 0, bytes)?, bytes };
            let mut temp = TempMemory { heap: heap.clone(), range, mapped: Vec::new(), _loan: loan };
            for address in (range.address..range.end()).step_by(PIECE_BYTES as usize) {
                let piece = Span { address, bytes: PIECE_BYTES.min(range.end() - address) };
                driver.map(heap.index, piece)?;
                temp.mapped.push(piece);
            }
            Ok(temp)
        };
        unless_short(attempt())
    }

    pub fn device(&self) -> usize {
        self.heap.index
    }

    pub fn bytes(&self) -> u64 {
        self.range.bytes
    }

    pub fn address(&self) -> u64 {
        self.range.address
    }
}

impl Drop for TempMemory {
    fn drop(&mut self) {
        let (driver, device) = (self.heap.driver(), self.heap.index);
        if self.mapped.iter().filter(|&&piece| driver.unmap(device, piece).is_err()).count() == 0 {
            driver.unreserve(device, self.range);
        }
    }
}

/// Turns a shortage into `None`, for callers who have a slower way.
pub(crate) fn unless_short<T>(outcome: Result<T>) -> Result<Option<T>> {
    match outcome {
        Err(error) if error.kind() == ErrorKind::OutOfMemory => Ok(None),
        other => other.map(Some),
    }
}

/// The largest pinned region that is not in use.
#[derive(Clone, Default)]
pub(crate) struct PinnedCache(Arc<Mutex<Option<PinnedMemory>>>);

/// Pinned memory that goes back to the cache. Its copies must have finished by then.
pub(crate) struct CachedPinned {
    memory: Option<PinnedMemory>,
    home: PinnedCache,
}

impl PinnedCache {
    pub fn ready_bytes(&self) -> u64 {
        self.0.lock().as_ref().map_or(0, |memory| memory.span().bytes)
    }

    /// At least `bytes`, pinned through `heap`'s device if the cache is too small.
    pub fn take(&self, heap: &Heap, bytes: u64) -> Result<CachedPinned> {
        let ready = self.0.lock().take().filter(|memory| memory.span().bytes >= bytes);
        let memory = match ready {
            Some(memory) => memory,
            None => {
                // Some slack, so that a scope which grows a little does not pin everything again.
                let roomy =
                    bytes.saturating_add(bytes / 64).checked_next_multiple_of(GRANULE).unwrap_or(bytes);
                let host = &heap.shared.host;
                host.sweep();
                host.allocate(heap.index, if host.has_room(roomy) { roomy } else { bytes })?
            }
        };
        Ok(CachedPinned { memory: Some(memory), home: self.clone() })
    }

    /// Whether a snapshot or a suspension has taken memory that it will give back.
    pub fn is_lent(&self) -> bool {
        Arc::strong_count(&self.0) > 1
    }

    pub fn release(&self) {
        *self.0.lock() = None;
    }
}

impl Deref for CachedPinned {
    type Target = PinnedMemory;

    fn deref(&self) -> &PinnedMemory {
        self.memory.as_ref().expect("it has its memory until it is dropped")
    }
}

impl Drop for CachedPinned {
    fn drop(&mut self) {
        let bytes = self.span().bytes;
        let mut ready = self.home.0.lock();
        if ready.as_ref().is_none_or(|other| other.span().bytes < bytes) {
            *ready = self.memory.take();
        }
    }
}
