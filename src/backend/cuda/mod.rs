//! The CUDA back end. It works in each card's primary context, so that its pointers and streams are valid
//! in every other CUDA library of the process.

mod aliases;
mod api;
mod bound;
mod builtin;
mod card;
mod compute;
mod cublas;
mod cusolver;
mod exit;
mod graph;
mod handles;
mod homes;
mod library;
mod lt;
mod memory;
mod module;
mod nvml;
mod nvrtc;
mod partition;
mod process;
mod toolkit;
mod usage;
mod versions;

use std::ptr::null_mut;
use std::sync::Arc;
use std::time::Duration;

use self::aliases::Aliases;
use self::api::{Api, CUevent, CUstream, sys};
use self::bound::Bound;
use self::card::Card;
use self::compute::Libraries;
use self::handles::HandleTarget;
use self::process::Process;
use self::toolkit::Toolkit;
use super::*;
use crate::error::{Bytes, Result, ensure, err};

/// The outcome of looking for GPUs, short of a broken driver.
pub(super) enum Found {
    Driver(Arc<dyn Driver>),
    /// There is no driver or no GPU, for this reason.
    Nothing(String),
}

pub(super) fn find(selection: &Selection) -> Result<Found> {
    process::while_running(|| search(selection))
}

fn search(selection: &Selection) -> Result<Found> {
    let _in_flight = exit::enter()?;
    let broken = |why: &str| err!(Driver, "the NVIDIA driver is broken: {why}. Repair it, or choose HOST");
    let api = match api::get() {
        Ok(api) => api,
        Err(why) if why.absent => {
            return Ok(Found::Nothing(format!("there is no NVIDIA driver ({})", why.reason)));
        }
        Err(why) => return Err(broken(&why.reason)),
    };
    let mut present = 0;
    // SAFETY: these only write the count.
    let started = unsafe { api.cuInit(0).ok().and_then(|()| api.cuDeviceGetCount(&mut present).ok()) };
    exit::watch();
    match started {
        Err(status) if status.code == api::STUB_LIBRARY => {
            Ok(Found::Nothing("there is no NVIDIA driver (libcuda.so.1 is the toolkit's stub)".into()))
        }
        Err(status) if status.code != api::NO_DEVICE => Err(broken(&api.describe(status))),
        _ if present == 0 => {
            Ok(Found::Nothing("the NVIDIA driver sees no GPU (see CUDA_VISIBLE_DEVICES)".into()))
        }
        _ => Ok(Found::Driver(Arc::new(Cuda::new(api, selection, present as usize)?))),
    }
}

/// The libraries that serve these devices of this back end. With none, the newest.
pub(super) fn versions(devices: &[DeviceInfo]) -> &'static Versions {
    versions::versions(Toolkit::for_devices(devices))
}

/// The version of the NVRTC that serves these GPUs.
#[cfg(feature = "cli")]
pub(crate) fn nvrtc_version(devices: &[DeviceInfo]) -> Version {
    versions::nvrtc(Toolkit::for_devices(devices))
}

/// A value for `CUDA_HOME` that gives these GPUs a library, such as `cublas`, if this machine has one.
#[cfg(feature = "cli")]
pub(crate) fn find_cuda_home(devices: &[DeviceInfo], library: &str) -> Option<std::path::PathBuf> {
    Toolkit::for_devices(devices).find_home(library)
}

struct Cuda {
    infos: Vec<DeviceInfo>,
    devices: Vec<CudaDevice>,
    poison: Poison,
    process: Process,
    /// Kept only if some card needs them.
    aliases: Option<Aliases>,
}

struct CudaDevice {
    card: Arc<Card>,
    /// Which of the card's partitions this is.
    partition: Option<usize>,
    /// For each device, whether this one could reach its memory.
    reaches: Vec<bool>,
    libraries: Libraries,
}

impl RawStream {
    fn cu(self) -> CUstream {
        self.handle as CUstream
    }
}

impl RawEvent {
    fn cu(self) -> CUevent {
        self.handle as CUevent
    }
}

impl Cuda {
    fn new(api: &'static Api, selection: &Selection, present: usize) -> Result<Self> {
        ensure!(
            api.version >= 12_000,
            Unsupported,
            "the NVIDIA driver serves CUDA {}, and ctxpool needs 12.0 (driver 525) or later",
            api.release()
        );
        let (mut infos, mut devices) = (Vec::new(), Vec::new());
        let ordinals = selection.ordinals_among(present)?;
        for &ordinal in &ordinals {
            let (card, info) = Card::new(api, ordinal, &selection.partitions)?;
            let (card, toolkit) = (Arc::new(card), Toolkit::for_capability(info.compute_capability));
            for at in 0..selection.partitions.len().max(1) {
                let share = selection.partitions.get(at).copied();
                let compute_units = share.unwrap_or(info.compute_units);
                let memory_bandwidth =
                    info.memory_bandwidth * f64::from(compute_units) / f64::from(info.compute_units);
                infos.push(DeviceInfo { compute_units, memory_bandwidth, ..info.clone() });
                devices.push(CudaDevice {
                    card: Arc::clone(&card),
                    partition: share.map(|_| at),
                    reaches: Vec::new(),
                    libraries: Libraries::new(HandleTarget { units: share.unwrap_or(0), toolkit }),
                });
            }
        }
        let cards: Vec<_> = devices.iter().map(|device| device.card.handle).collect();
        for device in &mut devices {
            for &peer in &cards {
                let mut can = 1;
                if peer != device.card.handle {
                    // SAFETY: this only writes the answer.
                    api.check(unsafe { api.cuDeviceCanAccessPeer(&mut can, device.card.handle, peer) })?;
                }
                device.reaches.push(can != 0);
            }
        }
        let aliases = devices.iter().any(|device| !device.card.takes_host_pointers).then(Aliases::default);
        let process = Process::new(api, present, &ordinals)?;
        Ok(Self { poison: Poison::new(&infos), process, infos, devices, aliases })
    }

    fn card(&self, device: usize) -> &Card {
        &self.devices[device].card
    }

    #[inline]
    fn bind(&self, device: usize) -> Result<Bound<'_>> {
        self.poison.check(device)?;
        self.process.check_running()?;
        self.card(device).bind(&self.poison, device)
    }

    /// Gives something back, on a poisoned card too. Where the driver cannot be called, it leaks.
    fn dispose(&self, device: usize, free: impl FnOnce(&Bound) -> library::Status) {
        if self.process.check_running().is_ok()
            && let Ok(cu) = self.card(device).bind(&self.poison, device)
            && let Err(error) = cu.check(free(&cu))
        {
            log::debug!("{error}");
        }
    }
}

impl Driver for Cuda {
    fn backend(&self) -> Backend {
        Backend::Cuda
    }

    fn devices(&self) -> &[DeviceInfo] {
        &self.infos
    }

    fn versions(&self) -> &'static Versions {
        versions(&self.infos)
    }

    fn poison(&self) -> &Poison {
        &self.poison
    }

    fn open(&self, device: usize) -> Result<()> {
        self.poison.check(device)?;
        self.process.open(device, self.infos[device].ordinal, || self.card(device).open(&self.poison, device))
    }

    fn close(&self, device: usize) {
        let _no_capture = CAPTURES.read();
        // A poisoned card keeps everything: nobody can tell whether its work has stopped.
        if self.bind(device).map(|cu| self.devices[device].libraries.clear(&cu)).is_ok() {
            self.card(device).close(&self.poison, device);
        }
        self.process.closed(device);
    }

    fn trim_handles(&self, device: usize) -> Result<()> {
        // Destroying a handle waits for the device.
        let _no_capture = CAPTURES.read();
        self.devices[device].libraries.trim(&self.bind(device)?)
    }

    fn free_memory(&self, device: usize) -> Result<u64> {
        self.bind(device)?.free_memory()
    }

    fn synchronize_device(&self, device: usize) -> Result<()> {
        let (cu, _no_capture) = (self.bind(device)?, CAPTURES.read());
        // SAFETY: this takes no arguments. The primary context's work includes that of its partitions.
        cu.check(unsafe { cu.cuCtxSynchronize() })
    }

    fn reserve(&self, device: usize, hint: u64, bytes: u64) -> Result<u64> {
        let (cu, mut address) = (self.bind(device)?, 0);
        // SAFETY: this only writes the address.
        let mut reserve =
            |hint| unsafe { cu.cuMemAddressReserve(&mut address, bytes as usize, GRANULE as usize, hint, 0) };
        let status = reserve(hint).ok().or_else(|_| reserve(0).ok());
        match status {
            Ok(()) => Ok(address),
            // It is addresses that have run out, and freeing memory would not help.
            Err(status) if status.code == api::OUT_OF_MEMORY => {
                Err(err!(Driver, "cannot reserve {} of addresses. Check `ulimit -v`", Bytes(bytes)))
            }
            Err(status) => cu.check(status).map(|()| address),
        }
    }

    fn unreserve(&self, device: usize, range: Span) {
        if self.poison.check(device).is_ok() {
            // SAFETY: by the contract this is a whole reservation with nothing mapped.
            self.dispose(device, |cu| unsafe { cu.cuMemAddressFree(range.address, range.bytes as usize) });
        }
    }

    fn map(&self, device: usize, range: Span) -> Result<()> {
        memory::map(&self.bind(device)?, self.card(device).handle, range)
    }

    fn unmap(&self, device: usize, range: Span) -> Result<()> {
        let cu = self.bind(device)?;
        // SAFETY: by the contract this is a whole mapping that is out of use.
        cu.check(unsafe { cu.cuMemUnmap(range.address, range.bytes as usize) })
    }

    fn remap(&self, device: usize, from: Span, to: u64) -> Result<()> {
        memory::remap(&self.bind(device)?, self.card(device).handle, from, to)
    }

    fn pin(&self, device: usize, range: Span) -> Result<()> {
        let cu = self.bind(device)?;
        let flags = sys::CU_MEMHOSTREGISTER_PORTABLE | sys::CU_MEMHOSTREGISTER_DEVICEMAP;
        // SAFETY: by the contract these are mapped pages of host memory.
        cu.check(unsafe { cu.cuMemHostRegister_v2(range.address as _, range.bytes as usize, flags) })
            .map_err(|error| error.during(format_args!("pinning {} of host memory", Bytes(range.bytes))))?;
        if let Some(aliases) = &self.aliases {
            let mut alias = 0;
            // SAFETY: the range was just pinned, and this only writes the address.
            cu.check(unsafe { cu.cuMemHostGetDevicePointer_v2(&mut alias, range.address as _, 0) })
                .inspect_err(|_| self.unpin(device, range))?;
            aliases.insert(range, alias);
        }
        Ok(())
    }

    fn unpin(&self, device: usize, range: Span) {
        if let Some(aliases) = &self.aliases {
            aliases.remove(range);
        }
        // SAFETY: by the contract the range was pinned, and is out of use.
        self.dispose(device, |cu| unsafe { cu.cuMemHostUnregister(range.address as _) });
    }

    fn can_access_peer(&self, from: usize, to: usize) -> Result<bool> {
        Ok(self.devices[from].reaches[to])
    }

    fn set_peer_access(&self, from: usize, to: usize, range: Span, enabled: bool) -> Result<()> {
        ensure!(self.devices[from].reaches[to], Unsupported, "device {from} cannot reach device {to}");
        if self.card(from).handle == self.card(to).handle {
            return Ok(());
        }
        memory::set_access(&self.bind(to)?, self.card(from).handle, range, enabled)
    }

    fn context_peer_access(&self, from: usize, to: usize) -> Result<bool> {
        let same_card = self.card(from).handle == self.card(to).handle;
        if same_card || !self.devices[from].reaches[to] {
            return Ok(same_card);
        }
        self.process.check_running()?;
        self.card(from).context_reaches(self.card(to), &self.poison, from, to)
    }

    fn create_stream(&self, device: usize, priority: StreamPriority) -> Result<RawStream> {
        let cu = self.bind(device)?;
        let (mut stream, mut level) = (null_mut(), 0);
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: these only write their results, and the green context lives while the card is open.
        unsafe {
            if priority == StreamPriority::High {
                cu.check(cu.cuCtxGetStreamPriorityRange(&mut 0, &mut level))?;
            }
            cu.check(match self.devices[device].partition {
                Some(at) => cu.cuGreenCtxStreamCreate(
                    &mut stream,
                    self.card(device).opened()?.greens[at],
                    flags,
                    level,
                ),
                None => cu.cuStreamCreateWithPriority(&mut stream, flags, level),
            })?;
        }
        Ok(RawStream { device, handle: stream as u64 })
    }

    fn destroy_stream(&self, stream: RawStream) {
        self.devices[stream.device].libraries.forget(stream.cu());
        // SAFETY: by the contract the stream is ours, and is not used again.
        self.dispose(stream.device, |cu| unsafe { cu.cuStreamDestroy_v2(stream.cu()) });
    }

    fn synchronize_stream(&self, stream: RawStream) -> Result<()> {
        let cu = self.bind(stream.device)?;
        // SAFETY: the stream is alive.
        cu.check(unsafe { cu.cuStreamSynchronize(stream.cu()) })
    }

    fn is_idle(&self, stream: RawStream) -> Result<bool> {
        let cu = self.bind(stream.device)?;
        // SAFETY: the stream is alive.
        cu.finished(unsafe { cu.cuStreamQuery(stream.cu()) })
    }

    fn create_event(&self, device: usize, timed: bool) -> Result<RawEvent> {
        Ok(RawEvent { device, handle: self.bind(device)?.create_event(timed)? as u64 })
    }

    fn destroy_event(&self, event: RawEvent) {
        // SAFETY: by the contract the event is ours, and is not used again.
        self.dispose(event.device, |cu| unsafe { cu.cuEventDestroy_v2(event.cu()) });
    }

    fn record(&self, event: RawEvent, stream: RawStream) -> Result<()> {
        let cu = self.bind(stream.device)?;
        // SAFETY: both are alive.
        cu.check(unsafe { cu.cuEventRecord(event.cu(), stream.cu()) })
    }

    fn wait(&self, stream: RawStream, event: RawEvent) -> Result<()> {
        self.poison.check(event.device)?;
        let cu = self.bind(stream.device)?;
        // SAFETY: both are alive.
        cu.check(unsafe { cu.cuStreamWaitEvent(stream.cu(), event.cu(), 0) })
    }

    fn is_done(&self, event: RawEvent) -> Result<bool> {
        let cu = self.bind(event.device)?;
        // SAFETY: the event is alive.
        cu.finished(unsafe { cu.cuEventQuery(event.cu()) })
    }

    fn synchronize_event(&self, event: RawEvent) -> Result<()> {
        let cu = self.bind(event.device)?;
        // SAFETY: the event is alive.
        cu.check(unsafe { cu.cuEventSynchronize(event.cu()) })
    }

    fn elapsed(&self, start: RawEvent, end: RawEvent) -> Result<Duration> {
        let (cu, mut milliseconds) = (self.bind(end.device)?, 0.0);
        // SAFETY: both events are alive.
        cu.check(unsafe { cu.cuEventElapsedTime(&mut milliseconds, start.cu(), end.cu()) })?;
        Ok(Duration::try_from_secs_f64(f64::from(milliseconds) / 1000.0).unwrap_or_default())
    }

    fn copy(&self, stream: RawStream, copy: Transfer) -> Result<()> {
        self.bind(stream.device)?.copy(stream.cu(), copy.from, copy.to, copy.bytes)
    }

    fn copy_rows(
        &self,
        stream: RawStream,
        first: Transfer,
        rows: u64,
        from_pitch: u64,
        to_pitch: u64,
    ) -> Result<()> {
        memory::copy_rows(&self.bind(stream.device)?, stream.cu(), first, rows, from_pitch, to_pitch)
    }

    fn copy_many(&self, stream: RawStream, copies: &[Transfer]) -> Result<()> {
        let cu = self.bind(stream.device)?;
        if let [copy] = copies {
            return cu.copy(stream.cu(), copy.from, copy.to, copy.bytes);
        }
        let card = self.card(stream.device);
        let aliases = self.aliases.as_ref().filter(|_| !card.takes_host_pointers);
        let translated = aliases.map(|aliases| aliases.translate(copies));
        card.opened()?.builtin.copy_many(&cu, stream.cu(), translated.as_deref().unwrap_or(copies))
    }

    fn zero(&self, stream: RawStream, range: Span) -> Result<()> {
        let cu = self.bind(stream.device)?;
        if range.bytes == 0 {
            return Ok(());
        }
        // SAFETY: by the contract the range stays mapped until this has run.
        cu.check(unsafe { cu.cuMemsetD8Async(range.address, 0, range.bytes as usize, stream.cu()) })
    }

    fn fingerprint(&self, stream: RawStream, groups: &[&[Span]]) -> Result<Vec<u128>> {
        let cu = self.bind(stream.device)?;
        self.card(stream.device).opened()?.builtin.fingerprint(&cu, stream.cu(), groups)
    }

    fn with_context(&self, device: usize, block: &mut dyn FnMut()) -> Result<()> {
        self.bind(device).map(|_bound| block())
    }

    fn check_release_process(&self) -> Result<()> {
        self.process.check_releasable()
    }

    fn release_process(&self) -> Result<()> {
        self.poison.check_all()?;
        // The health of any runtime has to answer while the driver is locked.
        versions(&[]);
        versions(&self.infos);
        self.process.release()
    }

    fn reclaim_process(&self, extra: &[u64]) -> Result<()> {
        self.process.reclaim(|ordinal| {
            self.infos
                .iter()
                .zip(extra)
                .filter(|(info, _)| info.ordinal == ordinal)
                .map(|(_, bytes)| bytes)
                .sum()
        })
    }
}
