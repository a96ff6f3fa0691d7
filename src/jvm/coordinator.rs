//! `NativeCoordinator`: tasks, splitters, products and peer access.
//!
//! Java keeps the tasks' bodies and futures, by id, and its daemon threads are the scheduler's workers.

use std::sync::Arc;
use std::time::Duration;

use super::context::Array;
use super::convert::{Input, count, device_index};
use super::env::{Env, Object, Primitive};
use super::events::waker;
use super::handles::{Registry, Table, input_by_handle};
use super::runtime::Hosted;
use crate::context::Reading;
use crate::coordinator::{
    BatchMember, Coordinator, Distribution, Extent, LoadBalancing, Matrix, SpawnWorker, Splitter, TaskStep,
    TaskTerms, order,
};
use crate::dtype::DType;
use crate::error::{Error, Result, ensure};
use crate::memory::{Buffer, PinnedBuffer};
use crate::pool::{Pool, Token};
use crate::runtime::{Runtime, Scope};

static COORDINATORS: Registry<Coordinator> = Registry::new("the runtime");
static SPLITTERS: Table<Splitter> = Table::new("the splitter");

input_by_handle!(Arc<Coordinator>, COORDINATORS);
input_by_handle!(Splitter, SPLITTERS);

/// From the code of a Java `Distribution`.
fn distribution(code: i32, ratios: Vec<f64>) -> Distribution {
    match code {
        0 => Distribution::Equal,
        1 => Distribution::MemoryBased,
        2 => Distribution::ComputeBased,
        3 => Distribution::Manual(ratios),
        _ => Distribution::Adaptive,
    }
}

fn extent(a_rows: i64, a_cols: i64, b_cols: i64) -> Result<Extent> {
    Ok(Extent { m: count("aRows", a_rows)?, k: count("aCols", a_cols)?, n: count("bCols", b_cols)? })
}

/// Puts an error's code, or -1, and two numbers in `fields`, and returns the error's message.
fn report(env: Env, fields: Object, error: Option<Error>, numbers: [u64; 2]) -> Result<Option<String>> {
    let code = error.as_ref().map_or(-1, super::bridge::code);
    i64::set_region(env, fields, 0, &[code.into(), numbers[0] as i64, numbers[1] as i64]);
    env.check().map(|()| error.map(|error| error.to_string()))
}

fn multiply<T: Primitive + Sync>(
    env: Env,
    coordinator: &Coordinator,
    dtype: DType,
    extent: Extent,
    arrays: [Object; 3],
) -> Result<()> {
    let [a, b, c] = arrays.map(|array| Array::<T>::whole(env, array));
    let (a, b, c) = (a?, b?, c?);
    coordinator.multiply(dtype, extent, [Matrix::Source(&a), Matrix::Source(&b), Matrix::Sink(&c)])
}

natives! { NativeCoordinator;
    /// The size, maximum and growth of the pool that a coordinator needs.
    plain fn poolSizes() -> Vec<i32> {
        let options = Coordinator::pool_options();
        Ok([options.size, options.max_size, options.growth].map(|size| size as i32).to_vec())
    }

    /// `spawner` is woken whenever another worker is wanted.
    plain fn create(hosted: Arc<Hosted>, pool: Arc<Pool>, spawner: u64) -> u64 {
        let spawner = waker(spawner);
        let spawn_worker: SpawnWorker = Box::new(move |_| spawner.wake_by_ref());
        Ok(COORDINATORS.insert(hosted.runtime.core().coordinator(|| Ok(pool), spawn_worker)?))
    }

    plain fn forget(coordinator: u64) {
        COORDINATORS.remove(coordinator);
        Ok(())
    }

    /// The order in which to submit a batch. `texts` has each task's name, empty for none, and then
    /// the names of its `counts[i]` dependencies.
    plain fn batchOrder(texts: Vec<String>, counts: Vec<i32>, priorities: Vec<i32>) -> Vec<i32> {
        let mut rest = &texts[..];
        let members = counts.iter().zip(priorities).map(|(&count, priority)| {
            let own;
            (own, rest) = rest.split_at(1 + count as usize);
            BatchMember { name: Some(&*own[0]).filter(|name| !name.is_empty()), after: &own[1..], priority }
        });
        Ok(order(&members.collect::<Vec<_>>())?.into_iter().map(|at| at as i32).collect())
    }

    /// `after` is null if a dependency has failed. False if one of those in it has finished meanwhile.
    gated fn submit[env](
        coordinator: Arc<Coordinator>,
        id: u64,
        priority: i32,
        device: i32,
        scope: u64,
        after: Object,
    ) -> bool {
        let scope = (scope != 0).then(|| Scope::from_java(env, scope)).transpose()?;
        let scopes = scope.map(|scope| scope.set().clone());
        let after = (!after.is_null()).then(|| Vec::<i64>::from_java(env, after)).transpose()?;
        let terms = TaskTerms { priority, device: usize::try_from(device).ok(), scopes };
        coordinator.scheduler().submit(id, terms, after.as_deref().map(bytemuck::cast_slice), None)
    }

    gated fn checkMayAwait(coordinator: u64, id: u64) {
        COORDINATORS.get(coordinator).map_or(Ok(()), |open| open.scheduler().check_may_await(id))
    }

    plain fn arrive(coordinator: u64) {
        COORDINATORS.get(coordinator).iter().for_each(|open| open.scheduler().arrive());
        Ok(())
    }

    /// Waits for a task, and reports its id, or 0 for the worker to end, and its token, or 0 to skip it.
    gated fn next[env](coordinator: u64, fields: Object) -> Option<String> {
        let assignment = COORDINATORS.get(coordinator).ok().and_then(|open| open.scheduler().next());
        match assignment.map(|assignment| (assignment.id, assignment.step)) {
            None => report(env, fields, None, [0, 0]),
            Some((id, TaskStep::Run(token))) => report(env, fields, None, [id, token.0]),
            Some((id, TaskStep::Skip(error))) => report(env, fields, error, [id, 0]),
        }
    }

    /// Waits for a task's work, and reports its nanoseconds and bytes.
    plain fn end[env](coordinator: u64, token: u64, fields: Object) -> Option<String> {
        match COORDINATORS.get(coordinator).and_then(|coordinator| coordinator.scheduler().end(Token(token))) {
            Ok(Reading { device_time, memory_bytes }) => {
                report(env, fields, None, [device_time.as_nanos() as u64, memory_bytes])
            }
            Err(error) => report(env, fields, Some(error), [0, 0]),
        }
    }

    plain fn finish(coordinator: u64, id: u64, succeeded: bool) {
        COORDINATORS.get(coordinator).iter().for_each(|open| open.scheduler().finish(id, succeeded));
        Ok(())
    }

    plain fn setLoadBalancing(coordinator: Arc<Coordinator>, code: i32, weights: Vec<f64>) {
        coordinator.set_load_balancing(match code {
            0 => LoadBalancing::Equal,
            1 => LoadBalancing::ComputeWeighted,
            2 => LoadBalancing::BandwidthWeighted,
            3 => LoadBalancing::Dynamic,
            _ => LoadBalancing::Custom(weights),
        })
    }

    plain fn setDistribution(coordinator: Arc<Coordinator>, code: i32, ratios: Vec<f64>) {
        coordinator.set_distribution(distribution(code, ratios))
    }

    /// The figures of each device in turn, in the order that `DeviceStats` reads them.
    plain fn deviceStats(coordinator: Arc<Coordinator>) -> Vec<f64> {
        let figures = coordinator.device_stats().into_iter().flat_map(|stats| [
            stats.compute_units.into(),
            stats.total_bytes as f64,
            stats.used_bytes as f64,
            stats.poisoned.into(),
            stats.running_tasks as f64,
            stats.completed_tasks as f64,
            stats.failed_tasks as f64,
            stats.busy_time.as_nanos() as f64,
            stats.utilization,
            stats.tasks_per_second,
            stats.flops,
        ]);
        Ok(figures.collect())
    }

    plain fn splitter(coordinator: Arc<Coordinator>, code: i32, ratios: Vec<f64>) -> u64 {
        Ok(SPLITTERS.insert(coordinator.splitter(distribution(code, ratios))?))
    }

    plain fn forgetSplitter(splitter: u64) {
        SPLITTERS.remove(splitter);
        Ok(())
    }

    /// Where each device's range ends.
    gated fn split(splitter: Splitter, items: i64, bytes_per_item: i64) -> Vec<i64> {
        let (items, size) = (count("the number of items", items)?, count("an item's size", bytes_per_item)?);
        let ranges = splitter.split_within_memory(items, size)?;
        Ok(ranges.into_iter().map(|range| range.end as i64).collect())
    }

    plain fn record(splitter: Splitter, device: i32, items: i64, nanos: u64) {
        let items = count("the number of items", items)?;
        splitter.record(device_index(device)?, items, Duration::from_nanos(nanos))
    }

    plain fn throughputs(splitter: Splitter) -> Vec<f64> {
        Ok(splitter.throughputs())
    }

    /// Checks a product of arrays of these lengths, and gives the length of its result.
    plain fn productLength(a: i32, b: i32, a_rows: i64, a_cols: i64, b_cols: i64) -> i32 {
        let length = extent(a_rows, a_cols, b_cols)?.check_lengths(a as usize, b as usize)?;
        ensure!(
            length <= i32::MAX as usize - 8,
            InvalidArgument,
            "a product of {a_rows} by {b_cols} values is too large for a Java array; \
             use pinned or device buffers"
        );
        Ok(length as i32)
    }

    /// The arrays are of `float` or of `double`, as `dtype` says.
    gated fn multiplyArrays[env](
        coordinator: Arc<Coordinator>,
        dtype: DType,
        a: Object,
        b: Object,
        c: Object,
        a_rows: i64,
        a_cols: i64,
        b_cols: i64,
    ) {
        let multiply = if dtype == DType::F64 { multiply::<f64> } else { multiply::<f32> };
        multiply(env, &coordinator, dtype, extent(a_rows, a_cols, b_cols)?, [a, b, c])
    }

    gated fn multiplyPinned(
        coordinator: Arc<Coordinator>,
        dtype: DType,
        a: PinnedBuffer,
        b: PinnedBuffer,
        c: PinnedBuffer,
        a_rows: i64,
        a_cols: i64,
        b_cols: i64,
    ) {
        let Extent { m, k, n } = extent(a_rows, a_cols, b_cols)?;
        coordinator.distributed_matrix_multiply_pinned(dtype, [&a, &b, &c], m, k, n)
    }

    gated fn multiplyBuffers(coordinator: Arc<Coordinator>, a: Buffer, b: Buffer, c: Buffer) {
        coordinator.distributed_matrix_multiply_buffers(&a, &b, &c)
    }

    /// The ordinal of a `PeerAccess`.
    gated fn peerAccess(hosted: Arc<Hosted>, from: i32, to: i32, of_context: bool) -> i64 {
        let (runtime, from, to) = (&hosted.runtime, device_index(from)?, device_index(to)?);
        let ask = if of_context { Runtime::context_peer_access } else { Runtime::peer_access };
        Ok(ask(runtime, from, to)? as i64)
    }

    gated fn setPeerAccess(hosted: Arc<Hosted>, from: i32, to: i32, enabled: bool) {
        let (runtime, from, to) = (&hosted.runtime, device_index(from)?, device_index(to)?);
        if enabled { runtime.enable_peer_access(from, to) } else { runtime.disable_peer_access(from, to) }
    }
}
