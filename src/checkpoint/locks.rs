//! The order of whole operations, most of whose time is spent outside the cut.
//!
//! A scope has one checkpoint, restore, load or export at a time. Suspending waits for all of them, so the
//! holder of a scope's lock may call the driver without a pass unless the runtime was suspended already.
//! Resuming waits for none of them.

use std::cell::OnceCell;
use std::sync::Arc;
use std::time::Instant;

use super::engine::{Engine, ScopeState};
use super::options::OperationControl;
use crate::error::{Error, Result, err};
use crate::gate::{ScopeLock, time_left};

pub(super) enum LockTarget<'a> {
    Scope(&'a str),
    Resume,
    Everything,
}

impl LockTarget<'_> {
    /// The locks nest as prefixes do. Only `Everything` is to wait for others, so each scope's name is flattened to one
    /// level.
    fn key(&self) -> Arc<str> {
        match self {
            LockTarget::Scope(prefix) => format!("{}/", prefix.replace('/', "|")).into(),
            LockTarget::Resume => "resume/".into(),
            LockTarget::Everything => "".into(),
        }
    }
}

impl Engine {
    pub(super) fn take_lock(
        &self,
        target: LockTarget<'_>,
        control: &OperationControl,
        give_up: &dyn Fn(bool) -> Result<()>,
    ) -> Result<ScopeLock> {
        let lock = control.waiting(|deadline| self.locks.take(target.key(), deadline, give_up))?;
        lock.ok_or_else(|| {
            self.too_late(control, "an earlier checkpoint, restore, load, export or suspend to finish")
        })
    }

    pub(super) fn too_late(&self, control: &OperationControl, what: &str) -> Error {
        err!(Checkpoint, "gave up after {:?} waiting for {what}. Nothing has changed", self.timeout(control))
    }

    /// The caller's leases are paused only if it has to wait, since whoever is ahead may be waiting for them.
    pub(super) fn lock(&self, scope: &ScopeState, control: &OperationControl) -> Result<ScopeLock> {
        self.gate().check_may_cut()?;
        let paused = OnceCell::new();
        self.take_lock(LockTarget::Scope(&scope.prefix), control, &|waits| {
            if waits {
                paused.get_or_init(|| self.gate().pause_holder());
            }
            scope.check_open().and_then(|()| control.check_waiting())
        })
    }

    /// A lock under which the devices can be used. Like any caller, waits for a suspension to end.
    pub(super) fn lock_awake(&self, scope: &ScopeState, control: &OperationControl) -> Result<ScopeLock> {
        let (gate, timeout) = (self.gate(), self.timeout(control));
        let usual = Instant::now().checked_add(timeout);
        loop {
            gate.poison().check_all()?;
            let (lock, seen) = (self.lock(scope, control)?, gate.changes().seen());
            if !gate.is_suspended() {
                return Ok(lock);
            }
            drop(lock);
            gate.demand();
            let waited = control.waiting(|deadline| {
                time_left(deadline.or(usual)).map(|left| gate.changes().wait(seen, left))
            });
            waited.ok_or_else(|| {
                err!(
                    Checkpoint,
                    "the runtime is suspended, and was not resumed within {timeout:?}; resume it first"
                )
            })?;
        }
    }
}
