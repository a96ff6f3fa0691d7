//! How `status` shows a process.

use serde_json::json;

use super::text::{self, Page, cells};
use super::{Exit, Report};
use crate::control::proto::v1;
use crate::error::Bytes;

/// `DEVICE_STATE_READY` is `ready`.
fn word(constant: &str) -> String {
    constant.rsplit('_').next().unwrap_or_default().to_lowercase()
}

pub(super) fn report(status: &v1::StatusResponse) -> Report {
    let suspended = Some(status.suspended()).filter(|&level| level != v1::SuspendLevel::Unspecified);
    let suspended = suspended.map(|level| word(level.as_str_name()));
    let mut json = json!(status);
    json["suspended"] = json!(suspended);
    for (index, device) in status.devices.iter().enumerate() {
        json["devices"][index]["state"] = word(device.state().as_str_name()).into();
    }
    let state = match suspended {
        _ if !status.healthy => "POISONED".into(),
        Some(level) => format!("suspended ({level})"),
        None if status.cutting => "holding new leases for a checkpoint, restore or suspend".into(),
        None => "running".into(),
    };
    Report { text: describe(status, &state), json, exit: Exit::healthy_if(status.healthy) }
}

fn describe(status: &v1::StatusResponse, state: &str) -> Page {
    let v1::StatusResponse { pid, version, backend, root, .. } = status;
    let mut page = Page::of(&format!("Process {pid} is {state}"));
    page.line(&format!("ctxpool {version} on the {backend} back end, with checkpoints under {root}"));
    let problems = status.devices.iter().map(|device| &device.problem);
    problems.filter(|problem| !problem.is_empty()).for_each(|problem| page.line(problem));
    status.checkpoint_problems.iter().for_each(|problem| page.line(&format!("WARNING: {problem}")));
    page.table(
        &["DEVICE", "NAME", "STATE", "USED", "MEMORY", "ROOM"],
        status.devices.iter().map(|it| {
            let state = word(it.state().as_str_name());
            cells![
                it.index,
                it.name,
                state,
                Bytes(it.used_bytes),
                Bytes(it.total_bytes),
                Bytes(it.room_bytes)
            ]
        }),
    );
    page.table(
        &["LIBRARY", "VERSION", "NOTE"],
        status.libraries.iter().map(|it| cells![it.name, text::release(&it.name, it.version), it.reason]),
    );
    let name = |pool: &v1::Pool| if pool.name.is_empty() { "-".into() } else { pool.name.clone() };
    page.table(
        &["POOL", "TOTAL", "ACTIVE", "IDLE", "WAITING"],
        status.pools.iter().map(|it| cells![name(it), it.total, it.active, it.idle, it.waiting]),
    );
    let holders = status.pools.iter().flat_map(|pool| pool.holders.iter().map(move |holder| (pool, holder)));
    page.table(
        &["HOLDER", "POOL", "DEVICE", "BY", "FOR", "SCOPE"],
        holders.map(|(pool, it)| {
            let by = if it.bound { "current()" } else { "lease" };
            cells![it.owner, name(pool), it.device, by, text::millis(it.held_ms as f64), it.scope]
        }),
    );
    page.table(
        &["SCOPE", "ON", "SIZE", "HITS", "MISSES", "WAITED", "WAKES", "EVICTIONS"],
        status.scopes.iter().map(|it| {
            let v1::ResidencyCounts { hits, misses, wait_ms, wakes, evictions } =
                it.counts.unwrap_or_default();
            let place = format!("{}{}", it.residency, if it.pinned { " (pinned)" } else { "" });
            cells![
                it.name,
                place,
                Bytes(it.bytes),
                hits,
                misses,
                text::millis(wait_ms as f64),
                wakes,
                evictions
            ]
        }),
    );
    page.table(
        &["OPERATION", "FOR", "PROGRESS", "DIRECTORY"],
        status.operations.iter().map(|it| {
            let moving = it.progress.filter(|progress| progress.total_bytes > 0);
            let progress = moving.map(|it| format!("{} of {}", Bytes(it.done_bytes), Bytes(it.total_bytes)));
            cells![it.kind, text::millis(it.elapsed_ms as f64), progress.unwrap_or("-".into()), it.directory]
        }),
    );
    page
}
