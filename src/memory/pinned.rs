//! Page-locked host memory: the library's own, and the buffers that users get.

use std::collections::{HashMap, HashSet};
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use parking_lot::Mutex;

use super::ordering::{Tracked, Tracker, on_host};
use super::{Heap, Mapping, Use};
use crate::backend::{Driver, Span};
use crate::error::{Bytes, Detail, Error, ErrorKind, Result, ensure, err};
use crate::gate::Touch;
use crate::stream::Marks;

/// Everything that a runtime has pinned.
pub(crate) struct HostMemory {
    driver: Arc<dyn Driver>,
    pub limit: Option<u64>,
    /// What is pinned, or about to be.
    bytes: AtomicU64,
    /// The part of that which is for [`Staging`](super::staging::Staging).
    staging: AtomicU64,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// By address: the device it was pinned through, and the memory, kept mapped until it is unpinned.
    pinned: HashMap<u64, (usize, Arc<Mapping>)>,
    /// The addresses among them that are for staging.
    staging: HashSet<u64>,
    /// Dropped, and waiting for its last copies.
    dropped: Vec<(u64, Marks)>,
}

/// Pinned memory. Its owner must see its copies finish, or pass their marks to `free_after`, before the drop.
pub(crate) struct PinnedMemory {
    host: Arc<HostMemory>,
    mapping: Arc<Mapping>,
    last_uses: Marks,
}

impl HostMemory {
    pub(super) fn new(driver: Arc<dyn Driver>, limit: Option<u64>) -> Arc<HostMemory> {
        Arc::new(HostMemory {
            driver,
            limit,
            bytes: AtomicU64::new(0),
            staging: AtomicU64::new(0),
            state: Mutex::default(),
        })
    }

    /// Zeroed memory, pinned through an open device and usable by all.
    pub fn allocate(self: &Arc<Self>, device: usize, bytes: u64) -> Result<PinnedMemory> {
        self.allocate_within(&|| self.limit.unwrap_or(u64::MAX), device, bytes)
    }

    /// A staging chunk counts, but is never refused: without one, nothing could be moved to make room.
    pub fn allocate_staging(self: &Arc<Self>, device: usize, bytes: u64) -> Result<PinnedMemory> {
        let pages = Mapping::length_for(bytes);
        self.staging.fetch_add(pages, SeqCst);
        let memory = self
            .allocate_within(&|| u64::MAX, device, bytes)
            .inspect_err(|_| _ = self.staging.fetch_sub(pages, SeqCst))?;
        self.state.lock().staging.insert(memory.span().address);
        Ok(memory)
    }

    /// For a user's buffer. Staging does not count against the limit here, or another thread's transfer could make this
    /// fail.
    fn allocate_beside_staging(self: &Arc<Self>, device: usize, bytes: u64) -> Result<PinnedMemory> {
        let limit = || self.limit.unwrap_or(u64::MAX).saturating_add(self.staging.load(SeqCst));
        self.allocate_within(&limit, device, bytes)
    }

    fn allocate_within(
        self: &Arc<Self>,
        limit: &dyn Fn() -> u64,
        device: usize,
        bytes: u64,
    ) -> Result<PinnedMemory> {
        self.sweep();
        let pages = Mapping::length_for(bytes);
        let counted = self
            .bytes
            .fetch_update(SeqCst, SeqCst, |now| now.checked_add(pages).filter(|&sum| sum <= limit()));
        if let (Err(now), Some(limit)) = (counted, self.limit) {
            let (bytes, now, limit) = (Bytes(bytes), Bytes(now), Bytes(limit));
            return Err(err!(
                OutOfMemory,
                "cannot pin {bytes} of host memory: {now} is pinned, and hostMemoryLimit is {limit}"
            ));
        }
        let pin = |mapping: Mapping| self.driver.pin(device, mapping.span()).map(|()| Arc::new(mapping));
        let mapping = Mapping::new(bytes).and_then(pin);
        let mapping =
            mapping.inspect_err(|_| _ = self.bytes.fetch_sub(counted.map_or(0, |_| pages), SeqCst))?;
        self.state.lock().pinned.insert(mapping.span().address, (device, mapping.clone()));
        Ok(PinnedMemory { host: self.clone(), mapping, last_uses: Marks::default() })
    }

    pub fn pinned_bytes(&self) -> u64 {
        self.bytes.load(SeqCst)
    }

    /// The pinned bytes, less what has been dropped and waits for a [`sweep`](Self::sweep).
    #[cfg(feature = "jvm")]
    pub fn live_bytes(&self) -> u64 {
        let state = self.state.lock();
        let dropped = state.dropped.iter().filter_map(|(address, _)| state.pinned.get(address));
        self.pinned_bytes().saturating_sub(dropped.map(|(_, mapping)| mapping.span().bytes).sum())
    }

    /// Whether the limit has room for `bytes` more.
    pub fn has_room(&self, bytes: u64) -> bool {
        self.limit.is_none_or(|limit| self.pinned_bytes().saturating_add(Mapping::length_for(bytes)) <= limit)
    }

    pub(super) fn has_dropped(&self) -> bool {
        !self.state.lock().dropped.is_empty()
    }

    /// Unpins what was dropped and is no longer being copied.
    pub fn sweep(&self) {
        let dropped = std::mem::take(&mut self.state.lock().dropped);
        for (address, last_uses) in dropped {
            if !last_uses.is_over() {
                self.state.lock().dropped.push((address, last_uses));
                continue;
            }
            let (entry, was_staging) = {
                let mut state = self.state.lock();
                (state.pinned.remove(&address), state.staging.remove(&address))
            };
            if let Some((device, mapping)) = entry {
                self.driver.unpin(device, mapping.span());
                self.bytes.fetch_sub(mapping.span().bytes, SeqCst);
                self.staging.fetch_sub(if was_staging { mapping.span().bytes } else { 0 }, SeqCst);
                // SAFETY: the pinned memory that lay here has been dropped.
                unsafe { mapping.discard() };
            }
        }
    }

    pub(super) fn close(&self, driver_usable: bool) {
        let mut state = self.state.lock();
        let State { pinned, dropped, .. } = std::mem::take(&mut *state);
        if driver_usable {
            pinned.values().for_each(|(device, mapping)| self.driver.unpin(*device, mapping.span()));
        }
        for (_, mapping) in dropped.iter().filter_map(|(address, _)| pinned.get(address)) {
            // SAFETY: the pinned memory that lay here has been dropped.
            unsafe { mapping.discard() };
        }
    }
}

impl PinnedMemory {
    pub fn span(&self) -> Span {
        self.mapping.span()
    }

    /// The bytes. No copy into them may be in flight.
    pub fn bytes(&self) -> &[u8] {
        // SAFETY: the mapping outlives the borrow, and the host writes it only through `&mut self`.
        unsafe { std::slice::from_raw_parts(self.span().address as *const u8, self.span().bytes as usize) }
    }

    /// The bytes. No copy into or out of them may be in flight.
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: the mapping outlives the borrow, which is exclusive.
        unsafe { std::slice::from_raw_parts_mut(self.span().address as *mut u8, self.span().bytes as usize) }
    }

    pub fn free_after(&mut self, last_uses: &Marks) {
        self.last_uses.merge(last_uses);
    }
}

impl Drop for PinnedMemory {
    fn drop(&mut self) {
        let (mut state, address) = (self.host.state.lock(), self.span().address);
        if state.pinned.contains_key(&address) {
            state.dropped.push((address, std::mem::take(&mut self.last_uses)));
        } else {
            // The runtime has closed, and unpinned it.
            // SAFETY: references to the bytes borrow from `self`.
            unsafe { self.mapping.discard() };
        }
    }
}

/// Page-locked host memory, which devices copy at full speed and without holding up the caller.
///
/// Clones share the memory, which is freed when the last is dropped or on [`PinnedBuffer::close`].
#[derive(Clone)]
pub struct PinnedBuffer(Arc<Pinned>);

struct Pinned {
    heap: Arc<Heap>,
    span: Span,
    /// Keeps the addresses safe to touch after a close, for the sake of the JVM's views.
    _mapping: Arc<Mapping>,
    memory: Mutex<Option<PinnedMemory>>,
    tracker: Tracker,
}

impl Tracked for Pinned {
    fn tracker(&self) -> &Tracker {
        &self.tracker
    }

    fn free(&self, last_uses: Marks) {
        if let Some(mut memory) = self.memory.lock().take() {
            memory.free_after(&last_uses);
        }
    }

    fn label(&self) -> String {
        "the pinned buffer".into()
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        self.close_tracked();
    }
}

impl PinnedBuffer {
    pub(super) fn allocate(heap: &Arc<Heap>, bytes: u64) -> Result<PinnedBuffer> {
        heap.open()?;
        let host = &heap.shared.host;
        if !host.has_room(bytes) {
            heap.shared.staging.clear();
        }
        let memory = host.allocate_beside_staging(heap.index, bytes).map_err(|error| match error.kind() {
            // Collecting forgotten pinned buffers may make room.
            kind @ ErrorKind::OutOfMemory => {
                Error::detailed(kind, error.to_string(), Detail::HostShortage { device: heap.index, bytes })
            }
            _ => error,
        })?;
        Ok(PinnedBuffer(Arc::new(Pinned {
            heap: heap.clone(),
            span: Span { address: memory.span().address, bytes },
            _mapping: memory.mapping.clone(),
            memory: Mutex::new(Some(memory)),
            tracker: Tracker::new(Marks::default()),
        })))
    }

    /// The size in bytes.
    pub fn size_bytes(&self) -> u64 {
        self.0.span.bytes
    }

    /// Waits for copies into it, then lends its bytes, which are aligned for any element type.
    ///
    /// Copies into it wait until `access` returns, so `access` must not start one.
    pub fn with_bytes<T>(&self, access: impl FnOnce(&[u8]) -> T) -> Result<T> {
        let span = self.0.span;
        self.on_host(self.read(), || {
            // SAFETY: the memory is mapped, no copy into it is in flight, and the shared submit lock keeps writers out.
            access(unsafe { std::slice::from_raw_parts(span.address as _, span.bytes as _) })
        })
    }

    /// Waits for all copies of it, then lends its bytes to change. `access` must not use this buffer.
    pub fn with_bytes_mut<T>(&self, access: impl FnOnce(&mut [u8]) -> T) -> Result<T> {
        let span = self.0.span;
        self.on_host(self.write(), || {
            // SAFETY: the memory is mapped, no copy of it is in flight, and the submit lock is exclusive.
            access(unsafe { std::slice::from_raw_parts_mut(span.address as _, span.bytes as _) })
        })
    }

    /// Frees the memory once the copies already enqueued have finished. Never waits.
    pub fn close(&self) {
        self.0.close_tracked();
    }

    fn on_host<T>(&self, usage: Use<'_>, access: impl FnOnce() -> T) -> Result<T> {
        let heap = &self.0.heap;
        self.check_open()?;
        let wait = |marks: &Marks| {
            heap.shared.gate.enter(heap.index, Touch::Driver).and_then(|_pass| marks.synchronize())
        };
        on_host(usage, wait, access)
    }

    pub(crate) fn heap(&self) -> &Arc<Heap> {
        &self.0.heap
    }

    pub(crate) fn check_open(&self) -> Result<()> {
        self.0.heap.shared.gate.check_not_closed()?;
        self.0.check_open()
    }

    /// `bytes` of it from `offset` on, if it has them.
    pub(crate) fn part(&self, offset: u64, bytes: u64) -> Result<Span> {
        ensure!(
            offset.checked_add(bytes).is_some_and(|end| end <= self.size_bytes()),
            InvalidArgument,
            "{bytes} bytes from byte {offset} are out of range for a pinned buffer of {} bytes",
            self.size_bytes()
        );
        Ok(Span { address: self.0.span.address + offset, bytes })
    }

    pub(crate) fn read(&self) -> Use<'_> {
        Use { memory: &*self.0, writes: false, buffer: None }
    }

    pub(crate) fn write(&self) -> Use<'_> {
        Use { writes: true, ..self.read() }
    }
}

impl fmt::Debug for PinnedBuffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "PinnedBuffer({} bytes)", self.size_bytes())
    }
}
