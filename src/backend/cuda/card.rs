//! One GPU: what can be known without opening it, and its primary context while a device on it is open.

use std::ffi::CStr;
use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::{AtomicPtr, Ordering};

use parking_lot::{Mutex, RwLock};

use super::api::sys::CUdevice_attribute::*;
use super::api::{self, Api, CUcontext, CUdevice, sys};
use super::bound::Bound;
use super::builtin::Builtin;
use super::{exit, partition};
use crate::backend::{DeviceInfo, Poison};
use crate::error::{Result, ensure, err};

pub(super) struct Card {
    api: &'static Api,
    pub handle: CUdevice,
    capability: (u32, u32),
    /// If not, its kernels reach pinned memory through [`Aliases`](super::aliases::Aliases).
    pub takes_host_pointers: bool,
    shares: Vec<u32>,
    /// Null while the card is closed. Every call reads it, so it is outside the locks.
    context: AtomicPtr<sys::CUctx_st>,
    /// A bit for each open device on the card. Held while one opens or closes.
    users: Mutex<u64>,
    opened: RwLock<Option<Arc<OpenCard>>>,
}

/// What an open card has in its context.
pub(super) struct OpenCard {
    pub builtin: Builtin,
    /// One for each partition.
    pub greens: Vec<sys::CUgreenCtx>,
}

// SAFETY: the driver's handles may be used from any thread, and `Builtin` hands each table to one at a time.
unsafe impl Send for OpenCard {}
// SAFETY: as above.
unsafe impl Sync for OpenCard {}

/// A reference to a primary context.
struct Retained<'a> {
    card: &'a Card,
    context: CUcontext,
}

impl Drop for Retained<'_> {
    fn drop(&mut self) {
        // SAFETY: this gives up our own reference.
        let _ = unsafe { self.card.api.cuDevicePrimaryCtxRelease_v2(self.card.handle) };
    }
}

impl Card {
    pub fn new(api: &'static Api, ordinal: usize, shares: &[u32]) -> Result<(Self, DeviceInfo)> {
        let (mut handle, mut name, mut total_memory) = (0, [0u8; 256], 0);
        // SAFETY: these only write their results, and the name has the room that it is said to have.
        unsafe {
            api.check(api.cuDeviceGet(&mut handle, ordinal as i32))?;
            api.check(api.cuDeviceGetName(name.as_mut_ptr().cast(), 255, handle))?;
            api.check(api.cuDeviceTotalMem_v2(&mut total_memory, handle))?;
        }
        let info = DeviceInfo {
            ordinal,
            name: CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned(),
            total_memory: total_memory as u64,
            is_partition: !shares.is_empty(),
            compute_capability: (
                api.attribute(handle, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?,
                api.attribute(handle, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
            ),
            compute_units: api.attribute(handle, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
            // Kilohertz, and bits on both edges of the clock.
            memory_bandwidth: f64::from(
                api.attribute(handle, CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE).unwrap_or(0),
            ) * f64::from(
                api.attribute(handle, CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH).unwrap_or(0),
            ) * 250.0,
        };
        if !shares.is_empty() {
            partition::check(api, handle, &info, shares)
                .map_err(|error| error.during(format_args!("cannot partition GPU {ordinal}")))?;
        }
        let takes_host_pointers = api
            .attribute(handle, CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM)
            .is_ok_and(|can| can != 0);
        let (context, users, opened) = Default::default();
        let (capability, shares) = (info.compute_capability, shares.to_vec());
        Ok((Self { api, handle, capability, takes_host_pointers, shares, context, users, opened }, info))
    }

    #[inline]
    pub fn bind<'a>(&self, poison: &'a Poison, device: usize) -> Result<Bound<'a>> {
        let context = self.context.load(Ordering::Acquire);
        ensure!(!context.is_null(), Internal, "device {device} is not open");
        Bound::new(self.api, poison, device, context)
    }

    pub fn opened(&self) -> Result<Arc<OpenCard>> {
        self.opened.read().clone().ok_or_else(|| err!(Internal, "GPU {} is not open", self.handle))
    }

    fn retain(&self) -> Result<Retained<'_>> {
        let mut context = null_mut();
        // SAFETY: this only writes the handle.
        self.api.check(unsafe { self.api.cuDevicePrimaryCtxRetain(&mut context, self.handle) })?;
        Ok(Retained { card: self, context })
    }

    pub fn open(&self, poison: &Poison, device: usize) -> Result<()> {
        let (mut users, _in_flight) = (self.users.lock(), exit::enter()?);
        if *users == 0 {
            let (major, minor) = self.capability;
            // The target of builtin.ptx.
            ensure!(
                major >= 6,
                Unsupported,
                "device {device} has compute capability {major}.{minor}, and ctxpool needs 6.0 or later"
            );
            ensure!(
                self.api.attribute(self.handle, CU_DEVICE_ATTRIBUTE_VIRTUAL_ADDRESS_MANAGEMENT_SUPPORTED)?
                    == 1,
                Unsupported,
                "device {device} lacks CUDA's virtual memory management, which ctxpool needs"
            );
            let retained =
                self.retain().map_err(|error| error.during(format_args!("opening device {device}")))?;
            let cu = Bound::new(self.api, poison, device, retained.context)?;
            let mut opened = OpenCard { builtin: Builtin::new(&cu)?, greens: Vec::new() };
            if !self.shares.is_empty() {
                partition::create(&cu, self.handle, major, &self.shares, &mut opened.greens)
                    .inspect_err(|_| opened.destroy(&cu))?;
            }
            exit::watch();
            *self.opened.write() = Some(Arc::new(opened));
            self.context.store(retained.context, Ordering::Release);
            std::mem::forget(retained);
        }
        *users |= 1 << device;
        Ok(())
    }

    pub fn close(&self, poison: &Poison, device: usize) {
        let mut users = self.users.lock();
        *users &= !(1 << device);
        if *users == 0
            && let Ok(_in_flight) = exit::enter()
            && let Ok(cu) = self.bind(poison, device)
        {
            let retained = Retained { card: self, context: self.context.swap(null_mut(), Ordering::AcqRel) };
            if let Some(opened) = self.opened.write().take() {
                opened.destroy(&cu);
            }
            drop(cu);
            drop(retained);
        }
    }

    /// The primary context, if anyone in the process has it open.
    fn retain_if_active(&self) -> Result<Option<Retained<'_>>> {
        self.api.is_active(self.handle)?.then(|| self.retain()).transpose()
    }

    /// CUDA has no call for this. A context has a device pointer for a peer's memory only if it may reach it.
    pub fn context_reaches(&self, peer: &Card, poison: &Poison, from: usize, to: usize) -> Result<bool> {
        let _in_flight = exit::enter()?;
        let (Some(ours), Some(theirs)) = (self.retain_if_active()?, peer.retain_if_active()?) else {
            return Ok(false);
        };
        let (owner, mut probe) = (Bound::new(self.api, poison, to, theirs.context)?, 0);
        // SAFETY: this only writes the address.
        owner.check(unsafe { owner.cuMemAlloc_v2(&mut probe, 1) })?;
        let answer = Bound::new(self.api, poison, from, ours.context).and_then(|cu| {
            let (mut seen, attribute) = (0u64, sys::CUpointer_attribute::CU_POINTER_ATTRIBUTE_DEVICE_POINTER);
            // SAFETY: this attribute is a device address.
            let status = unsafe { cu.cuPointerGetAttribute((&raw mut seen).cast(), attribute, probe) };
            if status.code == api::INVALID_VALUE { Ok(false) } else { cu.check(status).map(|()| seen != 0) }
        });
        // SAFETY: nothing else knows of this memory.
        owner.check(unsafe { owner.cuMemFree_v2(probe) })?;
        answer
    }
}

impl OpenCard {
    fn destroy(&self, cu: &Bound) {
        self.builtin.destroy(cu);
        // SAFETY: the partitions' streams are gone.
        self.greens.iter().for_each(|&green| _ = unsafe { cu.cuGreenCtxDestroy(green) });
    }
}
