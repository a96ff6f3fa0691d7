//! What a runtime can say of itself without a pass through the gate or a call to the driver.

use std::fmt;

use super::{Core, Runtime};
use crate::backend::{Backend, Version, Versions};
use crate::checkpoint::SuspendLevel;
use crate::memory::Device;

/// A runtime's state at one moment, and the NVIDIA software that its process can load.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Health {
    /// ctxpool's version.
    pub version: &'static str,
    /// The back end in use.
    pub backend: Backend,
    /// How far the runtime is suspended, if it is.
    pub suspended: Option<SuspendLevel>,
    /// The selected devices.
    pub devices: Vec<DeviceHealth>,
    /// One line for each series of periodic or asynchronous checkpoints whose latest has failed, up to 100. They leave
    /// it [healthy](Self::is_healthy), since a restart would lose the only copy of the state.
    pub checkpoint_problems: Vec<String>,
    /// The newest CUDA that the driver serves, from `cuDriverGetVersion`.
    pub driver: LibraryVersion,
    /// The CUDA runtime.
    pub cuda_runtime: LibraryVersion,
    /// cuBLAS.
    pub cublas: LibraryVersion,
    /// cuSOLVER.
    pub cusolver: LibraryVersion,
    /// cuDNN.
    pub cudnn: LibraryVersion,
    /// NCCL.
    pub nccl: LibraryVersion,
}

/// One device's part of [`Health`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DeviceHealth {
    /// Its place among the runtime's devices.
    pub index: usize,
    /// Whether it can take work.
    pub state: DeviceState,
    /// What poisoned it.
    pub problem: Option<String>,
}

/// Whether a device can take work.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DeviceState {
    /// Not used yet. It opens on first use.
    Unopened,
    /// Open and working.
    Ready,
    /// Its callers wait until the runtime is resumed.
    Suspended,
    /// It has failed for as long as the process lives.
    Poisoned,
}

/// A library's version, or the reason why there is none.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct LibraryVersion {
    /// The number as the library itself encodes it, such as 13000 for CUDA 13.0. 0 if it is absent.
    pub number: u32,
    /// Why the number is 0.
    pub reason: Option<String>,
}

impl Health {
    /// Whether no device is poisoned. A suspended runtime is healthy.
    pub fn is_healthy(&self) -> bool {
        self.problem().is_none()
    }

    /// What poisoned the first device that is.
    pub fn problem(&self) -> Option<&str> {
        self.devices.iter().find_map(|device| device.problem.as_deref())
    }

    /// The libraries, in the order of [`LIBRARIES`].
    #[cfg(any(feature = "grpc", feature = "jvm"))]
    pub(crate) fn libraries(&self) -> [&LibraryVersion; 6] {
        [&self.driver, &self.cuda_runtime, &self.cublas, &self.cusolver, &self.cudnn, &self.nccl]
    }
}

/// The libraries' names on the wire and in JSON.
#[cfg(feature = "grpc")]
pub(crate) const LIBRARIES: [&str; 6] = ["driver", "runtime", "cublas", "cusolver", "cudnn", "nccl"];

impl LibraryVersion {
    /// In the order of [`Health`]'s fields.
    pub(crate) fn all(versions: &Versions) -> [LibraryVersion; 6] {
        let Versions { driver, runtime, cublas, cusolver, cudnn, nccl } = versions;
        [driver, runtime, cublas, cusolver, cudnn, nccl].map(|version: &Version| LibraryVersion {
            number: *version.as_ref().unwrap_or(&0),
            reason: version.clone().err(),
        })
    }
}

impl fmt::Display for LibraryVersion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.reason {
            Some(reason) => write!(f, "0 ({reason})"),
            None => write!(f, "{}", self.number),
        }
    }
}

impl Runtime {
    /// The devices' states and the libraries' versions. Opens no device, and waits for no checkpoint or
    /// suspension. The first call in a process loads the libraries to ask them, which can take a second.
    pub fn health(&self) -> Health {
        self.core().health()
    }
}

impl Core {
    pub(crate) fn health(&self) -> Health {
        let (backend, suspended) = (&self.memory.shared.driver, self.engine.suspend_level());
        let device = |device: &Device| {
            let problem = backend.poison().check(device.index()).err().map(|error| error.to_string());
            let state = match (&problem, suspended, device.heap().is_open()) {
                (Some(_), ..) => DeviceState::Poisoned,
                (_, Some(_), _) => DeviceState::Suspended,
                (.., true) => DeviceState::Ready,
                (.., false) => DeviceState::Unopened,
            };
            DeviceHealth { index: device.index(), state, problem }
        };
        let [driver, cuda_runtime, cublas, cusolver, cudnn, nccl] = LibraryVersion::all(backend.versions());
        Health {
            version: env!("CARGO_PKG_VERSION"),
            backend: backend.backend(),
            suspended,
            devices: self.memory.devices.iter().map(device).collect(),
            checkpoint_problems: self.engine.checkpoint_problems(),
            driver,
            cuda_runtime,
            cublas,
            cusolver,
            cudnn,
            nccl,
        }
    }
}
