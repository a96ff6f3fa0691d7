//! What a runtime's checkpoints, restores and suspensions share, and the steps that they have in common.

use std::cell::{Cell, OnceCell};
use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};

use super::history::History;
use super::locks::{LockTarget, OperationLock, OperationLocks, PATIENCE};
use super::options::Control;
use super::parked::Parked;
use super::schedule::Timer;
use super::states::States;
use super::stats::Counters;
use super::suspend::Suspension;
use super::termination::Final;
use super::{CheckpointResult, Checkpointable};
use crate::backend::Driver;
use crate::compute::Kernels;
use crate::error::{Result, ensure, err};
use crate::gate::{Cut, Gate, Paused, Reach, Touch};
use crate::memory::{Copier, Frozen, Loan, Memory, PinnedCache};
use crate::pool::Pools;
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
    pub(super) copier: Copier,
    pub(super) pinned_cache: PinnedCache,
    pub(super) sweeper: Sweeper,
    pub(super) states: States,
    pub(super) locks: OperationLocks,
    pub(super) suspension: Mutex<Option<Suspension>>,
    /// Stands in for the cut while memory is parked, so that it can be saved even from a poisoned device.
    pub(super) stillness: Mutex<()>,
    /// The timer that suspends an idle runtime.
    pub(super) idle: Mutex<Option<Arc<Timer>>>,
    /// Scopes that were left half overwritten.
    pub(super) torn: Mutex<Vec<(Arc<str>, Overwriter)>>,
    /// Held while a scope's state and buffers go, and while a checkpoint lists them.
    pub(super) membership: Mutex<()>,
    pub(super) observer: OnceLock<Observer>,
    pub counters: Counters,
    scopes: Mutex<HashMap<Arc<str>, Arc<ScopeState>>>,
    cut_timeout: Duration,
    closed: AtomicBool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Overwriter {
    Load,
    Restore,
}

/// What is known of one scope, from its first checkpoint or restore until it closes.
#[derive(Default)]
pub(super) struct ScopeState {
    pub prefix: Arc<str>,
    /// Used only under the scope's lock.
    pub history: Mutex<History>,
    pub timers: Mutex<Vec<Arc<Timer>>>,
    pub last: Mutex<Final>,
    /// When a buffer, state or scope inside it last began to go.
    pub shrunk: Mutex<Option<Instant>>,
    closed: AtomicBool,
}

impl ScopeState {
    pub fn check_open(&self) -> Result<()> {
        let what = if self.prefix.is_empty() { "runtime" } else { "scope" };
        ensure!(!self.closed.load(SeqCst), InvalidState, "the {what} is closed");
        Ok(())
    }

    pub fn is_shrinking(&self) -> bool {
        self.shrunk.lock().is_some_and(|at| at.elapsed() < SETTLING)
    }

    fn close(&self) {
        self.closed.store(true, SeqCst);
        std::mem::take(&mut *self.timers.lock()).iter().for_each(|timer| timer.stop());
    }
}

/// A scope held still.
pub(super) struct Quiesced<'a> {
    frozen: Vec<(Frozen, Loan)>,
    hold: HeldBy<'a>,
}

enum HeldBy<'a> {
    Cut { _cut: Cut },
    Parked { parked: Arc<Parked>, _stillness: MutexGuard<'a, ()> },
}

impl Quiesced<'_> {
    pub fn parked(&self) -> Option<&Arc<Parked>> {
        match &self.hold {
            HeldBy::Parked { parked, .. } => Some(parked),
            HeldBy::Cut { .. } => None,
        }
    }

    /// Waits for the devices' work, that of other libraries too.
    pub fn drain(&self, engine: &Engine) -> Result<()> {
        if self.parked().is_some() { Ok(()) } else { engine.drain() }
    }

    /// Keeps named buffers' memory as it is even if they are closed, which the cut does not prevent. An
    /// allocation that runs short meanwhile waits, so no callback may run until [`Quiesced::thaw`].
    pub fn freeze(&mut self, engine: &Engine) {
        self.frozen = engine.memory.open_heaps().map(|heap| (heap.freeze(), heap.lend(0))).collect();
    }

    pub fn thaw(&mut self) {
        self.frozen.clear();
    }
}

impl Engine {
    pub fn new(
        memory: Arc<Memory>,
        pools: Arc<Pools>,
        kernels: Arc<Kernels>,
        cut_timeout: Option<Duration>,
    ) -> Arc<Engine> {
        Arc::new(Engine {
            copier: Copier::new(memory.clone()),
            memory,
            pools,
            kernels,
            pinned_cache: PinnedCache::default(),
            sweeper: Sweeper::default(),
            states: States::default(),
            locks: OperationLocks::default(),
            suspension: Mutex::default(),
            stillness: Mutex::default(),
            idle: Mutex::default(),
            torn: Mutex::default(),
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
        let new =
            |prefix: &Arc<str>| Arc::new(ScopeState { prefix: prefix.clone(), ..ScopeState::default() });
        Ok(scopes.entry(prefix.into()).or_insert_with_key(new).clone())
    }

    pub(super) fn scopes_under(&self, prefix: &str) -> Vec<Arc<ScopeState>> {
        self.scopes.lock().values().filter(|scope| scope.prefix.starts_with(prefix)).cloned().collect()
    }

    pub(super) fn timeout(&self, control: &Control) -> Duration {
        control.timeout.unwrap_or(self.cut_timeout)
    }

    /// The first step of an operation that needs a cut. Until it returns, the caller's leases hold up nobody's cut.
    pub(super) fn arrive(&self) -> Result<Option<Paused>> {
        self.gate().check_may_cut()?;
        Ok(self.gate().pause_holder())
    }

    /// The caller's leases are paused only if it has to wait, since whoever is ahead may be waiting for them.
    pub(super) fn lock(&self, scope: &ScopeState, control: &Control) -> Result<OperationLock> {
        self.gate().check_may_cut()?;
        let (has_waited, paused) = (Cell::new(false), OnceCell::new());
        let give_up = || {
            if has_waited.replace(true) {
                paused.get_or_init(|| self.gate().pause_holder());
            }
            scope.check_open().and_then(|()| control.check_waiting())
        };
        self.locks.take(LockTarget::Scope(scope.prefix.clone()), &give_up)
    }

    /// A lock during which the devices can be used. Like any caller, waits for a suspension to end.
    pub(super) fn lock_awake(&self, scope: &ScopeState, control: &Control) -> Result<OperationLock> {
        let (started, timeout) = (Instant::now(), self.timeout(control));
        loop {
            self.driver().poison().check_all()?;
            let lock = self.lock(scope, control)?;
            if !self.gate().is_suspended() {
                return Ok(lock);
            }
            drop(lock);
            self.gate().demand();
            ensure!(
                started.elapsed() < timeout,
                Checkpoint,
                "the runtime is suspended, and was not resumed within {timeout:?}; resume it first"
            );
            std::thread::sleep(PATIENCE);
        }
    }

    /// Holds a scope still, under its lock.
    pub(super) fn hold(&self, scope: &ScopeState, control: &Control) -> Result<Quiesced<'_>> {
        let give_up = || scope.check_open().and_then(|()| control.check_waiting());
        let parked = || self.suspension.lock().as_ref().and_then(|suspension| suspension.parked.clone());
        // Under a lock, memory can come back but cannot be parked.
        while parked().is_some() {
            give_up()?;
            if let Some(stillness) = self.stillness.try_lock_for(PATIENCE)
                && let Some(parked) = parked()
            {
                return Ok(Quiesced {
                    frozen: Vec::new(),
                    hold: HeldBy::Parked { parked, _stillness: stillness },
                });
            }
        }
        let cut = self.gate().cut(Reach::Scope(scope.prefix.clone()), self.timeout(control), &give_up)?;
        Ok(Quiesced { frozen: Vec::new(), hold: HeldBy::Cut { _cut: cut } })
    }

    pub(super) fn drain(&self) -> Result<()> {
        self.memory.open_heaps().try_for_each(|heap| self.driver().synchronize_device(heap.index))
    }

    /// Refuses to save what a failed restore or load left half overwritten.
    pub(super) fn check_whole(&self, prefix: &str) -> Result<()> {
        let torn = self.torn.lock();
        match torn.iter().find(|(scope, _)| scope.starts_with(prefix) || prefix.starts_with(&**scope)) {
            None => Ok(()),
            Some((scope, by)) => {
                let what = if *by == Overwriter::Load { "load" } else { "restore" };
                Err(err!(
                    Checkpoint,
                    "a {what} into scope {:?} failed after it had begun to overwrite, so its state may be a \
                     mixture; nothing is saved until a {what} succeeds",
                    scope.trim_end_matches('/')
                ))
            }
        }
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
            self.pinned_cache.release();
            self.memory.sweep();
            return Ok(());
        }
        let _pass = self.gate().enter(heap.index, Touch::Driver)?;
        heap.open()?;
        self.pinned_cache.take(heap, bytes).map(drop)
    }

    /// Ends the checkpoints of a scope and of those under it. It comes before their buffers are closed, so that
    /// what is left of them is never saved. For any but the root, [`Engine::before_removal`] comes first.
    pub fn close_scope(&self, prefix: &str) {
        if prefix.is_empty() {
            self.await_finals(prefix);
        }
        let mut scopes = self.scopes.lock();
        self.closed.fetch_or(prefix.is_empty(), SeqCst);
        let closing: Vec<_> = scopes.extract_if(|scope, _| scope.starts_with(prefix)).collect();
        drop(scopes);
        closing.iter().for_each(|(_, scope)| scope.close());
        if prefix.is_empty() {
            drop(self.states.forget_under(prefix));
            self.idle.lock().take().inspect(|timer| timer.stop());
        }
    }

    /// Takes a closed scope's state and buffers away, so that an outer checkpoint holds both or neither.
    pub fn empty_scope(&self, prefix: &str) {
        let membership = self.membership.lock();
        let states = self.states.forget_under(prefix);
        self.memory.shared.names.close_under(prefix);
        self.torn.lock().retain(|(scope, _)| !scope.starts_with(prefix));
        drop(membership);
        drop(states);
    }

    /// After the root scope and the gate have closed: waits for what is being written, and says whether the
    /// driver can still be called.
    pub fn finish(&self) -> bool {
        let _lock = self.locks.take(LockTarget::Everything, &|| Ok(()));
        self.sweeper.wait();
        let released = self.suspension.lock().take().is_some_and(|suspension| suspension.released);
        self.pinned_cache.release();
        // Other libraries in the process would otherwise be locked out of CUDA for good.
        let reclaimed = || self.driver().reclaim_process(&vec![0; self.memory.devices.len()]);
        !released
            || reclaimed().inspect_err(|why| log::warn!("closing with the GPUs given up: {why}")).is_ok()
    }
}
