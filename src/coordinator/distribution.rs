//! Sharing a range of work among the devices.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::shares::{Group, apportion, check_weights};
use crate::backend::{Backend, DeviceInfo};
use crate::error::{Bytes, Result, ensure};
use crate::memory::{LARGEST_PIECE, Memory};

/// The weight of the latest measurement in a device's speed.
const SMOOTHING: f64 = 0.6;
/// A device too slow to earn any work gets one item on every so many rounds, in case it has recovered.
const PROBE_EVERY: u32 = 3;
/// What a device's cuBLAS handles, their lazily loaded kernels and the driver may yet ask of its card.
const FOR_LIBRARIES: u64 = 256 << 20;

/// How a range of work is shared among the devices. A poisoned device gets none.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub enum Distribution {
    /// The same for each.
    Equal,
    /// In proportion to free memory. Partitions of one card have equal parts of it.
    MemoryBased,
    /// In proportion to multiprocessors, allowing for their compute capability.
    #[default]
    ComputeBased,
    /// In proportion to these ratios, one for each device.
    Manual(Vec<f64>),
    /// In proportion to smoothed, measured speed. It starts as `ComputeBased`.
    Adaptive,
}

/// Shares out one kind of work, and keeps the devices' speeds at it. Clones share those.
#[derive(Clone)]
pub struct Splitter {
    memory: Arc<Memory>,
    distribution: Distribution,
    gauges: Arc<Mutex<Vec<Gauge>>>,
}

#[derive(Clone, Copy, Default)]
struct Gauge {
    /// Items a second.
    speed: Option<f64>,
    idle_rounds: u32,
}

/// The bytes that devices could allocate now.
pub(super) struct FreeMemory {
    /// If the device were alone in allocating.
    alone: Vec<u64>,
    /// If the others on its card took as much of the free memory.
    pub fair: Vec<u64>,
    /// The part of `fair` that a product may take. It leaves an eighth for other work, and of the card's free
    /// memory, which a limit does not bind, at least [`FOR_LIBRARIES`].
    pub spare: Vec<u64>,
    cards: Vec<Group>,
}

/// F32 lanes. Clocks differ far less between GPUs than these do.
pub(super) fn compute_weight(info: &DeviceInfo) -> f64 {
    let lanes = match info.compute_capability {
        (6, 0) | (7, _) | (8, 0) => 64.0,
        _ => 128.0,
    };
    lanes * f64::from(info.compute_units)
}

impl FreeMemory {
    /// Opens the devices that are `wanted`. The others have no room.
    pub fn of(memory: &Memory, wanted: impl Fn(usize) -> bool) -> Result<FreeMemory> {
        let (devices, driver) = (&memory.devices, &memory.shared.driver);
        // Host devices all draw on the same RAM.
        let card = |at: usize| (driver.backend() != Backend::Host).then(|| devices[at].ordinal());
        let none = || vec![0; devices.len()];
        let mut room = FreeMemory { alone: none(), fair: none(), spare: none(), cards: Vec::new() };
        let mut left: Vec<usize> = (0..devices.len()).filter(|&at| wanted(at)).collect();
        while let Some(&first) = left.first() {
            let members: Vec<usize> = left.extract_if(.., |at| card(*at) == card(first)).collect();
            let (free, mut least_cached) = (devices[first].free_bytes()?, u64::MAX);
            let part = free / members.len() as u64;
            let mappable = part.saturating_sub(FOR_LIBRARIES) / LARGEST_PIECE * LARGEST_PIECE;
            for &at in &members {
                let stats = devices[at].memory_stats();
                // Freed memory that a device keeps mapped serves that device only.
                let cached = stats.mapped_bytes.saturating_sub(stats.used_bytes);
                let allowed = stats.limit_bytes.saturating_sub(stats.used_bytes);
                room.alone[at] = allowed.min(cached + free);
                room.fair[at] = allowed.min(cached + part);
                room.spare[at] = (room.fair[at] - room.fair[at] / 8).min(cached + mappable);
                least_cached = least_cached.min(cached);
            }
            room.cards.push(Group { members, limit: free + least_cached });
        }
        Ok(room)
    }
}

impl Splitter {
    pub(super) fn new(memory: Arc<Memory>, mut distribution: Distribution) -> Result<Splitter> {
        if let Distribution::Manual(ratios) = &mut distribution {
            *ratios = check_weights("ratios", ratios, memory.devices.len())?;
        }
        Ok(Splitter::unchecked(memory, distribution))
    }

    pub(super) fn unchecked(memory: Arc<Memory>, distribution: Distribution) -> Splitter {
        let gauges = Arc::new(Mutex::new(vec![Gauge::default(); memory.devices.len()]));
        Splitter { memory, distribution, gauges }
    }

    /// Cuts `0..items` into one range for each device, in order. Some may be empty.
    pub fn split(&self, items: u64) -> Result<Vec<Range<u64>>> {
        self.split_within_memory(items, 0)
    }

    /// [`split`](Self::split), giving no device more than it has free memory for. Fails if they cannot hold
    /// everything between them.
    pub fn split_within_memory(&self, items: u64, bytes_per_item: u64) -> Result<Vec<Range<u64>>> {
        let weights = self.weights()?;
        if bytes_per_item == 0 {
            return Ok(self.cut(items, &weights));
        }
        let attempt = || {
            let FreeMemory { alone, mut cards, .. } = FreeMemory::of(&self.memory, |at| weights[at] > 0.0)?;
            cards.iter_mut().for_each(|card| card.limit /= bytes_per_item);
            let limits: Vec<u64> = alone.iter().map(|bytes| bytes / bytes_per_item).collect();
            Result::<_>::Ok(self.shares(items, &weights, &limits, &cards))
        };
        let mut shares = attempt()?;
        if shares.iter().sum::<u64>() < items {
            let used = self.memory.devices.iter().filter(|device| weights[device.index()] > 0.0);
            used.map(|device| device.trim()).sum::<Result<u64>>()?;
            shares = attempt()?;
        }
        ensure!(
            shares.iter().sum::<u64>() == items,
            OutOfMemory,
            "{items} items of {} do not fit: the devices have room for {shares:?}. Split the work into rounds",
            Bytes(bytes_per_item)
        );
        Ok(ranges(&shares))
    }

    /// Reports that a device took `time` over `items`. Adaptive shares follow these reports.
    pub fn record(&self, device: usize, items: u64, time: Duration) -> Result<()> {
        self.memory.device(device).map(|_| self.measure(device, items as f64, time))
    }

    /// Each device's smoothed speed in items a second, or 0 if nothing has been reported.
    pub fn throughputs(&self) -> Vec<f64> {
        self.gauges.lock().iter().map(|gauge| gauge.speed.unwrap_or(0.0)).collect()
    }

    pub(super) fn measure(&self, device: usize, items: f64, time: Duration) {
        if items > 0.0 && !time.is_zero() {
            let (latest, speed) = (items / time.as_secs_f64(), &mut self.gauges.lock()[device].speed);
            *speed = Some(speed.map_or(latest, |speed| speed + SMOOTHING * (latest - speed)));
        }
    }

    /// At least one is above 0.
    pub(super) fn weights(&self) -> Result<Vec<f64>> {
        self.memory.shared.gate.check_not_closed()?;
        let (infos, poison) = (self.memory.shared.driver.devices(), self.memory.shared.driver.poison());
        let healthy = |at: usize| !poison.is_set(at);
        let mut weights: Vec<f64> = match &self.distribution {
            Distribution::Equal => vec![1.0; infos.len()],
            Distribution::MemoryBased => FreeMemory::of(&self.memory, healthy)?
                .fair
                .into_iter()
                .map(|bytes| bytes.max(1) as f64)
                .collect(),
            Distribution::ComputeBased => infos.iter().map(compute_weight).collect(),
            Distribution::Manual(ratios) => ratios.clone(),
            Distribution::Adaptive => self.speeds(infos),
        };
        let first = weights.iter().position(|&weight| weight > 0.0).unwrap_or(0);
        (0..infos.len()).filter(|&at| !healthy(at)).for_each(|at| weights[at] = 0.0);
        if weights.iter().all(|&weight| weight == 0.0) {
            poison.check(first)?;
        }
        Ok(weights)
    }

    /// A device that has not been measured is taken to be as fast, for its size, as those that have.
    fn speeds(&self, infos: &[DeviceInfo]) -> Vec<f64> {
        let gauges = self.gauges.lock();
        let measured =
            gauges.iter().zip(infos).filter_map(|(gauge, info)| Some((gauge.speed?, compute_weight(info))));
        let scale = measured.reduce(|a, b| (a.0 + b.0, a.1 + b.1)).map_or(1.0, |(speed, size)| speed / size);
        gauges
            .iter()
            .zip(infos)
            .map(|(gauge, info)| gauge.speed.unwrap_or(scale * compute_weight(info)))
            .collect()
    }

    /// [`cut`](Self::cut) for the rows of a product. Adaptive shares of many rows are whole tiles of cuBLAS's, so
    /// that noise in the measurements does not bring a new shape, with new kernels to load, every round.
    pub(super) fn cut_rows(&self, rows: u64, weights: &[f64]) -> Vec<Range<u64>> {
        const TILE: u64 = 128;
        let tiled = self.distribution == Distribution::Adaptive && rows / TILE >= 32 * weights.len() as u64;
        let grain = if tiled { TILE } else { 1 };
        let row = |tile: u64| rows.min(tile * grain);
        self.cut(rows.div_ceil(grain), weights).iter().map(|tiles| row(tiles.start)..row(tiles.end)).collect()
    }

    fn cut(&self, items: u64, weights: &[f64]) -> Vec<Range<u64>> {
        ranges(&self.shares(items, weights, &vec![u64::MAX; weights.len()], &[]))
    }

    fn shares(&self, items: u64, weights: &[f64], limits: &[u64], cards: &[Group]) -> Vec<u64> {
        let mut shares = apportion(items, weights, limits, cards);
        if self.distribution != Distribution::Adaptive {
            return shares;
        }
        for (at, gauge) in self.gauges.lock().iter_mut().enumerate() {
            let passed_over = shares[at] == 0 && weights[at] > 0.0 && limits[at] > 0;
            gauge.idle_rounds = if passed_over { gauge.idle_rounds.saturating_add(1) } else { 0 };
            let donor = (0..shares.len()).max_by_key(|&at| shares[at]).filter(|&donor| shares[donor] > 1);
            let has_room = |donor: &usize| {
                let mut others =
                    cards.iter().filter(|card| card.members.contains(&at) && !card.members.contains(donor));
                others.all(|card| card.members.iter().map(|&member| shares[member]).sum::<u64>() < card.limit)
            };
            if let Some(donor) = donor.filter(has_room).filter(|_| gauge.idle_rounds >= PROBE_EVERY) {
                (shares[donor], shares[at], gauge.idle_rounds) = (shares[donor] - 1, 1, 0);
            }
        }
        shares
    }
}

fn ranges(shares: &[u64]) -> Vec<Range<u64>> {
    shares.iter().scan(0, |next, share| Some(std::mem::replace(next, *next + share)..*next)).collect()
}

impl fmt::Debug for Splitter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Splitter").field(&self.distribution).field(&self.throughputs()).finish()
    }
}
