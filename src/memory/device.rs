//! A device as users see it: something to allocate on and to ask for figures.

use std::fmt;
use std::sync::Arc;

use super::buffer::Allocation;
use super::heap::{Fit, LANES, own_lane};
use super::ordering::Tracker;
use super::{Buffer, Heap, Kind, Names, Need, PinnedBuffer, Region, submit};
use crate::backend::Span;
use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::gate::{Touch, fresh_id};
use crate::prefix::check_name;
use crate::stream::Marks;

/// A GPU, a partition of one, or a host device. It is opened when it is first used.
#[derive(Clone)]
pub struct Device {
    lanes: Arc<[Arc<HeapRef>]>,
}

/// A buffer keeps its heap alive through its lane, so that threads do not contend for one reference count.
#[repr(align(128))]
pub(super) struct HeapRef {
    pub heap: Arc<Heap>,
    pub index: usize,
}

impl HeapRef {
    /// A block for an anonymous buffer, and the buffer's bytes, if one of its size was lately freed here and the gate
    /// is open. See [`Heap::reuse`].
    #[inline]
    pub(super) fn reuse(&self, dtype: DType, shape: &[u64], last_uses: &mut Marks) -> Option<(Span, u64)> {
        let gate = &self.heap.shared.gate;
        let bytes = dtype
            .bytes_for(shape)
            .ok()
            .filter(|_| gate.admits_anyone(&Touch::Driver) && !gate.poison().is_set(self.heap.index))?;
        self.heap.reuse(self.index, bytes, last_uses).map(|block| (block, bytes))
    }

    /// Gives back the block that starts with a buffer's `span`.
    #[inline]
    pub(super) fn free(
        &self,
        kind: Kind,
        span: Span,
        block_bytes: u64,
        region: Option<&Region>,
        last_uses: &mut Marks,
    ) {
        self.heap.free(self.index, kind, Span { bytes: block_bytes, ..span }, span.bytes, last_uses);
        if let Some(region) = region {
            region.remove(&self.heap, span.bytes);
        }
    }
}

/// What a new buffer holds.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Init {
    Zeros,
    Anything,
}

/// A device's memory at one moment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryStats {
    /// Bytes in live buffers.
    pub used_bytes: u64,
    /// The part of `used_bytes` that is in named buffers.
    pub named_bytes: u64,
    /// The number of live buffers.
    pub buffers: u64,
    /// Bytes taken from the driver: live buffers, workspaces, and freed memory kept for reuse.
    pub mapped_bytes: u64,
    /// The most that buffers may take: the limit, or else the device's memory.
    pub limit_bytes: u64,
    /// What more they may take before anything has to leave: that, less the live buffers and what leases have
    /// reserved and not yet used.
    pub room_bytes: u64,
}

impl Device {
    pub(super) fn new(heap: Arc<Heap>) -> Device {
        Device { lanes: (0..LANES).map(|index| Arc::new(HeapRef { heap: heap.clone(), index })).collect() }
    }

    /// Its place among the runtime's devices, from 0.
    pub fn index(&self) -> usize {
        self.heap().index
    }

    /// CUDA's number for the card.
    pub fn ordinal(&self) -> usize {
        self.heap().info().ordinal
    }

    /// The product name.
    pub fn name(&self) -> &str {
        &self.heap().info().name
    }

    /// The card's memory.
    pub fn total_bytes(&self) -> u64 {
        self.heap().info().total_memory
    }

    /// Bytes in live buffers.
    pub fn used_bytes(&self) -> u64 {
        self.heap().usage().bytes()
    }

    /// What the driver reports free on the card. Opens the device.
    pub fn free_bytes(&self) -> Result<u64> {
        let heap = self.heap();
        let _pass = heap.shared.gate.enter(heap.index, Touch::Driver)?;
        heap.open()?;
        heap.driver().free_memory(heap.index)
    }

    /// The memory figures. Makes no driver call.
    pub fn memory_stats(&self) -> MemoryStats {
        let (heap, usage) = (self.heap(), self.heap().usage());
        MemoryStats {
            used_bytes: usage.bytes(),
            named_bytes: usage.named_bytes,
            buffers: usage.buffers,
            mapped_bytes: heap.mapped_bytes(),
            limit_bytes: heap.capacity(),
            room_bytes: heap.capacity().saturating_sub(usage.bytes() + heap.reserved_and_unspent().1),
        }
    }

    /// An anonymous buffer of zeros: scratch, which checkpoints leave out.
    pub fn allocate(&self, dtype: DType, shape: &[u64]) -> Result<Buffer> {
        self.anonymous(dtype, shape, Init::Zeros)
    }

    /// An anonymous buffer that holds whatever its memory held before.
    pub fn allocate_uninitialized(&self, dtype: DType, shape: &[u64]) -> Result<Buffer> {
        self.anonymous(dtype, shape, Init::Anything)
    }

    /// A named buffer of zeros in the root scope.
    pub fn allocate_named(&self, name: &str, dtype: DType, shape: &[u64]) -> Result<Buffer> {
        self.named(name, dtype, shape, Init::Zeros, false)
    }

    /// Page-locked host memory, all zeros, that any of the runtime's devices can copy at full speed.
    pub fn allocate_pinned(&self, bytes: u64) -> Result<PinnedBuffer> {
        let heap = self.heap();
        heap.with_retry(|| {
            let _pass = heap.shared.gate.enter(heap.index, Touch::Driver)?;
            PinnedBuffer::allocate(heap, bytes)
        })
    }

    /// Gives freed memory back to the driver, waiting for its last uses. Returns how many bytes that was.
    pub(crate) fn trim(&self) -> Result<u64> {
        let heap = self.heap();
        let _pass = heap.shared.gate.enter(heap.index, Touch::Driver)?;
        let freed = heap.trim()?;
        heap.streams.sweep();
        if heap.is_open() {
            heap.driver().trim_handles(heap.index)?;
        }
        heap.shared.staging.clear();
        heap.shared.host.sweep();
        Ok(freed)
    }

    pub(crate) fn heap(&self) -> &Arc<Heap> {
        &self.lanes[0].heap
    }

    #[inline]
    pub(crate) fn anonymous(&self, dtype: DType, shape: &[u64], init: Init) -> Result<Buffer> {
        let (lane, mut inherited) = (&self.lanes[own_lane()], Marks::default());
        if init == Init::Anything
            && let Some((block, bytes)) = lane.reuse(dtype, shape, &mut inherited)
        {
            let (lane, tracker) = (lane.clone(), Tracker::new(inherited));
            let allocation = Allocation::unnamed(lane, Kind::Anonymous, block, bytes, tracker);
            return Ok(Buffer::new(allocation, dtype, shape));
        }
        let heap = self.heap();
        heap.with_retry(|| {
            let _pass = heap.shared.gate.enter(heap.index, Touch::Driver)?;
            self.create(Kind::Anonymous, dtype, shape)?.initialized(init)
        })
    }

    /// Makes and registers a named buffer. With `or_get`, one that exists and matches is returned instead.
    pub(crate) fn named(
        &self,
        name: &str,
        dtype: DType,
        shape: &[u64],
        init: Init,
        or_get: bool,
    ) -> Result<Buffer> {
        check_name(name)?;
        let (heap, names) = (self.heap(), &self.heap().shared.names);
        heap.with_retry(|| {
            let _pass = heap.shared.gate.enter(heap.index, Touch::Name(name.into()))?;
            let _creating = names.creating();
            if let Some(existing) = names.get(name) {
                if !or_get {
                    return Err(Names::taken(&existing));
                }
                ensure!(
                    (existing.dtype(), existing.shape(), existing.device()) == (dtype, shape, heap.index),
                    InvalidArgument,
                    "{existing} exists on device {}, but {dtype}{shape:?} on device {} was asked for",
                    existing.device(),
                    heap.index
                );
                return Ok(existing);
            }
            let region = names.region_of(name);
            let _pins = Region::pin_all(region.iter())?;
            let buffer = self.create_named(name.into(), region.as_ref(), dtype, shape, None);
            let buffer = buffer.map_err(|error| Need::attach(&error, region.iter()))?.initialized(init)?;
            names.insert(std::slice::from_ref(&buffer))?;
            Ok(buffer)
        })
    }

    /// Allocates with no name.
    #[inline]
    pub(crate) fn create(&self, kind: Kind, dtype: DType, shape: &[u64]) -> Result<Buffer> {
        Ok(Buffer::new(self.allocation(kind, dtype.bytes_for(shape)?, None)?, dtype, shape))
    }

    /// Allocates, at the address `wanted` if that is free, in a `region` that the caller has pinned. The buffer is
    /// not yet registered, and is freed if dropped before it is.
    pub(crate) fn create_named(
        &self,
        name: Arc<str>,
        region: Option<&Arc<Region>>,
        dtype: DType,
        shape: &[u64],
        wanted: Option<u64>,
    ) -> Result<Buffer> {
        let kind = region.map_or(Kind::Named, |region| Kind::Evictable(region.id));
        let mut allocation = self.allocation(kind, dtype.bytes_for(shape)?, wanted)?;
        if let Some(region) = region {
            region.add(self.heap(), allocation.span.bytes);
        }
        (allocation.name, allocation.serial, allocation.region) = (Some(name), fresh_id(), region.cloned());
        Ok(Buffer::new(allocation, dtype, shape))
    }

    #[inline]
    fn allocation(&self, kind: Kind, bytes: u64, wanted: Option<u64>) -> Result<Allocation> {
        let lane = self.lanes[own_lane()].clone();
        let (block, inherited) = lane.heap.allocate(lane.index, kind, bytes, wanted, Fit::Roomy)?;
        Ok(Allocation::unnamed(lane, kind, block, bytes, Tracker::new(inherited)))
    }
}

impl Buffer {
    #[inline]
    fn initialized(self, init: Init) -> Result<Buffer> {
        if init == Init::Zeros && self.size_bytes() > 0 {
            let stream = self.heap().service_stream()?;
            submit(&stream, &[self.write()], || stream.driver().zero(stream.raw(), self.span()))?;
            self.tracker().extend_birth();
        }
        Ok(self)
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Device({}, {})", self.index(), self.name())
    }
}

impl Allocation {
    #[inline]
    fn unnamed(lane: Arc<HeapRef>, kind: Kind, block: Span, bytes: u64, tracker: Tracker) -> Allocation {
        Allocation {
            lane,
            kind,
            name: None,
            serial: 0,
            span: Span { bytes, ..block },
            block_bytes: block.bytes,
            tracker,
            region: None,
            exposure: Default::default(),
        }
    }
}
