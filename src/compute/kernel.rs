//! The application's kernels. They keep their source, so that a checkpoint can bring them back.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use super::ptx::{self, Parameter};
use crate::backend::{Backend, Driver, KernelImage, RawKernel};
use crate::error::{Result, ensure, err};
use crate::gate::Touch;
use crate::memory::{Device, Heap};

/// The text of a kernel.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum KernelSource {
    /// PTX, which the driver compiles.
    Ptx(String),
    /// CUDA C++, which NVRTC compiles. The kernel must be `extern "C"`.
    Cuda(String),
}

/// A GPU function that any context of its runtime can launch. Cheap to clone.
#[derive(Clone)]
pub struct Kernel(Arc<Inner>);

struct Inner {
    name: String,
    source: Arc<SharedSource>,
    driver: Arc<dyn Driver>,
    /// By device.
    loaded: Vec<OnceLock<Loaded>>,
    loading: Mutex<()>,
}

/// Shared by the kernels that are in it.
struct SharedSource {
    text: KernelSource,
    /// By device.
    compiled: Vec<Mutex<Option<Arc<KernelImage>>>>,
}

pub(super) struct Loaded {
    pub raw: RawKernel,
    pub parameters: Vec<Parameter>,
}

impl Kernel {
    /// The name of its function.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// The text that it was made from.
    pub fn source(&self) -> &KernelSource {
        &self.0.source.text
    }

    fn compile(&self, device: usize) -> Result<(Arc<KernelImage>, Vec<Parameter>)> {
        let mut compiled = self.0.source.compiled[device].lock();
        let image = match (&*compiled, self.source()) {
            (Some(image), _) => image.clone(),
            (None, KernelSource::Ptx(ptx)) => Arc::new(KernelImage { ptx: ptx.clone(), cubin: Vec::new() }),
            (None, KernelSource::Cuda(source)) => {
                Arc::new(self.0.driver.compile(device, self.name(), source)?)
            }
        };
        *compiled = Some(image.clone());
        let parameters = ptx::parameters(&image.ptx, self.name())?;
        Ok((image, parameters))
    }

    /// Loads it on an open device, the first time. The caller has passed the gate.
    pub(super) fn on(&self, heap: &Heap) -> Result<&Loaded> {
        let Inner { name, driver, loaded, loading, .. } = &*self.0;
        ensure!(
            Arc::ptr_eq(driver, &heap.shared.driver),
            InvalidArgument,
            "kernel {name:?} belongs to another runtime"
        );
        if let Some(loaded) = loaded[heap.index].get() {
            return Ok(loaded);
        }
        let _alone = loading.lock();
        if let Some(loaded) = loaded[heap.index].get() {
            return Ok(loaded);
        }
        let (image, parameters) = self.compile(heap.index)?;
        let raw = driver.load_kernel(heap.index, &image, name);
        let raw = raw.map_err(|error| error.during(format_args!("kernel {name:?} does not load")))?;
        Ok(loaded[heap.index].get_or_init(|| Loaded { raw, parameters }))
    }
}

impl fmt::Debug for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Kernel({:?})", self.name())
    }
}

/// A runtime's kernels, by name.
pub(crate) struct Kernels {
    devices: Vec<Device>,
    entries: Mutex<BTreeMap<String, KernelEntry>>,
}

struct KernelEntry {
    kernel: Kernel,
    /// It came from a checkpoint, so the application's own source for that name takes precedence.
    adopted: bool,
}

impl Kernels {
    pub fn new(devices: Vec<Device>) -> Kernels {
        Kernels { devices, entries: Mutex::default() }
    }

    fn driver(&self) -> &Arc<dyn Driver> {
        &self.devices[0].heap().shared.driver
    }

    fn unloaded(&self, entries: &BTreeMap<String, KernelEntry>, name: &str, text: KernelSource) -> Kernel {
        let known = entries.values().map(|entry| &entry.kernel.0.source).find(|source| source.text == text);
        let compiled = self.devices.iter().map(|_| Mutex::default()).collect();
        let source = known.cloned().unwrap_or_else(|| Arc::new(SharedSource { text, compiled }));
        let loaded = self.devices.iter().map(|_| OnceLock::new()).collect();
        let driver = self.driver().clone();
        Kernel(Arc::new(Inner { name: name.into(), source, driver, loaded, loading: Mutex::new(()) }))
    }

    /// Registers a kernel once it has compiled. The same source under the same name gives the same kernel.
    pub fn load(&self, name: &str, source: KernelSource) -> Result<Kernel> {
        self.devices[0].heap().shared.gate.check_not_closed()?;
        ensure!(
            self.driver().backend() == Backend::Cuda,
            Unsupported,
            "the host back end cannot run CUDA kernels, so {name:?} needs the CUDA back end and a GPU"
        );
        let known = self.get(name).ok().filter(|known| *known.source() == source);
        let kernel = known.unwrap_or_else(|| self.unloaded(&self.entries.lock(), name, source));
        Self::check_free(&self.entries.lock(), &kernel)?;
        self.prove(&kernel)?;
        let mut entries = self.entries.lock();
        Self::check_free(&entries, &kernel)?;
        entries.insert(name.into(), KernelEntry { kernel: kernel.clone(), adopted: false });
        Ok(kernel)
    }

    fn check_free(entries: &BTreeMap<String, KernelEntry>, kernel: &Kernel) -> Result<()> {
        ensure!(
            entries
                .get(kernel.name())
                .is_none_or(|entry| entry.adopted || entry.kernel.source() == kernel.source()),
            InvalidArgument,
            "a kernel named {:?} is already loaded from other source; rename one of them",
            kernel.name()
        );
        Ok(())
    }

    /// Finds the errors in a kernel now rather than at a launch, without opening a card that may go unused.
    fn prove(&self, kernel: &Kernel) -> Result<()> {
        let mut heaps = self.devices.iter().map(Device::heap);
        let first = self.devices[0].heap();
        let one_card = heaps.clone().all(|heap| heap.info().ordinal == first.info().ordinal);
        let Some(heap) = heaps.find(|heap| heap.is_open()).or(one_card.then_some(first)) else {
            return kernel.compile(0).map(drop);
        };
        heap.with_retry(|| {
            let _pass = heap.shared.gate.enter(heap.index, Touch::Driver)?;
            heap.open()?;
            kernel.on(heap).map(drop)
        })
    }

    /// Registers a checkpoint's kernel, unless its name is taken. It is compiled when it is first launched.
    pub fn adopt(&self, name: &str, source: KernelSource) {
        let mut entries = self.entries.lock();
        let entry = KernelEntry { kernel: self.unloaded(&entries, name, source), adopted: true };
        entries.entry(name.into()).or_insert(entry);
    }

    pub fn get(&self, name: &str) -> Result<Kernel> {
        let entries = self.entries.lock();
        let missing = || err!(InvalidArgument, "no kernel is named {name:?}; there are {:?}", entries.keys());
        entries.get(name).map(|entry| entry.kernel.clone()).ok_or_else(missing)
    }

    /// In the order of their names.
    pub fn all(&self) -> Vec<Kernel> {
        self.entries.lock().values().map(|entry| entry.kernel.clone()).collect()
    }
}
