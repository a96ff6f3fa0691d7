//! Opening a runtime.

use std::fmt;
use std::path::Path;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use super::settings::GivenSetting;
use super::{Origin, Runtime, Settings};
use crate::backend::{self, Backend};
use crate::checkpoint::SuspendLevel;
use crate::error::Result;
use crate::gate::Embedder;
use crate::memory::Memory;

type OnPressure = Box<dyn Fn(usize, u64) + Send + Sync>;

/// How often the callback is asked again after others have taken what it freed.
const MOST_RACES: u32 = 64;

/// Settings for a [`Runtime`]. What is not set here comes from `CTXPOOL_*` variables.
#[derive(Default)]
#[must_use]
pub struct Builder {
    given: Vec<GivenSetting>,
    on_pressure: Option<OnPressure>,
    #[cfg(feature = "testing")]
    faults: Option<crate::testing::Faults>,
}

/// The embedder of a Rust program, which has no garbage to collect.
struct RustEmbedder {
    on_pressure: Option<OnPressure>,
    memory: OnceLock<Weak<Memory>>,
}

impl Embedder for RustEmbedder {
    fn relieve(&self, device: usize, bytes: u64, step: u32, _: bool) -> Option<u32> {
        let (on_pressure, memory) =
            (self.on_pressure.as_ref().filter(|_| step < MOST_RACES)?, self.memory.get()?.upgrade()?);
        let usage = || memory.devices[device].heap().usage();
        let before = usage();
        on_pressure(device, bytes);
        Some(match usage() {
            after if after.bytes() < before.bytes() => step,
            after if after.frees != before.frees => step + 1,
            _ => MOST_RACES,
        })
    }
}

fn list(items: &[impl ToString]) -> String {
    items.iter().map(ToString::to_string).collect::<Vec<_>>().join(",")
}

impl Builder {
    /// Any setting, as it would be typed: `set("memoryLimit", "8g")`. It is checked by [`Builder::open`].
    pub fn set(self, key: &str, value: &str) -> Self {
        self.set_from(Origin::Builder, key, value)
    }

    pub(crate) fn set_from(mut self, source: Origin, key: &str, value: &str) -> Self {
        self.given.push(GivenSetting { source, key: key.into(), value: value.into() });
        self
    }

    /// The back end. The default is [`Backend::Auto`].
    pub fn backend(self, backend: Backend) -> Self {
        self.set("backend", backend.name())
    }

    /// How many devices the host back end has. The default is one.
    pub fn host_devices(self, count: usize) -> Self {
        self.set("hostDevices", &count.to_string())
    }

    /// The ordinals of the devices to use, in the order of their indices. The default is all of them.
    pub fn devices(self, ordinals: &[usize]) -> Self {
        self.set("devices", &list(ordinals))
    }

    /// Splits each selected GPU into one device for each of these counts of multiprocessors.
    pub fn partitions(self, compute_units: &[u32]) -> Self {
        self.set("partitions", &list(compute_units))
    }

    /// The most bytes that each device's buffers may take. The default is no limit.
    pub fn memory_limit(self, bytes_per_device: u64) -> Self {
        self.set("memoryLimit", &bytes_per_device.to_string())
    }

    /// The most bytes that each device takes from the driver, gaps and workspaces included. The default is no limit.
    pub fn mapped_limit(self, bytes_per_device: u64) -> Self {
        self.set("mappedLimit", &bytes_per_device.to_string())
    }

    /// The most host memory to pin, for evicted scopes and for everything else. The default is no limit.
    pub fn host_memory_limit(self, bytes: u64) -> Self {
        self.set("hostMemoryLimit", &bytes.to_string())
    }

    /// The folder for the evicted scopes that host memory has no room for. It is made if it is missing.
    pub fn spill_to(self, folder: impl AsRef<Path>) -> Self {
        self.set("spillTo", &folder.as_ref().to_string_lossy())
    }

    /// Scales to zero: suspends after `idle` with no call and no open lease, and resumes for the next caller.
    pub fn suspend_when_idle(self, level: SuspendLevel, idle: Duration) -> Self {
        self.set("suspendLevel", &format!("{level:?}"))
            .set("suspendWhenIdle", &format!("{}ns", idle.as_nanos()))
    }

    /// Called with the device and the bytes needed, as the last resort before an allocation fails. It should close
    /// buffers, and is called again for as long as it does. It runs with no lock held, on the allocating thread, or
    /// for an acquire on one of the library's.
    pub fn on_memory_pressure(self, callback: impl Fn(usize, u64) + Send + Sync + 'static) -> Self {
        Builder { on_pressure: Some(Box::new(callback)), ..self }
    }

    #[cfg(feature = "testing")]
    #[doc(hidden)]
    pub fn faults(self, faults: &crate::testing::Faults) -> Self {
        Builder { faults: Some(faults.clone()), ..self }
    }

    /// Opens the runtime. No device is opened until it is used.
    pub fn open(mut self) -> Result<Runtime> {
        let program =
            Arc::new(RustEmbedder { on_pressure: self.on_pressure.take(), memory: OnceLock::new() });
        let runtime = self.open_in(program.clone())?;
        program.memory.get_or_init(|| Arc::downgrade(&runtime.core().memory));
        Ok(runtime)
    }

    pub(crate) fn open_in(mut self, embedder: Arc<dyn Embedder>) -> Result<Runtime> {
        self.given.extend(GivenSetting::environment());
        let settings = Settings::resolve(&self.given)?;
        let driver = backend::open(&settings.selection)?;
        #[cfg(feature = "testing")]
        let driver = match &self.faults {
            Some(faults) => faults.wrap(driver),
            None => driver,
        };
        let runtime = Runtime::start(settings, driver, embedder)?;
        #[cfg(feature = "grpc")]
        runtime.serve_as_set()?;
        Ok(runtime)
    }
}

impl fmt::Debug for Builder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.given.iter().map(|given| (&given.key, &given.value))).finish()
    }
}
