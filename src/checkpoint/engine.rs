//! What a runtime's checkpoints, restores and suspensions share, and the steps that they have in common.

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::history::History;
use super::locks::LockTarget;
use super::options::OperationControl;
use super::schedule::Periodic;
use super::states::{Registered, States};
use super::stats::{Counters, Failures};
use super::suspend::Suspension;
use super::termination::FinalCheckpoint;
use super::timetable::Timetable;
use super::{CheckpointResult, Checkpointable, PendingCheckpoint};
use crate::backend::Driver;
use crate::compute::Kernels;
use crate::error::{Result, ensure, err};
use crate::gate::{Gate, Paused, ScopeLocks, Touch};
use crate::memory::{Memory, Pager, TornScopes};
use crate::pool::Pools;
use crate::prefix::{ByPrefix, PrefixMap};
use crate::residency::RegionPager;
use crate::store::manifest::Id;
use crate::store::safetensors::Metadata;
use crate::store::sweep::Sweeper;

/// How long a cut waits for open leases, unless told otherwise.
const CUT_TIMEOUT: Duration = Duration::from_secs(30);

/// For this long after a buffer or state has gone, the program may be on its way to closing the rest.
const SETTLING: Duration = Duration::from_secs(1);

type Observer = Box<dyn Fn(&CheckpointResult) + Send + Sync>;

pub(crate) struct Engine {
    pub(super) memory: Arc<Memory>,
    pub(super) pools: Arc<Pools>,
    pub(super) kernels: Arc<Kernels>,
    pub(super) pager: Arc<RegionPager>,
    pub(super) timetable: Timetable,
    pub(super) sweeper: Sweeper,
    pub(super) states: States,
    pub(super) locks: ScopeLocks,
    pub(super) suspension: Mutex<Option<Suspension>>,
    /// Takes the place of the cut while memory is parked: it keeps a resume from starting during a save. Unlike a cut,
    /// it can be had when a device is poisoned.
    pub(super) parked_lock: Mutex<()>,
    /// Dropping the sender ends the thread that suspends an idle runtime.
    pub(super) idle_watch: Mutex<Option<crossbeam_channel::Sender<()>>>,
    /// The asynchronous checkpoints that may not have ended, and their directories.
    pub(super) writes: Mutex<Vec<(PendingCheckpoint, PathBuf)>>,
    /// Held while a scope's state and buffers go, and while a checkpoint lists them.
    pub(super) membership: Mutex<()>,
    pub(super) observer: OnceLock<Observer>,
    pub counters: Counters,
    pub(super) scopes: Mutex<PrefixMap<Arc<ScopeState>>>,
    cut_timeout: Duration,
    closed: AtomicBool,
}

/// What is known of one scope, from its first checkpoint or restore until it closes.
#[derive(Default)]
pub(super) struct ScopeState {
    pub prefix: Arc<str>,
    /// Its identity as a writer.
    pub id: Id,
    /// What the models that were loaded into it said of themselves.
    pub metadata: Mutex<Metadata>,
    /// Used only under the scope's lock.
    pub history: Mutex<History>,
    pub timers: Mutex<Vec<Arc<Periodic>>>,
    pub final_checkpoint: Mutex<FinalCheckpoint>,
    /// The failures of its asynchronous checkpoints. Health reports them, since nobody has to look at the futures.
    pub failures: Failures,
    /// When a buffer, state or scope inside it last began to go.
    pub shrunk: Mutex<Option<Instant>>,
    closed: AtomicBool,
}

impl ScopeState {
    pub fn check_open(&self) -> Result<()> {
        match self.prefix.strip_suffix('/') {
            _ if !self.closed.load(SeqCst) => Ok(()),
            Some(name) => Err(err!(InvalidState, "the scope is closed: {name:?}")),
            None => Err(err!(InvalidState, "the runtime is closed")),
        }
    }

    pub fn is_shrinking(&self) -> bool {
        self.shrunk.lock().is_some_and(|at| at.elapsed() < SETTLING)
    }

    fn close(&self) {
        self.closed.store(true, SeqCst);
        std::mem::take(&mut *self.timers.lock()).iter().for_each(|timer| timer.stop());
    }
}

impl Engine {
    pub fn new(
        memory: Arc<Memory>,
        pools: Arc<Pools>,
        kernels: Arc<Kernels>,
        pager: Arc<RegionPager>,
        cut_timeout: Option<Duration>,
    ) -> Arc<Engine> {
        Arc::new(Engine {
            memory,
            pools,
            kernels,
            pager,
            timetable: Timetable::default(),
            sweeper: Sweeper::default(),
            states: States::default(),
            locks: ScopeLocks::default(),
            suspension: Mutex::default(),
            parked_lock: Mutex::default(),
            idle_watch: Mutex::default(),
            writes: Mutex::default(),
            membership: Mutex::default(),
            observer: OnceLock::new(),
            counters: Counters::default(),
            scopes: Mutex::default(),
            cut_timeout: cut_timeout.unwrap_or(CUT_TIMEOUT),
            closed: AtomicBool::new(false),
        })
    }

    pub(super) fn gate(&self) -> &Arc<Gate> {
        &self.memory.shared.gate
    }

    pub(super) fn driver(&self) -> &dyn Driver {
        &*self.memory.shared.driver
    }

    pub(super) fn check_open(&self) -> Result<()> {
        ensure!(!self.closed.load(SeqCst), InvalidState, "the runtime is closed");
        Ok(())
    }

    pub(super) fn scope(&self, prefix: &str) -> Result<Arc<ScopeState>> {
        let mut scopes = self.scopes.lock();
        self.check_open()?;
        let new = |prefix: &Arc<str>| {
            Arc::new(ScopeState { prefix: prefix.clone(), id: rand::random(), ..ScopeState::default() })
        };
        Ok(scopes.entry(prefix.into()).or_insert_with_key(new).clone())
    }

    pub(super) fn scopes_under(&self, prefix: &str) -> Vec<Arc<ScopeState>> {
        self.scopes.lock().under(prefix).map(|(_, scope)| scope.clone()).collect()
    }

    pub(super) fn timeout(&self, control: &OperationControl) -> Duration {
        control.timeout.unwrap_or(self.cut_timeout)
    }

    /// The first step of an operation that needs a cut. While the result lives, no cut waits for the caller's own
    /// leases.
    pub(super) fn arrive(&self) -> Result<Option<Paused>> {
        self.gate().check_may_cut()?;
        Ok(self.gate().pause_holder())
    }

    pub fn torn(&self) -> &TornScopes {
        &self.memory.shared.torn
    }

    /// Sets who hears of each commit. It must not block.
    #[cfg(feature = "jvm")]
    pub fn observe(&self, observer: impl Fn(&CheckpointResult) + Send + Sync + 'static) {
        let _ = self.observer.set(Box::new(observer));
    }

    pub fn register(&self, name: &str, owner: Arc<dyn Checkpointable>) -> Result<()> {
        self.check_open()?;
        self.states.register(name, owner)
    }

    pub fn unregister(&self, name: &str) -> bool {
        if self.states.contains(name) {
            self.before_removal(name);
        }
        self.states.unregister(name)
    }

    /// Has at least `bytes` of pinned memory ready, or with 0 gives up what is.
    pub fn reserve_pinned(&self, bytes: u64) -> Result<()> {
        let heap = self.memory.open_heaps().next().unwrap_or(self.memory.devices[0].heap());
        if bytes == 0 {
            heap.shared.pinned_cache.release();
            self.memory.sweep();
            return Ok(());
        }
        let _pass = self.gate().enter(heap.index, Touch::Driver)?;
        heap.open()?;
        if heap.shared.pinned_cache.ready_bytes() < bytes && !heap.shared.host.has_room(bytes) {
            self.pager.make_host_room(bytes);
        }
        heap.shared.pinned_cache.take(heap, bytes).map(drop)
    }

    /// Ends the checkpoints of a scope and of those under it. It comes before their buffers are closed, so that
    /// what is left of them is never saved. For any but the root, [`Engine::before_removal`] comes first.
    pub fn close_scope(&self, prefix: &str) {
        if prefix.is_empty() {
            self.await_finals(prefix);
        }
        let mut scopes = self.scopes.lock();
        self.closed.fetch_or(prefix.is_empty(), SeqCst);
        let closing = scopes.remove_under(prefix);
        drop(scopes);
        closing.values().for_each(|scope| scope.close());
        if prefix.is_empty() {
            drop(self.states.forget_under(prefix));
            *self.idle_watch.lock() = None;
        }
    }

    /// Takes a closed scope's state and buffers away, so that an outer checkpoint holds both or neither.
    /// Dropping the result may run the application's code.
    pub fn empty_scope(&self, prefix: &str) -> Registered {
        let _membership = self.membership.lock();
        let states = self.states.forget_under(prefix);
        self.memory.shared.names.close_under(prefix);
        self.torn().clear_under(prefix);
        states
    }

    /// After the root scope and the gate have closed: waits for what is being written, and says whether the
    /// driver can still be called.
    pub fn finish(&self) -> bool {
        let _lock = self.take_lock(LockTarget::Everything, &OperationControl::default(), &|_| Ok(()));
        self.pager.close();
        self.sweeper.wait();
        let released = self.suspension.lock().take().is_some_and(|suspension| suspension.released);
        // Other libraries in the process would otherwise be locked out of CUDA for good.
        let reclaimed = || self.driver().reclaim_process(&vec![0; self.memory.devices.len()]);
        !released
            || reclaimed().inspect_err(|why| log::warn!("closing with the GPUs given up: {why}")).is_ok()
    }
}
