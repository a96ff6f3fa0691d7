//! Where evictable scopes are, and how often they have moved.

use std::iter::Sum;
use std::time::Duration;

/// Where an evictable scope's bytes are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Residency {
    /// On its devices. A plain scope always is.
    Device,
    /// In pinned host memory.
    Host,
    /// In the spill folder.
    Disk,
}

/// The figures of one evictable scope, or the sum of several.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ResidencyStats {
    /// Leases that found their scope on the device.
    pub hits: u64,
    /// Acquires and calls that had to wait for it.
    pub misses: u64,
    /// The sum of those waits.
    pub wait_time: Duration,
    /// Moves on to the device.
    pub wakes: u64,
    /// Moves off the device.
    pub evictions: u64,
    /// The bytes that evictions copied. An unchanged scope leaves with no copy.
    pub copied_bytes: u64,
    scopes: [u64; 3],
    bytes: [u64; 3],
}

impl ResidencyStats {
    /// How many of the scopes are there now.
    pub fn scopes(&self, residency: Residency) -> u64 {
        self.scopes[residency as usize]
    }

    /// The bytes in those scopes' buffers.
    pub fn bytes(&self, residency: Residency) -> u64 {
        self.bytes[residency as usize]
    }

    pub(super) fn with_scope(mut self, residency: Residency, bytes: u64) -> Self {
        (self.scopes[residency as usize], self.bytes[residency as usize]) = (1, bytes);
        self
    }
}

impl Sum for ResidencyStats {
    fn sum<I: Iterator<Item = Self>>(all: I) -> Self {
        all.fold(Self::default(), |a, b| ResidencyStats {
            hits: a.hits + b.hits,
            misses: a.misses + b.misses,
            wait_time: a.wait_time + b.wait_time,
            wakes: a.wakes + b.wakes,
            evictions: a.evictions + b.evictions,
            copied_bytes: a.copied_bytes + b.copied_bytes,
            scopes: std::array::from_fn(|at| a.scopes[at] + b.scopes[at]),
            bytes: std::array::from_fn(|at| a.bytes[at] + b.bytes[at]),
        })
    }
}
