//! The named buffers of a runtime. A scope is a prefix of their names.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};

use parking_lot::{Mutex, MutexGuard};

use super::ordering::Kept;
use super::{Buffer, Exposure, Loan, Region, Shared};
use crate::error::{Result, ensure, err};
use crate::prefix::{ByPrefix, PrefixMap};
use crate::stream::Marks;

type Watcher = Box<dyn Fn(&str) + Send + Sync>;

#[derive(Default)]
pub(crate) struct Names {
    state: Mutex<State>,
    version: AtomicU64,
    creating: Mutex<()>,
    watcher: OnceLock<Watcher>,
}

#[derive(Default)]
struct State {
    buffers: PrefixMap<Buffer>,
    /// The regions of the evictable scopes that are open. None is inside another.
    regions: PrefixMap<Arc<Region>>,
    /// The scopes that have promised to leave no undeclared work running.
    undrained: PrefixMap<()>,
    /// The bytes in each scope's raw blocks.
    raw_bytes: PrefixMap<Arc<AtomicU64>>,
    /// For each frozen scope, the buffers that have been closed since it froze.
    frozen: PrefixMap<Vec<(Kept, Loan)>>,
}

/// Keeps the memory of a scope's buffers as it is, even if they are closed, until dropped. An allocation that runs
/// short meanwhile waits for that.
pub(crate) struct Frozen {
    shared: Arc<Shared>,
    prefix: Arc<str>,
}

impl Frozen {
    pub fn new(shared: &Arc<Shared>, prefix: &Arc<str>) -> Frozen {
        shared.names.state.lock().frozen.insert(prefix.clone(), Vec::new());
        Frozen { shared: shared.clone(), prefix: prefix.clone() }
    }
}

impl Drop for Frozen {
    fn drop(&mut self) {
        let closed = self.shared.names.state.lock().frozen.remove(&self.prefix);
        drop(closed);
    }
}

impl State {
    /// Called as a buffer loses its name.
    fn keep_if_frozen(&mut self, name: &str, buffer: &Buffer) {
        let prefix = self.frozen.above(name).next().map(|(prefix, _)| prefix.clone());
        if let Some(closed) = prefix.and_then(|prefix| self.frozen.get_mut(&prefix)) {
            closed.push((Kept::new(buffer), buffer.heap().loan(0)));
        }
    }

    fn region_of(&self, name: &str) -> Option<&Arc<Region>> {
        self.regions.above(name).next().map(|(_, region)| region)
    }
}

impl Names {
    /// Held from finding a name free to inserting it, so that racing creators allocate once.
    pub fn creating(&self) -> MutexGuard<'_, ()> {
        self.creating.lock()
    }

    pub fn get(&self, name: &str) -> Option<Buffer> {
        self.state.lock().buffers.get(name).cloned()
    }

    /// The buffers whose names start with `prefix`, in name order.
    pub fn under(&self, prefix: &str) -> Vec<Buffer> {
        self.state.lock().buffers.under(prefix).map(|(_, buffer)| buffer.clone()).collect()
    }

    pub fn first_under(&self, prefix: &str) -> Option<Buffer> {
        self.state.lock().buffers.under(prefix).next().map(|(_, buffer)| buffer.clone())
    }

    pub fn bytes_under(&self, prefix: &str) -> u64 {
        let state = self.state.lock();
        let raw = state.raw_bytes.under(prefix).map(|(_, bytes)| bytes.load(SeqCst));
        state.buffers.under(prefix).map(|(_, buffer)| buffer.size_bytes()).chain(raw).sum()
    }

    /// Where a scope's raw blocks are counted, until it closes.
    pub fn raw_bytes_of(&self, prefix: &Arc<str>) -> Arc<AtomicU64> {
        self.state.lock().raw_bytes.entry(prefix.clone()).or_default().clone()
    }

    /// The end of the work that writes a scope's buffers, and with `reads` of the work that reads them. `None` if
    /// an address has escaped, so that only draining the devices can tell.
    pub fn pending_work(&self, prefix: &str, reads: bool) -> Option<Marks> {
        let mut marks = Marks::default();
        for (_, buffer) in self.state.lock().buffers.under(prefix) {
            if buffer.exposure() == Exposure::Unordered {
                return None;
            }
            buffer.tracker().add_pending(&mut marks, reads);
        }
        Some(marks)
    }

    /// Records the options of a scope that is being opened. It has a `new_region` if it is evictable, and `drains` is
    /// its `drain_device`.
    pub fn declare(
        &self,
        prefix: &Arc<str>,
        new_region: Option<&dyn Fn() -> Arc<Region>>,
        drains: bool,
    ) -> Result<()> {
        let (mut state, name) = (self.state.lock(), &prefix[..prefix.len() - 1]);
        if new_region.is_some() {
            if let Some((_, other)) = state.regions.related(prefix).next() {
                return Err(err!(
                    InvalidArgument,
                    "scope {name:?} cannot be evictable, because {:?} is, and one cannot be inside another",
                    other.name()
                ));
            }
            ensure!(
                state.buffers.under(prefix).next().is_none(),
                InvalidArgument,
                "scope {name:?} cannot be evictable, because it has buffers already. Open it as evictable before \
                 anything is allocated, loaded or restored there"
            );
        }
        state.regions.extend(new_region.map(|new| (prefix.clone(), new())));
        if !drains {
            state.undrained.insert(prefix.clone(), ());
        }
        Ok(())
    }

    /// What handing out the address of this buffer means.
    pub(super) fn exposure_of(&self, name: &str) -> Exposure {
        if self.state.lock().undrained.above(name).next().is_some() {
            Exposure::Ordered
        } else {
            Exposure::Unordered
        }
    }

    pub fn has_regions(&self) -> bool {
        !self.state.lock().regions.is_empty()
    }

    /// The region that a buffer or scope of this full name is in.
    pub fn region_of(&self, name: &str) -> Option<Arc<Region>> {
        self.state.lock().region_of(name).cloned()
    }

    /// The regions around and inside a scope.
    pub fn regions(&self, prefix: &str) -> Vec<Arc<Region>> {
        self.state.lock().regions.related(prefix).map(|(_, region)| region.clone()).collect()
    }

    /// Changes whenever a name comes or goes, and before a closed buffer's memory is freed.
    pub fn version(&self) -> u64 {
        self.version.load(SeqCst)
    }

    /// Registers all of these named buffers, or none if a name is taken.
    pub fn insert(&self, new: &[Buffer]) -> Result<()> {
        let name =
            |buffer: &Buffer| buffer.shared_name().cloned().expect("only named buffers are registered");
        let mut state = self.state.lock();
        for buffer in new {
            if let Some(taken) = state.buffers.get(&name(buffer)) {
                return Err(Self::taken(taken));
            }
            let id = |region: &Arc<Region>| region.id;
            ensure!(
                state.region_of(&name(buffer)).map(id) == buffer.region().map(id),
                InvalidState,
                "the scope of {buffer} was closed, or opened as evictable, while the buffer was being made"
            );
        }
        state.buffers.extend(new.iter().map(|buffer| (name(buffer), buffer.clone())));
        self.version.fetch_add(1, SeqCst);
        Ok(())
    }

    pub fn taken(existing: &Buffer) -> crate::Error {
        err!(InvalidArgument, "the name is taken: {existing} already exists on device {}", existing.device())
    }

    /// Sets who is told, with no lock held, before a name is closed. It may wait. Only the first counts.
    pub fn watch(&self, watcher: impl Fn(&str) + Send + Sync + 'static) {
        self.watcher.get_or_init(|| Box::new(watcher));
    }

    pub(super) fn close(&self, name: &str, buffer: &Buffer) {
        if let Some(watcher) = self.watcher.get().filter(|_| !buffer.is_closed()) {
            watcher(name);
        }
        self.discard(buffer);
    }

    /// Closes a named buffer that the application was never given, so the watcher is not told.
    pub fn discard(&self, buffer: &Buffer) {
        let name = buffer.name().unwrap_or_default();
        let mut state = self.state.lock();
        if state.buffers.get(name).is_some_and(|current| current.shares_memory_with(buffer)) {
            state.buffers.remove(name);
            state.keep_if_frozen(name, buffer);
            self.version.fetch_add(1, SeqCst);
        }
        drop(state);
        buffer.close_memory();
    }

    /// Closes every buffer under `prefix`. The names go in one step, so that a checkpoint of an outer scope holds all
    /// of them or none. An evictable scope's buffers stay open until its last lease ends.
    pub fn close_under(&self, prefix: &str) {
        let mut state = self.state.lock();
        let (mut buffers, regions) = (state.buffers.remove_under(prefix), state.regions.remove_under(prefix));
        state.undrained.remove_under(prefix);
        state.raw_bytes.remove_under(prefix);
        buffers.iter().for_each(|(name, buffer)| state.keep_if_frozen(name, buffer));
        self.version.fetch_add(1, SeqCst);
        drop(state);
        for (prefix, region) in regions {
            region.close(buffers.remove_under(&prefix).into_values().collect());
        }
        buffers.values().for_each(Buffer::close_memory);
    }
}
