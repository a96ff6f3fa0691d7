//! The host back end: the CPU and ordinary memory, under a GPU's rules.
//!
//! It is strict where CUDA is, so that a mistake in the layers above shows without a GPU. All its devices
//! draw on the same RAM, so memory mapped on one is no longer free on any.

mod blas;
mod compute;
mod memory;
mod solver;
mod stream;

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use dashmap::DashMap;

use self::memory::HostRam;
use self::stream::{HostEvent, HostMark, HostStream};
use super::fingerprint::{Sum, WORD};
use super::*;
use crate::error::{Result, ensure, err};

pub(super) struct Host {
    devices: Vec<DeviceInfo>,
    opened: Vec<AtomicBool>,
    peers: Option<Vec<(usize, usize)>>,
    poison: Arc<Poison>,
    memory: HostRam,
    streams: DashMap<u64, Arc<HostStream>>,
    events: DashMap<u64, HostEvent>,
    next_handle: AtomicU64,
}

impl Host {
    pub fn new(selection: &Selection) -> Result<Self> {
        let present = selection.host_devices.unwrap_or(1);
        ensure!(
            (1..=MAX_DEVICES).contains(&present),
            InvalidArgument,
            "the host back end has 1 to {MAX_DEVICES} devices, not {present}"
        );
        for &(from, to) in selection.host_peers.iter().flatten() {
            ensure!(
                from.max(to) < present,
                InvalidArgument,
                "the peers {from} and {to} are not both among the {present} host devices"
            );
        }
        let memory = HostRam::new();
        let cores = [std::thread::available_parallelism().map_or(1, |cores| cores.get() as u32)];
        let shares = if selection.partitions.is_empty() { &cores[..] } else { &selection.partitions };
        let mut devices = Vec::new();
        for ordinal in selection.ordinals_among(present)? {
            devices.extend(shares.iter().map(|&compute_units| DeviceInfo {
                ordinal,
                name: format!("Host CPU {ordinal}"),
                total_memory: memory.total,
                compute_capability: (0, 0),
                is_partition: !selection.partitions.is_empty(),
                compute_units,
                memory_bandwidth: compute_units.into(),
            }));
        }
        Ok(Self {
            opened: devices.iter().map(|_| AtomicBool::new(false)).collect(),
            peers: selection.host_peers.clone(),
            poison: Arc::new(Poison::new(&devices)),
            devices,
            memory,
            streams: DashMap::new(),
            events: DashMap::new(),
            next_handle: AtomicU64::new(0x1000),
        })
    }

    fn card(&self, device: usize) -> usize {
        self.devices[device].ordinal
    }

    fn usable(&self, device: usize) -> Result<()> {
        self.poison.check(device)?;
        ensure!(self.opened[device].load(Ordering::Acquire), Internal, "device {device} is not open");
        Ok(())
    }

    fn stream(&self, stream: RawStream) -> Result<Arc<HostStream>> {
        self.usable(stream.device)?;
        let found = self.streams.get(&stream.handle).map(|found| Arc::clone(&found));
        found.ok_or_else(|| err!(Internal, "{stream:x?} was destroyed"))
    }

    fn with_event<T>(&self, event: RawEvent, visit: impl FnOnce(&mut HostEvent) -> T) -> Result<T> {
        self.usable(event.device)?;
        let found = self.events.get_mut(&event.handle).map(|mut found| visit(&mut found));
        found.ok_or_else(|| err!(Internal, "{event:x?} was destroyed"))
    }

    fn mark(&self, event: RawEvent) -> Result<Option<HostMark>> {
        self.with_event(event, |event| event.mark.clone())
    }

    fn enqueue(&self, stream: RawStream, job: impl FnOnce() + Send + 'static) -> Result<()> {
        self.stream(stream)?.enqueue(Box::new(job))
    }

    /// Runs a job in its turn on the stream, and waits for its answer.
    fn ask<T: Send + 'static>(
        &self,
        stream: RawStream,
        job: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T> {
        let (reply, answer) = crossbeam_channel::bounded(1);
        self.enqueue(stream, move || drop(reply.send(job())))?;
        self.synchronize_stream(stream)?;
        answer.try_recv().map_err(|_| err!(Internal, "a host stream skipped its work"))
    }

    fn check_reachable(&self, stream: RawStream, copy: Transfer) -> Result<()> {
        let card = self.card(stream.device);
        self.memory.check_reachable(card, Span { address: copy.from, bytes: copy.bytes })?;
        self.memory.check_reachable(card, Span { address: copy.to, bytes: copy.bytes })
    }
}

/// Does a copy that was enqueued through the [`Driver`].
fn transfer(copy: Transfer) {
    if copy.bytes > 0 {
        // SAFETY: by the driver's contract both ranges stay mapped until the stream has passed this job.
        unsafe { std::ptr::copy(copy.from as *const u8, copy.to as *mut u8, copy.bytes as usize) }
    }
}

fn fingerprint_of(group: &[Span]) -> u128 {
    let (mut sum, mut position) = (Sum::default(), 0);
    for range in group.iter().filter(|range| range.bytes > 0) {
        // SAFETY: by the driver's contract the range is mapped, and writers are ordered around this job.
        let bytes = unsafe { std::slice::from_raw_parts(range.address as *const u8, range.bytes as usize) };
        sum.add_range(bytes, position);
        position += range.bytes.div_ceil(WORD);
    }
    sum.finish(Sum::of_lengths(group))
}

impl Drop for Host {
    fn drop(&mut self) {
        self.streams.iter().for_each(|stream| stream.destroy());
    }
}

impl Driver for Host {
    fn backend(&self) -> Backend {
        Backend::Host
    }

    fn devices(&self) -> &[DeviceInfo] {
        &self.devices
    }

    fn poison(&self) -> &Poison {
        &self.poison
    }

    fn open(&self, device: usize) -> Result<()> {
        self.poison.check(device)?;
        self.opened[device].store(true, Ordering::Release);
        Ok(())
    }

    fn close(&self, device: usize) {
        self.opened[device].store(false, Ordering::Release);
    }

    fn free_memory(&self, device: usize) -> Result<u64> {
        self.usable(device).map(|()| self.memory.free())
    }

    fn synchronize_device(&self, device: usize) -> Result<()> {
        self.usable(device)?;
        let on_card = self.streams.iter().filter(|stream| self.card(stream.device) == self.card(device));
        let marks: Vec<_> = on_card.map(|stream| stream.mark()).collect();
        marks.iter().for_each(HostMark::wait);
        self.poison.check(device)
    }

    fn reserve(&self, device: usize, hint: u64, bytes: u64) -> Result<u64> {
        self.usable(device)?;
        memory::reserve(hint, bytes)
    }

    fn unreserve(&self, device: usize, range: Span) {
        // A poisoned device may still be in the middle of a job, and has kept its mappings.
        if self.poison.check(device).is_ok() {
            memory::unreserve(range);
        }
    }

    fn map(&self, device: usize, range: Span) -> Result<()> {
        self.usable(device)?;
        self.memory.map(device, self.card(device), range)
    }

    fn unmap(&self, device: usize, range: Span) -> Result<()> {
        self.usable(device)?;
        self.memory.unmap(range)
    }

    fn pin(&self, device: usize, _: Span) -> Result<()> {
        self.usable(device)
    }

    fn unpin(&self, _: usize, _: Span) {
        // The pages are about to be freed. Callers cannot wait for a poisoned device, so wait here for any copy that it
        // had begun.
        let poisoned = self.streams.iter().filter(|stream| self.poison.check(stream.device).is_err());
        let marks: Vec<_> = poisoned.map(|stream| stream.mark()).collect();
        marks.iter().for_each(HostMark::wait);
    }

    fn can_access_peer(&self, from: usize, to: usize) -> Result<bool> {
        let pair = (self.card(from), self.card(to));
        Ok(pair.0 == pair.1 || self.peers.as_ref().is_none_or(|peers| peers.contains(&pair)))
    }

    fn set_peer_access(&self, from: usize, to: usize, range: Span, enabled: bool) -> Result<()> {
        self.usable(to)?;
        ensure!(self.can_access_peer(from, to)?, Unsupported, "device {from} cannot reach device {to}");
        if self.card(from) == self.card(to) {
            return Ok(());
        }
        self.memory.set_access(self.card(from), range, enabled)
    }

    fn context_peer_access(&self, from: usize, to: usize) -> Result<bool> {
        Ok(self.card(from) == self.card(to))
    }

    fn create_stream(&self, device: usize, _: StreamPriority) -> Result<RawStream> {
        self.usable(device)?;
        let handle = self.next_handle.fetch_add(1, Ordering::Relaxed);
        self.streams.insert(handle, HostStream::new(device, Arc::clone(&self.poison)));
        Ok(RawStream { device, handle })
    }

    fn destroy_stream(&self, stream: RawStream) {
        if let Some((_, stream)) = self.streams.remove(&stream.handle) {
            stream.destroy();
        }
    }

    fn synchronize_stream(&self, stream: RawStream) -> Result<()> {
        self.stream(stream)?.mark().wait();
        self.poison.check(stream.device)
    }

    fn is_idle(&self, stream: RawStream) -> Result<bool> {
        Ok(self.stream(stream)?.mark().is_reached())
    }

    fn create_event(&self, device: usize, timed: bool) -> Result<RawEvent> {
        self.usable(device)?;
        let handle = self.next_handle.fetch_add(1, Ordering::Relaxed);
        self.events.insert(handle, HostEvent { timed, mark: None, reached: None });
        Ok(RawEvent { device, handle })
    }

    fn destroy_event(&self, event: RawEvent) {
        self.events.remove(&event.handle);
    }

    fn record(&self, event: RawEvent, stream: RawStream) -> Result<()> {
        ensure!(event.device == stream.device, Internal, "{event:x?} cannot be recorded on {stream:x?}");
        let reached = self.with_event(event, |event| event.timed)?.then(|| Arc::new(OnceLock::new()));
        if let Some(reached) = reached.clone() {
            self.enqueue(stream, move || _ = reached.set(Instant::now()))?;
        }
        let mark = Some(self.stream(stream)?.mark());
        self.with_event(event, |event| (event.mark, event.reached) = (mark, reached))
    }

    fn wait(&self, stream: RawStream, event: RawEvent) -> Result<()> {
        match self.mark(event)? {
            Some(mark) if !mark.is_reached() => self.enqueue(stream, move || mark.wait()),
            _ => self.usable(stream.device),
        }
    }

    fn is_done(&self, event: RawEvent) -> Result<bool> {
        let done = self.mark(event)?.is_none_or(|mark| mark.is_reached());
        self.poison.check(event.device).map(|()| done)
    }

    fn synchronize_event(&self, event: RawEvent) -> Result<()> {
        self.mark(event)?.iter().for_each(HostMark::wait);
        self.poison.check(event.device)
    }

    fn elapsed(&self, start: RawEvent, end: RawEvent) -> Result<Duration> {
        let time = |event| {
            self.with_event(event, |event| event.reached.as_ref()?.get().copied())?
                .ok_or_else(|| err!(Internal, "{event:x?} is not timed, or has not finished"))
        };
        Ok(time(end)?.saturating_duration_since(time(start)?))
    }

    fn copy(&self, stream: RawStream, copy: Transfer) -> Result<()> {
        self.check_reachable(stream, copy)?;
        self.enqueue(stream, move || transfer(copy))
    }

    fn copy_rows(
        &self,
        stream: RawStream,
        first: Transfer,
        rows: u64,
        from_pitch: u64,
        to_pitch: u64,
    ) -> Result<()> {
        self.check_reachable(stream, first)?;
        self.enqueue(stream, move || {
            for row in 0..rows {
                transfer(Transfer {
                    from: first.from + row * from_pitch,
                    to: first.to + row * to_pitch,
                    ..first
                });
            }
        })
    }

    fn copy_many(&self, stream: RawStream, copies: &[Transfer]) -> Result<()> {
        copies.iter().try_for_each(|&copy| self.check_reachable(stream, copy))?;
        let copies = copies.to_vec();
        self.enqueue(stream, move || copies.into_iter().for_each(transfer))
    }

    fn zero(&self, stream: RawStream, range: Span) -> Result<()> {
        self.memory.check_reachable(self.card(stream.device), range)?;
        // SAFETY: by the driver's contract the range stays mapped until the stream has passed this job.
        self.enqueue(stream, move || unsafe {
            (range.address as *mut u8).write_bytes(0, range.bytes as usize)
        })
    }

    fn fingerprint(&self, stream: RawStream, groups: &[&[Span]]) -> Result<Vec<u128>> {
        for &range in groups.iter().copied().flatten() {
            ensure!(range.address.is_multiple_of(WORD), Internal, "{range:x?} is not aligned to a word");
            self.memory.check_reachable(self.card(stream.device), range)?;
        }
        let groups: Vec<_> = groups.iter().map(|group| group.to_vec()).collect();
        self.ask(stream, move || groups.iter().map(|group| fingerprint_of(group)).collect())
    }

    fn with_context(&self, device: usize, block: &mut dyn FnMut()) -> Result<()> {
        self.usable(device).map(|()| block())
    }

    fn check_release_process(&self) -> Result<()> {
        Ok(())
    }

    fn release_process(&self) -> Result<()> {
        Ok(())
    }

    fn reclaim_process(&self, _: &[u64]) -> Result<()> {
        Ok(())
    }
}
