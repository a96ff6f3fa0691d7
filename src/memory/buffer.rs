//! Device buffers and their views.

use std::fmt;
use std::sync::Arc;

use smallvec::SmallVec;

use super::device::HeapRef;
use super::ordering::{Tracked, Tracker};
use super::{Exposure, Heap, Kind, Region, Use};
use crate::backend::Span;
use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::gate::Touch;
use crate::stream::Marks;
use crate::sync::BriefLock;

/// A typed, row-major array in device memory, or a view of part of one.
///
/// Clones and views share the memory. An anonymous buffer is freed when the last of them is dropped; a named
/// one belongs to its scope. [`Buffer::close`] frees either at once.
#[derive(Clone)]
pub struct Buffer {
    /// With no weak count, finding that it is unshared takes no atomic operation.
    allocation: triomphe::Arc<Allocation>,
    span: Span,
    dtype: DType,
    shape: SmallVec<[u64; 4]>,
    view: bool,
}

pub(super) struct Allocation {
    pub lane: Arc<HeapRef>,
    pub kind: Kind,
    pub name: Option<Arc<str>>,
    /// Unique in the process for a named buffer, and 0 for any other.
    pub serial: u64,
    pub span: Span,
    /// What it takes of its arena.
    pub block_bytes: u64,
    pub tracker: Tracker,
    pub region: Option<Arc<Region>>,
    /// How far a named buffer's address has been handed out.
    pub exposure: BriefLock<Exposure>,
}

impl Tracked for Allocation {
    fn tracker(&self) -> &Tracker {
        &self.tracker
    }

    fn free(&self, mut last_uses: Marks) {
        self.lane.free(self.kind, self.span, self.block_bytes, self.region.as_deref(), &mut last_uses);
    }

    fn label(&self) -> String {
        self.name.as_ref().map_or("the buffer".into(), |name| format!("buffer {name:?}"))
    }
}

impl Allocation {
    #[inline]
    fn close_unshared(&mut self) {
        if let Some(last_uses) = self.tracker.close_unshared() {
            self.lane.free(self.kind, self.span, self.block_bytes, self.region.as_deref(), last_uses);
        }
    }
}

impl Drop for Allocation {
    #[inline]
    fn drop(&mut self) {
        self.close_unshared();
    }
}

impl Buffer {
    #[inline]
    pub(super) fn new(allocation: Allocation, dtype: DType, shape: &[u64]) -> Buffer {
        let span = allocation.span;
        Buffer {
            allocation: triomphe::Arc::new(allocation),
            span,
            dtype,
            shape: SmallVec::from_slice(shape),
            view: false,
        }
    }

    /// The full name, scope prefixes included. `None` for an anonymous buffer.
    pub fn name(&self) -> Option<&str> {
        self.allocation.name.as_deref()
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The length of each dimension. Empty for a scalar.
    pub fn shape(&self) -> &[u64] {
        &self.shape
    }

    /// The number of elements.
    pub fn elements(&self) -> u64 {
        self.span.bytes / self.dtype.size()
    }

    /// The size in bytes.
    pub fn size_bytes(&self) -> u64 {
        self.span.bytes
    }

    /// The index of the device that holds it.
    pub fn device(&self) -> usize {
        self.heap().index
    }

    /// The device pointer, for other CUDA libraries. Use it only inside a lease or an interop block. If its scope
    /// is evictable, the lease must name that scope, or the block declare this buffer.
    ///
    /// The first call may wait for the zero fill, for the last use of the memory's previous owner, and for a
    /// checkpoint that is copying it.
    pub fn address(&self) -> Result<u64> {
        self.check_open()?;
        let name = self.name().filter(|_| self.exposure() != Exposure::Unordered);
        self.hand_out(name.map_or(Exposure::None, |name| self.heap().shared.names.exposure_of(name)))
    }

    pub(super) fn hand_out(&self, exposure: Exposure) -> Result<u64> {
        if self.name().is_some() && exposure > self.exposure() {
            self.region().into_iter().for_each(|region| region.expose(exposure));
            let mut own = self.allocation.exposure.lock();
            *own = exposure.max(*own);
        }
        let birth = self.allocation.tracker.birth();
        if !birth.is_finished() {
            let _pass = self.heap().shared.gate.enter(self.device(), Touch::Driver)?;
            birth.synchronize()?;
        }
        Ok(self.span.address)
    }

    /// A view of `rows` entries of the first dimension, from `from_row` on.
    pub fn slice(&self, from_row: u64, rows: u64) -> Result<Buffer> {
        self.check_open()?;
        ensure!(!self.shape.is_empty(), InvalidArgument, "{self} is a scalar, so it has no rows to slice");
        let all = self.shape[0];
        ensure!(
            from_row.checked_add(rows).is_some_and(|end| end <= all),
            InvalidArgument,
            "{rows} rows from row {from_row} are out of range for {self}"
        );
        let row = self.span.bytes.checked_div(all).unwrap_or(0);
        let mut view = Buffer { view: true, ..self.clone() };
        view.span = Span { address: self.span.address + from_row * row, bytes: rows * row };
        view.shape[0] = rows;
        Ok(view)
    }

    /// A view of the same elements with another shape.
    pub fn reshape(&self, shape: &[u64]) -> Result<Buffer> {
        self.check_open()?;
        ensure!(
            self.dtype.bytes_for(shape)? == self.span.bytes,
            InvalidArgument,
            "cannot reshape {self}, which has {} elements, to {shape:?}",
            self.elements()
        );
        Ok(Buffer { shape: SmallVec::from_slice(shape), view: true, ..self.clone() })
    }

    /// Frees the memory, once the work already enqueued on it has finished, and gives up the name. Clones
    /// and views are closed with it. Does nothing to a view, or a second time. Never waits, except that a
    /// named buffer waits for a final checkpoint that is due.
    pub fn close(&self) {
        if self.view {
            return;
        }
        match &self.allocation.name {
            Some(name) => self.heap().shared.names.close(name, self),
            None => self.close_memory(),
        }
    }

    /// Closes an anonymous buffer that its owner has lost, and counts that.
    #[cfg(feature = "jvm")]
    pub(crate) fn close_leaked(&self) {
        self.close_memory();
        self.heap().leaks.fetch_add(1, std::sync::atomic::Ordering::SeqCst);
    }

    /// Closes an anonymous buffer that nothing else refers to, leaving a shell for [`Buffer::refill`].
    #[cfg(feature = "jvm")]
    #[inline]
    pub(crate) fn empty(&mut self) -> bool {
        // A shell must not keep a closed runtime's heap alive.
        let alone = triomphe::Arc::get_mut(&mut self.allocation)
            .filter(|it| it.lane.heap.shared.gate.admits_anyone(&Touch::Driver));
        alone.map(Allocation::close_unshared).is_some()
    }

    /// Makes a shell into an uninitialized buffer, if its lane has a block for it. This skips the reference counts
    /// and the call to the allocator that are half the cost of a warm allocation.
    #[cfg(feature = "jvm")]
    #[inline]
    pub(crate) fn refill(&mut self, dtype: DType, shape: &[u64]) -> bool {
        let Some(allocation) = triomphe::Arc::get_mut(&mut self.allocation) else { return false };
        let reuse = |last_uses: &mut Marks| allocation.lane.reuse(dtype, shape, last_uses);
        let Some((block, bytes)) = allocation.tracker.reopen(reuse) else { return false };
        let span = Span { bytes, ..block };
        (allocation.span, allocation.block_bytes, self.span, self.dtype) = (span, block.bytes, span, dtype);
        self.shape.clear();
        shape.iter().for_each(|&length| self.shape.push(length));
        true
    }

    /// Whether the memory has been given up.
    pub fn is_closed(&self) -> bool {
        self.allocation.tracker.is_closed()
    }

    pub(super) fn close_memory(&self) {
        self.allocation.close_tracked();
    }

    pub(crate) fn check_open(&self) -> Result<()> {
        self.heap().shared.gate.check_not_closed()?;
        self.allocation.check_open()
    }

    pub(crate) fn heap(&self) -> &Arc<Heap> {
        &self.allocation.lane.heap
    }

    /// Where it lies. Safe to use only under a [`Use`], or under the cut with its scope frozen.
    pub(crate) fn span(&self) -> Span {
        self.span
    }

    pub(crate) fn shared_name(&self) -> Option<&Arc<str>> {
        self.allocation.name.as_ref()
    }

    #[inline]
    pub(crate) fn region(&self) -> Option<&Arc<Region>> {
        self.allocation.region.as_ref()
    }

    pub(crate) fn exposure(&self) -> Exposure {
        *self.allocation.exposure.lock()
    }

    pub(crate) fn serial(&self) -> u64 {
        self.allocation.serial
    }

    pub(crate) fn tracker(&self) -> &Tracker {
        &self.allocation.tracker
    }

    /// The same for its clones and views, and for nothing else while they last.
    pub(crate) fn identity(&self) -> usize {
        triomphe::Arc::as_ptr(&self.allocation).addr()
    }

    pub(crate) fn shares_memory_with(&self, other: &Buffer) -> bool {
        triomphe::Arc::ptr_eq(&self.allocation, &other.allocation)
    }

    /// Declares that a call reads it.
    pub(crate) fn read(&self) -> Use<'_> {
        Use { memory: &*self.allocation, writes: false, buffer: Some(self) }
    }

    /// Declares that a call writes it, and may read it too.
    pub(crate) fn write(&self) -> Use<'_> {
        Use { writes: true, ..self.read() }
    }
}

/// As in messages: `"weights" F32[3, 4]`.
impl fmt::Display for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(name) = self.name() {
            write!(f, "{name:?} ")?;
        }
        write!(f, "{}{:?}", self.dtype, self.shape())
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer({self} on device {})", self.device())
    }
}
