//! The answer to `Status`: health, and who holds what.

use std::cmp::Reverse;
use std::collections::HashMap;

use tonic::Status;

use super::operations::Operations;
use super::proto::v1;
use crate::checkpoint::SuspendLevel;
use crate::memory::{Region, ResidencyStats};
use crate::pool::{PoolInner, PoolStats};
use crate::runtime::{DeviceState, LIBRARIES};

/// For each pool. A basic pool can have a holder for every thread.
const MAX_HOLDERS: usize = 100;
const MAX_SCOPES: usize = 1000;

/// Asks the embedder for names, so it must not run on the server's thread.
pub(super) fn gather(operations: &Operations) -> Result<v1::StatusResponse, Status> {
    let (core, health) = (operations.core(), operations.health()?);
    let devices = health.devices.iter().zip(&core.memory.devices).map(|(health, device)| v1::Device {
        index: device.index() as u32,
        ordinal: device.ordinal() as u32,
        name: device.name().into(),
        state: match health.state {
            DeviceState::Unopened => v1::DeviceState::Unopened,
            DeviceState::Ready => v1::DeviceState::Ready,
            DeviceState::Suspended => v1::DeviceState::Suspended,
            DeviceState::Poisoned => v1::DeviceState::Poisoned,
        } as i32,
        problem: health.problem.clone().unwrap_or_default(),
        used_bytes: device.used_bytes(),
        total_bytes: device.total_bytes(),
        room_bytes: device.memory_stats().room_bytes,
    });
    let libraries = LIBRARIES.into_iter().zip(health.libraries()).map(|(name, version)| v1::Library {
        name: name.into(),
        version: version.number,
        reason: version.reason.clone().unwrap_or_default(),
    });
    let names = core.gate.embedder().names();
    Ok(v1::StatusResponse {
        version: health.version.into(),
        backend: health.backend.name().into(),
        pid: std::process::id(),
        healthy: health.is_healthy(),
        suspended: match health.suspended {
            None => v1::SuspendLevel::Unspecified,
            Some(SuspendLevel::Memory) => v1::SuspendLevel::Memory,
            Some(SuspendLevel::Full) => v1::SuspendLevel::Full,
        } as i32,
        cutting: core.gate.is_cutting(),
        root: operations.root.path().display().to_string(),
        devices: devices.collect(),
        libraries: libraries.collect(),
        pools: core.pools.open().iter().map(|inner| pool(inner, &names)).collect(),
        operations: operations.under_way(),
        checkpoint_problems: health.checkpoint_problems.clone(),
        residency: Some(counts(core.pager.stats())),
        scopes: core
            .memory
            .shared
            .names
            .regions("")
            .iter()
            .take(MAX_SCOPES)
            .map(|region| scope(region))
            .collect(),
    })
}

fn scope(region: &Region) -> v1::EvictableScope {
    v1::EvictableScope {
        name: region.name().into(),
        residency: format!("{:?}", region.residency()).to_lowercase(),
        bytes: region.shares().iter().map(|(_, share)| share.bytes).sum(),
        pinned: region.status().kept,
        counts: Some(counts(region.stats())),
    }
}

fn counts(
    ResidencyStats { hits, misses, wait_time, wakes, evictions, .. }: ResidencyStats,
) -> v1::ResidencyCounts {
    v1::ResidencyCounts { hits, misses, wait_ms: wait_time.as_millis() as u64, wakes, evictions }
}

fn pool(inner: &PoolInner, names: &HashMap<u64, String>) -> v1::Pool {
    let PoolStats { total, active, idle, waiting, .. } = inner.stats(None);
    let mut holdings = inner.holdings(true);
    // Leases are what a cut waits for, so bindings must not crowd them out.
    holdings.sort_by_key(|holding| (holding.bound, Reverse(holding.age)));
    let holders = holdings.iter().take(MAX_HOLDERS).map(|holding| v1::Holder {
        owner: holding.owner_name(names),
        device: holding.device as u32,
        held_ms: holding.age.as_millis() as u64,
        scope: holding.touch.scopes().collect::<Vec<_>>().join(","),
        bound: holding.bound,
    });
    v1::Pool {
        name: inner.options.name.as_deref().unwrap_or_default().into(),
        total: total as u64,
        active: active as u64,
        idle: idle as u64,
        waiting: waiting as u64,
        holders: holders.collect(),
    }
}
