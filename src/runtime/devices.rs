//! A runtime's devices taken together: its coordinator, and peer access.

use std::sync::Arc;

use super::values::{self, Parsed};
use super::{Core, Runtime, Scope};
use crate::coordinator::{Coordinator, SpawnWorker, Task};
use crate::error::Result;
use crate::memory::PeerAccess;
use crate::pool::Pool;

impl Runtime {
    /// The runtime's one coordinator, which runs tasks and matrix products over all its devices.
    pub fn coordinator(&self) -> Result<Coordinator> {
        self.core()
            .coordinator(|| self.pool(Coordinator::pool_options()).map(Arc::new), Coordinator::threads())
    }

    /// Whether work on `from` can address this runtime's buffers on `to`. Changes nothing and opens no device.
    pub fn peer_access(&self, from: usize, to: usize) -> Result<PeerAccess> {
        self.core().memory.peer_access(from, to)
    }

    /// Whether some library has let the CUDA context of `from` reach what `cudaMalloc` gives on `to`. That
    /// has no bearing on this runtime's buffers. Changes no access.
    pub fn context_peer_access(&self, from: usize, to: usize) -> Result<PeerAccess> {
        self.core().memory.context_peer_access(from, to)
    }

    /// Lets work on `from` address this runtime's buffers on `to`, present and future, but not the reverse.
    /// Does nothing if it can already.
    pub fn enable_peer_access(&self, from: usize, to: usize) -> Result<()> {
        self.core().memory.enable_peer_access(from, to)
    }

    /// Withdraws that access, once the work already on `from` has finished. Does nothing if there is none.
    pub fn disable_peer_access(&self, from: usize, to: usize) -> Result<()> {
        self.core().memory.disable_peer_access(from, to)
    }
}

impl Core {
    /// The coordinator, made from these parts if there is none yet.
    pub fn coordinator(
        &self,
        pool: impl FnOnce() -> Result<Arc<Pool>>,
        spawn_worker: SpawnWorker,
    ) -> Result<Coordinator> {
        self.gate.check_not_closed()?;
        let mut slot = self.coordinator.lock();
        match &*slot {
            Some(coordinator) => Ok(coordinator.clone()),
            None => Ok(slot.insert(Coordinator::new(self.memory.clone(), pool()?, spawn_worker)).clone()),
        }
    }

    pub(super) fn tick_coordinator(&self) {
        let coordinator = self.coordinator.lock().clone();
        coordinator.iter().for_each(|coordinator| coordinator.scheduler().review());
    }
}

impl<T> Task<T> {
    /// Promises that the task writes no named buffer outside `scope`, so that other scopes' checkpoints
    /// neither wait for it nor hold it. A call that breaks the promise is refused. An evictable scope is on its
    /// device while the task runs, and that device is the default.
    pub fn scope(mut self, scope: &Scope) -> Self {
        self.terms.scopes = Some(scope.set().clone());
        self
    }
}

/// `0>1` is a path one way and `0-1` both ways.
pub(super) fn topology(text: &str) -> Parsed<Vec<(usize, usize)>> {
    if text.eq_ignore_ascii_case("none") {
        return Ok(Vec::new());
    }
    let paths = |item: &str| {
        let (from, to) = item.split_once("->").or_else(|| item.split_once(['>', '-'])).ok_or("")?;
        let (from, to) = (values::number(from)?, values::number(to)?);
        Ok(if item.contains('>') { vec![(from, to)] } else { vec![(from, to), (to, from)] })
    };
    let paths =
        values::list(text, paths).map_err(|_| "none, or pairs such as 0-1,1>2 (both ways, one way)")?;
    Ok(paths.concat())
}
