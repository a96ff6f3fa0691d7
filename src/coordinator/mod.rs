//! Work over all of a runtime's devices: tasks, shares of a range, and a matrix product.
//!
//! All of it runs under leases from one pool, so limits, stream ordering and the cut hold for it as for anyone.
//!
//! - [`graph`] knows which tasks wait for which, and [`placement`] where and when a ready one starts. Neither
//!   knows of threads.
//! - [`scheduler`] hands tasks to workers, which are Rust threads ([`task`]) or an embedder's own.
//! - [`distribution`] turns a policy into weights and limits, and [`shares`] turns those into whole numbers.
//! - [`product`] streams each device's share of a product through its memory.

mod distribution;
mod graph;
mod placement;
mod product;
mod scheduler;
mod shares;
mod task;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

pub use distribution::{Distribution, Splitter};
#[cfg(feature = "jvm")]
pub(crate) use graph::{BatchMember, TaskTerms, order};
pub use placement::LoadBalancing;
#[cfg(feature = "jvm")]
pub(crate) use product::{Extent, Matrix};
pub(crate) use scheduler::SpawnWorker;
#[cfg(feature = "jvm")]
pub(crate) use scheduler::TaskStep;
pub use task::{Task, TaskHandle, TaskResult};

use crate::error::Result;
use crate::memory::Memory;
use crate::pool::{Pool, PoolOptions};
use scheduler::Scheduler;

/// Runs tasks and matrix products over all of a runtime's devices. Clones are the same coordinator.
///
/// ```
/// use ctxpool::{DType, Runtime, Task};
///
/// let gpu = Runtime::open()?;
/// let coordinator = gpu.coordinator()?;
/// let first = coordinator.submit_task(Task::new(|ctx| ctx.device().allocate(DType::F32, &[8])))?;
/// let second = coordinator.submit_task(Task::new(|ctx| Ok(ctx.device().index())).after(&first))?;
/// assert!(second.wait().value? < gpu.devices().len());
/// assert_eq!(coordinator.distributed_matrix_multiply(&[1.0f32, 2.0], &[3.0, 4.0], 1, 2, 1)?, [11.0]);
/// # Ok::<(), ctxpool::Error>(())
/// ```
#[derive(Clone)]
pub struct Coordinator {
    memory: Arc<Memory>,
    scheduler: Arc<Scheduler>,
    /// Shares out products. It counts floating-point operations.
    splitter: Arc<Mutex<Splitter>>,
}

/// What a coordinator knows of one device. Reading it makes no driver call.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DeviceStats {
    /// The device's index.
    pub device: usize,
    /// The product name.
    pub name: String,
    /// Streaming multiprocessors, or cores on the host.
    pub compute_units: u32,
    /// The most that its buffers may take. Partitions of one card draw on the same memory.
    pub total_bytes: u64,
    /// Bytes in its live buffers.
    pub used_bytes: u64,
    /// Whether it has failed for good, and so gets no work.
    pub poisoned: bool,
    /// Tasks that have started and not ended.
    pub running_tasks: usize,
    /// Tasks that ran here and succeeded.
    pub completed_tasks: u64,
    /// Tasks that ran here and failed.
    pub failed_tasks: u64,
    /// How long it has had at least one task or product running.
    pub busy_time: Duration,
    /// `busy_time` as a part of the coordinator's life, from 0 to 1.
    pub utilization: f64,
    /// Tasks ended for each second in which it had a task running.
    pub tasks_per_second: f64,
    /// Its smoothed speed in products since the distribution was set, copies included. 0 before the first.
    pub flops: f64,
}

impl Coordinator {
    pub(crate) fn new(memory: Arc<Memory>, pool: Arc<Pool>, spawn_worker: SpawnWorker) -> Coordinator {
        let splitter = Arc::new(Mutex::new(Splitter::unchecked(memory.clone(), Distribution::default())));
        Coordinator {
            scheduler: Scheduler::new(memory.shared.gate.clone(), pool, spawn_worker),
            memory,
            splitter,
        }
    }

    pub(crate) fn pool_options() -> PoolOptions {
        PoolOptions::limited(placement::SLOTS, placement::MOST_CONTEXTS)
            .growth(placement::SLOTS)
            .name("coordinator")
    }

    pub(crate) fn scheduler(&self) -> &Scheduler {
        &self.scheduler
    }

    /// Chooses how tasks that prefer no device are spread. It also applies to those that have not started.
    pub fn set_load_balancing(&self, balancing: LoadBalancing) -> Result<()> {
        self.memory.shared.gate.check_not_closed()?;
        self.scheduler.balance(balancing.weights(self.memory.shared.driver.devices())?);
        Ok(())
    }

    /// Chooses how the rows of products are shared out, and forgets the speeds measured so far.
    pub fn set_distribution(&self, distribution: Distribution) -> Result<()> {
        *self.splitter.lock() = self.splitter(distribution)?;
        Ok(())
    }

    /// Something to share out one kind of the application's own work. It keeps measurements of its own.
    pub fn splitter(&self, distribution: Distribution) -> Result<Splitter> {
        self.memory.shared.gate.check_not_closed()?;
        Splitter::new(self.memory.clone(), distribution)
    }

    /// The figures of each device, in order.
    pub fn device_stats(&self) -> Vec<DeviceStats> {
        let (loads, flops) = (self.scheduler.loads(), self.splitter.lock().throughputs());
        let life = self.scheduler.age();
        let per =
            |amount: f64, time: Duration| if time.is_zero() { 0.0 } else { amount / time.as_secs_f64() };
        let stats =
            self.memory.devices.iter().zip(loads).zip(flops).map(|((device, load), flops)| DeviceStats {
                device: device.index(),
                name: device.name().to_owned(),
                compute_units: device.heap().info().compute_units,
                total_bytes: device.heap().capacity(),
                used_bytes: device.used_bytes(),
                poisoned: self.memory.shared.driver.poison().is_set(device.index()),
                running_tasks: load.tasks.users,
                completed_tasks: load.completed,
                failed_tasks: load.failed,
                busy_time: load.any.total(),
                utilization: per(load.any.total().as_secs_f64(), life).min(1.0),
                tasks_per_second: per((load.completed + load.failed) as f64, load.tasks.total()),
                flops,
            });
        stats.collect()
    }
}

impl fmt::Debug for Coordinator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Coordinator").field(&self.device_stats()).finish()
    }
}
