//! Ties the rest together: settings, scopes, and the runtime's life from open to close.

mod builder;
mod checkpoints;
mod devices;
mod health;
mod residency;
mod scope;
mod scopes;
#[cfg(feature = "grpc")]
pub(crate) mod services;
mod settings;
mod upkeep;
pub(crate) mod values;

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

use parking_lot::Mutex;

pub use builder::Builder;
#[cfg(feature = "grpc")]
pub(crate) use health::LIBRARIES;
pub use health::{DeviceHealth, DeviceState, Health, LibraryVersion};
pub use scope::Scope;
pub use scopes::ScopeOptions;
#[cfg(feature = "cli")]
pub(crate) use settings::GivenSetting;
pub(crate) use settings::{Origin, Settings};

use crate::backend::{Backend, Driver};
use crate::checkpoint::{Engine, SuspendLevel};
use crate::compute::{Kernel, KernelSource, Kernels, Recorder, Recording};
use crate::error::Result;
use crate::gate::{Embedder, Gate};
use crate::memory::{Device, Limits, Memory};
use crate::pool::{Pool, PoolOptions, Pools};
use crate::residency::RegionPager;
use scopes::Scopes;
use upkeep::Upkeep;

/// The devices, their memory and their pools. It is also the root [`Scope`]. Dropping it closes it.
///
/// ```
/// use ctxpool::{DType, Owner, Runtime};
///
/// let gpu = Runtime::open()?;
/// let pool = gpu.limited_pool(8, 8)?;
/// let weights = gpu.allocate("weights", 0, DType::F32, &[2, 2])?;
/// let ctx = pool.acquire(&Owner::this_thread())?;
/// ctx.upload(&weights, &[1.0f32, 2.0, 3.0, 4.0])?;
/// # Ok::<(), ctxpool::Error>(())
/// ```
pub struct Runtime {
    root: Scope,
}

/// What a runtime and its scopes share.
pub(crate) struct Core {
    pub settings: Settings,
    pub gate: Arc<Gate>,
    pub memory: Arc<Memory>,
    pub pools: Arc<Pools>,
    pub kernels: Arc<Kernels>,
    pub pager: Arc<RegionPager>,
    pub engine: Arc<Engine>,
    /// Made on first use.
    coordinator: Mutex<Option<crate::Coordinator>>,
    #[cfg(feature = "grpc")]
    pub services: services::Services,
    scopes: Scopes,
    /// Taken by the first to close, and locked until that has finished.
    upkeep: Mutex<Option<Upkeep>>,
}

impl Runtime {
    /// Opens a runtime with the settings in `CTXPOOL_*` variables. No device is opened until it is used.
    pub fn open() -> Result<Runtime> {
        Builder::default().open()
    }

    /// Settings that take precedence over the variables.
    pub fn builder() -> Builder {
        Builder::default()
    }

    fn start(settings: Settings, driver: Arc<dyn Driver>, embedder: Arc<dyn Embedder>) -> Result<Runtime> {
        let gate = Gate::new(driver.clone(), embedder);
        let limits = Limits { wait: settings.acquire_timeout, ..settings.limits };
        let memory = Arc::new(Memory::new(driver, gate.clone(), limits));
        let pager = RegionPager::new(memory.clone(), settings.spill_to.as_deref())?;
        let pools = Pools::new(gate.clone(), memory.devices.clone());
        let kernels = Arc::new(Kernels::new(memory.devices.clone()));
        let engine =
            Engine::new(memory.clone(), pools.clone(), kernels.clone(), pager.clone(), settings.cut_timeout);
        if let Some(idle) = settings.suspend_when_idle {
            engine.suspend_when_idle(settings.suspend_level.unwrap_or(SuspendLevel::Memory), idle)?;
        }
        let core = Arc::new(Core {
            settings,
            gate,
            memory,
            pools,
            kernels,
            pager,
            engine,
            coordinator: Mutex::default(),
            #[cfg(feature = "grpc")]
            services: Default::default(),
            scopes: Scopes::default(),
            upkeep: Mutex::default(),
        });
        *core.upkeep.lock() = Some(Upkeep::start(&core)?);
        Ok(Runtime { root: Scope::root(core) })
    }

    /// The back end in use: never [`Backend::Auto`].
    pub fn backend(&self) -> Backend {
        self.core().memory.shared.driver.backend()
    }

    /// The selected devices.
    pub fn devices(&self) -> &[Device] {
        &self.core().memory.devices
    }

    /// One of the selected devices, counting from 0.
    pub fn device(&self, index: usize) -> Result<&Device> {
        self.core().memory.device(index)
    }

    /// A pool with a context for each owner, which shares them past the cap. See [`PoolOptions::basic`].
    pub fn basic_pool(&self, max_contexts_per_device: usize) -> Result<Pool> {
        self.pool(PoolOptions::basic(max_contexts_per_device))
    }

    /// A pool of exclusive contexts, whose callers wait in order. See [`PoolOptions::limited`].
    pub fn limited_pool(&self, size: usize, max_size: usize) -> Result<Pool> {
        self.pool(PoolOptions::limited(size, max_size))
    }

    /// A pool of either kind.
    pub fn pool(&self, options: PoolOptions) -> Result<Pool> {
        let settings = &self.core().settings;
        self.core().pools.create(options.or_timeouts(settings.acquire_timeout, settings.idle_timeout))
    }

    /// Compiles the kernel `name` in `source`. Loading the same source again gives the same kernel.
    pub fn load_kernel(&self, name: &str, source: KernelSource) -> Result<Kernel> {
        self.core().kernels.load(name, source)
    }

    /// Records the calls that `calls` makes, for contexts of `device` to [run](crate::Context::run).
    pub fn record(&self, device: usize, calls: impl FnOnce(&Recorder) -> Result<()>) -> Result<Recording> {
        let recorder = Recorder::new(self.device(device)?.clone());
        let (called, recording) = (calls(&recorder), recorder.finish());
        called.and(recording)
    }

    /// A kernel that was loaded, or that a restore brought back.
    pub fn kernel(&self, name: &str) -> Result<Kernel> {
        self.core().kernels.get(name)
    }

    /// Frees idle contexts' streams and scratch, and gives freed memory back to the driver. Returns how
    /// many bytes of device memory that was.
    pub fn trim(&self) -> Result<u64> {
        self.core().gate.check_not_closed()?;
        self.core().pools.open().iter().for_each(|inner| inner.trim(std::time::Duration::ZERO));
        self.devices().iter().filter(|device| device.heap().is_open()).map(Device::trim).sum()
    }

    /// Waits for the calls in flight, fails every waiter, and frees everything. Later calls fail.
    ///
    /// This fails only inside a callback or an interop block, which it would wait for.
    pub fn close(&self) -> Result<()> {
        self.core().close()
    }
}

impl Core {
    fn close(&self) -> Result<()> {
        self.gate.check_may_cut()?;
        self.engine.close_scope("");
        let mut upkeep = self.upkeep.lock();
        let Some(running) = upkeep.take() else { return Ok(()) };
        self.gate.close();
        running.stop();
        self.pools.close();
        self.memory.close(self.engine.finish());
        self.scopes.clear();
        // Last, so that a client hears how the checkpoint that it was waiting for ended.
        #[cfg(feature = "grpc")]
        self.services.stop();
        Ok(())
    }
}

impl Deref for Runtime {
    type Target = Scope;

    fn deref(&self) -> &Scope {
        &self.root
    }
}

impl Drop for Runtime {
    fn drop(&mut self) {
        if let Err(error) = self.close() {
            log::error!("a runtime was dropped where it could not close, and has leaked: {error}");
        }
    }
}

impl fmt::Debug for Runtime {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Runtime").field("backend", &self.backend()).field("devices", &self.devices()).finish()
    }
}
