//! The plain values that cross the [`Driver`](super::Driver) trait.

use crate::error::{Result, ensure};

/// Which implementation runs the work.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Backend {
    /// CUDA where there is a driver and a GPU, else the host. A broken driver is an error.
    #[default]
    Auto,
    /// NVIDIA GPUs. Never falls back.
    Cuda,
    /// The CPU and ordinary memory, with streams that run asynchronously.
    Host,
}

impl Backend {
    /// As settings, manifests and reports spell it.
    pub(crate) fn name(self) -> &'static str {
        match self {
            Backend::Auto => "auto",
            Backend::Cuda => "cuda",
            Backend::Host => "host",
        }
    }
}

/// Which of a device's streams the GPU serves first when several have work ready.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum StreamPriority {
    /// CUDA's default, which is also its lowest.
    #[default]
    Normal,
    /// The highest that the device offers.
    High,
}

/// What to open.
#[derive(Clone, Debug, Default)]
pub(crate) struct Selection {
    pub backend: Backend,
    /// The ordinals to use, in order. `None` is all of them.
    pub ordinals: Option<Vec<usize>>,
    /// How many devices the host back end has. `None` is one.
    pub host_devices: Option<usize>,
    /// The directed pairs of host ordinals that can reach each other. `None` is all of them.
    pub host_peers: Option<Vec<(usize, usize)>>,
    /// If not empty, each selected card becomes one device for each of these counts of compute units.
    pub partitions: Vec<u32>,
}

impl Selection {
    /// The selected ordinals, checked against the number of cards present.
    pub(super) fn ordinals_among(&self, present: usize) -> Result<Vec<usize>> {
        let ordinals = self.ordinals.clone().unwrap_or_else(|| (0..present).collect());
        ensure!(!ordinals.is_empty(), InvalidArgument, "no device is selected: name at least one");
        let count = ordinals.len() * self.partitions.len().max(1);
        ensure!(
            count <= MAX_DEVICES,
            InvalidArgument,
            "a runtime has at most {MAX_DEVICES} devices, not {count}"
        );
        for (at, ordinal) in ordinals.iter().enumerate() {
            ensure!(
                *ordinal < present,
                InvalidArgument,
                "there is no device {ordinal}: choose from 0 to {}",
                present - 1
            );
            ensure!(!ordinals[..at].contains(ordinal), InvalidArgument, "device {ordinal} is selected twice");
        }
        ensure!(
            !self.partitions.contains(&0),
            InvalidArgument,
            "every partition needs at least one compute unit, unlike {:?}",
            self.partitions
        );
        Ok(ordinals)
    }
}

/// The most devices that a runtime can have.
pub(crate) const MAX_DEVICES: usize = 64;

/// A library's version as the library itself encodes it, or the reason why there is none.
pub(crate) type Version = Result<u32, String>;

/// The NVIDIA software that this process can load.
#[derive(Clone, Debug)]
pub(crate) struct Versions {
    pub driver: Version,
    pub runtime: Version,
    pub cublas: Version,
    pub cusolver: Version,
    pub cudnn: Version,
    pub nccl: Version,
}

/// What is known of a device without opening it.
#[derive(Clone, Debug)]
pub(crate) struct DeviceInfo {
    /// CUDA's number for the card. Partitions of one card share it, its memory and its fate.
    pub ordinal: usize,
    pub name: String,
    pub total_memory: u64,
    /// Major and minor; zeros on the host.
    pub compute_capability: (u32, u32),
    /// It has only some of its card's multiprocessors, and only its own streams keep to them.
    pub is_partition: bool,
    /// Streaming multiprocessors.
    pub compute_units: u32,
    /// Peak bytes a second, of which a partition has its share. On the host only the ratios mean anything.
    pub memory_bandwidth: f64,
}

/// The unit of reserving and mapping.
pub(crate) const GRANULE: u64 = 2 << 20;

/// A range of unified addresses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Span {
    pub address: u64,
    pub bytes: u64,
}

impl Span {
    pub fn end(self) -> u64 {
        self.address + self.bytes
    }

    pub fn overlaps(self, other: Span) -> bool {
        self.address.max(other.address) < self.end().min(other.end())
    }
}

/// One copy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub(crate) struct Transfer {
    pub from: u64,
    pub to: u64,
    pub bytes: u64,
}

/// A stream. On CUDA `handle` is the `CUstream`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct RawStream {
    pub device: usize,
    pub handle: u64,
}

/// An event. On CUDA `handle` is the `CUevent`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct RawEvent {
    pub device: usize,
    pub handle: u64,
}
