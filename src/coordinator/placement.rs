//! Where and when a ready task starts.
//!
//! A device runs [`SLOTS`] tasks at once. A task may be waiting for those that it submitted, so while it has
//! any it lends its slot to them. They go deepest first, which keeps the number of waiting tasks near the
//! depth of the nesting. Other tasks get a lent slot only when nothing else is moving, in case a child
//! depends on one.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::time::{Duration, Instant};

use super::distribution::compute_weight;
use super::shares::check_weights;
use crate::backend::{DeviceInfo, Poison};
use crate::error::Result;

/// Enough to overlap one task's copies with another's compute, and both with the host's part.
pub(super) const SLOTS: usize = 4;
pub(super) const MOST_CONTEXTS: usize = 1024;
/// The most tasks that run on a device, waiting parents included. The other contexts are left for products.
pub(super) const MOST_RUNNING: usize = 1000;

/// How tasks that prefer no device are spread over the devices.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub enum LoadBalancing {
    /// The same number for each.
    Equal,
    /// In proportion to multiprocessors, allowing for their compute capability.
    ComputeWeighted,
    /// In proportion to peak memory bandwidth.
    BandwidthWeighted,
    /// The least busy device with a free stream takes the next task.
    #[default]
    Dynamic,
    /// In proportion to these weights, one for each device.
    Custom(Vec<f64>),
}

impl LoadBalancing {
    /// `None` leaves the choice until a device is free.
    pub(super) fn weights(self, devices: &[DeviceInfo]) -> Result<Option<Vec<f64>>> {
        Ok(Some(match self {
            LoadBalancing::Dynamic => return Ok(None),
            LoadBalancing::Equal => vec![1.0; devices.len()],
            LoadBalancing::ComputeWeighted => devices.iter().map(compute_weight).collect(),
            LoadBalancing::BandwidthWeighted => devices.iter().map(|info| info.memory_bandwidth).collect(),
            LoadBalancing::Custom(weights) => check_weights("weights", &weights, devices.len())?,
        }))
    }
}

/// The greatest goes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Rank {
    pub depth: u32,
    pub priority: i32,
    pub id: Reverse<u64>,
}

/// Adds up the time during which something has at least one user.
#[derive(Clone, Copy, Default)]
pub(super) struct Busy {
    pub users: usize,
    since: Option<Instant>,
    before: Duration,
}

impl Busy {
    pub fn enter(&mut self) {
        self.users += 1;
        self.since.get_or_insert_with(Instant::now);
    }

    pub fn leave(&mut self) {
        self.users -= 1;
        if self.users == 0 {
            (self.before, self.since) = (self.total(), None);
        }
    }

    pub fn total(&self) -> Duration {
        self.before + self.since.map_or(Duration::ZERO, |since| since.elapsed())
    }
}

#[derive(Clone, Copy, Default)]
pub(super) struct Load {
    pub tasks: Busy,
    /// Tasks and products.
    pub any: Busy,
    /// The running tasks that have lent their slots.
    pub lenders: usize,
    pub completed: u64,
    pub failed: u64,
}

impl Load {
    fn active(&self) -> usize {
        self.tasks.users - self.lenders
    }
}

pub(super) struct ReadyQueues {
    pub loads: Vec<Load>,
    /// One for each device, then one that all take from.
    queues: Vec<BinaryHeap<Rank>>,
    weights: Option<Vec<f64>>,
    /// How far each device is behind its share.
    credits: Vec<f64>,
    /// Who is first among equally busy devices.
    turn: usize,
}

impl ReadyQueues {
    pub fn new(devices: usize) -> ReadyQueues {
        let (loads, queues) = (vec![Load::default(); devices], vec![BinaryHeap::new(); devices + 1]);
        ReadyQueues { loads, queues, weights: None, credits: vec![0.0; devices], turn: 0 }
    }

    /// Changes the weights, and gives back every queued task to be placed again.
    pub fn balance(&mut self, weights: Option<Vec<f64>>) -> Vec<Rank> {
        self.weights = weights;
        self.credits.fill(0.0);
        self.queues.iter_mut().flat_map(std::mem::take).collect()
    }

    /// Gives back the tasks that no healthy device would take.
    pub fn stranded(&mut self, poison: &Poison) -> Vec<Rank> {
        let count = self.loads.len();
        let lost =
            |at: usize| if at < count { poison.is_set(at) } else { (0..count).all(|at| poison.is_set(at)) };
        let queues = self.queues.iter_mut().enumerate().filter(|&(at, _)| lost(at));
        queues.flat_map(|(_, queue)| std::mem::take(queue)).collect()
    }

    /// Queues a task. Fails if every device is poisoned.
    pub fn place(&mut self, rank: Rank, preferred: Option<usize>, poison: &Poison) -> Result<()> {
        let count = self.loads.len();
        if (0..count).all(|device| poison.is_set(device)) {
            poison.check(preferred.unwrap_or(0))?;
        }
        let device = preferred.filter(|&device| !poison.is_set(device)).or_else(|| self.next_in_turn(poison));
        self.queues[device.unwrap_or(count)].push(rank);
        Ok(())
    }

    /// A weighted round robin, which keeps each device within a task or so of its share.
    fn next_in_turn(&mut self, poison: &Poison) -> Option<usize> {
        let weights = self.weights.as_ref()?;
        let takers = || (0..weights.len()).filter(|&device| weights[device] > 0.0 && !poison.is_set(device));
        takers().for_each(|device| self.credits[device] += weights[device]);
        let chosen = takers().rev().max_by(|&a, &b| self.credits[a].total_cmp(&self.credits[b]))?;
        self.credits[chosen] -= takers().map(|device| weights[device]).sum::<f64>();
        Some(chosen)
    }

    /// A device that can start a task now, and the queue that has the task.
    fn choose(&self, poison: &Poison) -> Option<(usize, usize)> {
        let count = self.loads.len();
        let stalled = self.loads.iter().all(|load| load.active() == 0);
        let offer = |device: usize| {
            let (load, own, common) =
                (&self.loads[device], self.queues[device].peek(), self.queues[count].peek());
            let nested = own.max(common)?.depth > 0;
            let free = load.tasks.users < SLOTS || (nested && load.active() < SLOTS) || stalled;
            (free && !poison.is_set(device)).then_some((device, if own > common { device } else { count }))
        };
        let offers = (0..count).filter_map(|step| offer((self.turn + step) % count));
        offers.min_by_key(|&(device, _)| self.loads[device].active())
    }

    pub fn can_start(&self, poison: &Poison) -> bool {
        self.choose(poison).is_some()
    }

    /// Takes the next task that can start, with its device, which counts it as running until [`Self::vacate`].
    pub fn take(&mut self, poison: &Poison) -> Option<(u64, usize)> {
        let (device, queue) = self.choose(poison)?;
        let queue = &mut self.queues[queue];
        let Reverse(id) = queue.pop()?.id;
        if queue.is_empty() {
            queue.shrink_to(MOST_CONTEXTS);
        }
        self.turn = device + 1;
        self.loads[device].tasks.enter();
        self.loads[device].any.enter();
        Some((id, device))
    }

    pub fn vacate(&mut self, device: usize) {
        self.loads[device].tasks.leave();
        self.loads[device].any.leave();
    }
}
