//! Hands tasks to workers, each with a lease.
//!
//! A worker loops over [`Scheduler::next`], the body, [`Scheduler::end`] and [`Scheduler::finish`], and then
//! completes the task's future. Waking a thread costs more than all the rest, so one is woken only if no other
//! is already looking, and a worker that finishes a task wakes nobody: it is about to look itself. If the
//! future's callbacks detain it, the next [`Scheduler::review`] sends another.
//!
//! A task that has a slot may still be refused its lease. That is the business of [`leasing`].

mod leasing;

use std::cmp::Reverse;
use std::collections::{HashMap, VecDeque};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};

use self::leasing::{HeldGroup, HeldTasks};
use super::graph::{Graph, Lineage, Node, TaskTerms};
use super::placement::{Load, Rank, ReadyQueues};
use super::task::Job;
use crate::context::Reading;
use crate::error::{Error, Result};
use crate::gate::{Caller, Gate, Holding, LeaseSource};
use crate::memory::no_such_device;
use crate::pool::{Pool, Token};

/// How long a worker with nothing to do stays awake, and then how long it stays at all.
const SPIN: Duration = Duration::from_micros(50);
const LINGER: Duration = Duration::from_secs(1);

/// Starts a worker, or has one started. Must not block.
pub(crate) type SpawnWorker = Box<dyn Fn(Arc<Scheduler>) + Send + Sync>;

pub(crate) struct Scheduler {
    pub(super) pool: Arc<Pool>,
    this: Weak<Scheduler>,
    gate: Arc<Gate>,
    spawn_worker: SpawnWorker,
    holder: Arc<str>,
    born: Instant,
    state: Mutex<State>,
    /// Changes when there is work for a worker that is spinning.
    nudges: AtomicU64,
    work_arrived: Condvar,
}

struct State {
    graph: Graph,
    placement: ReadyQueues,
    /// Tasks that will not run, each with its error, or with none if a dependency failed.
    skipped: VecDeque<(u64, Option<Error>)>,
    /// Ready tasks that the gate holds, or whose scope is not on the device.
    held: HashMap<HeldGroup, HeldTasks>,
    /// The task that each worker is running.
    running: HashMap<u64, u64>,
    /// For each worker, the lineage of what it submits: from its task's body, or from that task's future's callbacks.
    lineages: HashMap<u64, Lineage>,
    spinning: usize,
    /// A worker has been woken or spawned, and has not come yet. There is one such at a time.
    worker_requested: bool,
    closed: Option<Error>,
}

/// How far a worker with nothing to do has got towards ending.
#[derive(PartialEq)]
enum Idle {
    Fresh,
    Spun,
    TimedOut,
}

/// What a worker is to do about a task. Either way it then calls [`Scheduler::finish`].
pub(crate) enum TaskStep {
    /// Run the body under this lease, and [`Scheduler::end`] that.
    Run(Token),
    /// Fail it with this error, or with none because a dependency failed.
    Skip(Option<Error>),
}

pub(crate) struct Assignment {
    pub id: u64,
    pub step: TaskStep,
    pub(super) job: Option<Arc<dyn Job>>,
}

impl Scheduler {
    pub(super) fn new(gate: Arc<Gate>, pool: Arc<Pool>, spawn_worker: SpawnWorker) -> Arc<Scheduler> {
        let state = State {
            graph: Graph::default(),
            placement: ReadyQueues::new(pool.inner().devices().len()),
            skipped: VecDeque::new(),
            held: HashMap::new(),
            running: HashMap::new(),
            lineages: HashMap::new(),
            spinning: 0,
            worker_requested: false,
            closed: None,
        };
        let scheduler = Arc::new_cyclic(|this| Scheduler {
            pool,
            this: this.clone(),
            gate,
            spawn_worker,
            holder: "a coordinator task".into(),
            born: Instant::now(),
            state: Mutex::new(state),
            nudges: AtomicU64::new(0),
            work_arrived: Condvar::new(),
        });
        scheduler.gate.add_lease_source(Arc::downgrade(&scheduler) as Weak<_>);
        scheduler
    }

    pub(super) fn check(&self, terms: &TaskTerms) -> Result<()> {
        self.gate.check_not_closed()?;
        self.check_may_submit()?;
        let count = self.pool.inner().devices().len();
        terms
            .device
            .filter(|&device| device >= count)
            .map_or(Ok(()), |device| Err(no_such_device(device, count)))
    }

    /// Adds a task behind the unfinished ones in `after`, or to be skipped if `after` is `None`.
    ///
    /// Returns false, and adds nothing, if one of them has finished meanwhile. Its handle then says how.
    pub fn submit(
        &self,
        id: u64,
        terms: TaskTerms,
        after: Option<&[u64]>,
        job: Option<Arc<dyn Job>>,
    ) -> Result<bool> {
        self.check(&terms)?;
        let (sponsor, awaited) = (Caller::current().id, after.unwrap_or_default());
        let mut state = self.state.lock();
        state.closed.clone().map_or(Ok(()), Err)?;
        if !awaited.iter().all(|id| state.graph.nodes.contains_key(id)) {
            return Ok(false);
        }
        let parent = state.running.get(&sponsor).copied();
        let depth = parent.map_or(0, |parent| state.adopt(parent));
        let lineage = state.lineage(sponsor);
        state.graph.insert(
            id,
            Node { terms, job, sponsor, lineage, parent, depth, ..Node::default() },
            awaited,
        );
        match after {
            None => state.skipped.push_back((id, None)),
            Some([]) => self.make_ready(&mut state, id),
            // Nothing new can start: this task has to wait, and it has no parent to lend a slot.
            Some(_) if parent.is_none() => return Ok(true),
            Some(_) => {}
        }
        self.dispatch(state);
        Ok(true)
    }

    fn make_ready(&self, state: &mut State, id: u64) {
        let node = state.graph.node(id);
        let device = node.terms.device.or_else(|| node.terms.scopes.as_ref()?.home());
        let rank = Rank { depth: node.depth, priority: node.terms.priority, id: Reverse(id) };
        if let Err(error) = state.placement.place(rank, device, self.gate.poison()) {
            state.skipped.push_back((id, Some(error)));
        }
    }

    /// Gets a worker, if there is work and none is on its way.
    fn dispatch(&self, mut state: MutexGuard<'_, State>) {
        if state.skipped.is_empty() && !state.placement.can_start(self.gate.poison()) {
            return;
        }
        if state.spinning > 0 {
            self.nudges.fetch_add(1, Relaxed);
            return;
        }
        if !std::mem::replace(&mut state.worker_requested, true) && !self.work_arrived.notify_one() {
            drop(state);
            self.this.upgrade().into_iter().for_each(&self.spawn_worker);
        }
    }

    /// Says that a worker that was spawned has started. It then calls [`Scheduler::next`].
    pub fn arrive(&self) {
        self.state.lock().worker_requested = false;
    }

    /// Waits for something for the current caller to do. `None` tells it to end.
    pub fn next(&self) -> Option<Assignment> {
        let (mut state, mut idle) = (self.state.lock(), Idle::Fresh);
        while state.closed.is_none() {
            if let Some((id, error)) = state.skipped.pop_front() {
                let job = state.assign(id);
                self.dispatch(state);
                return Some(Assignment { id, step: TaskStep::Skip(error), job });
            }
            if let Some((id, device)) = state.placement.take(self.gate.poison()) {
                if let Some(token) = self.lease_for(&mut state, id, device) {
                    let job = state.assign(id);
                    self.dispatch(state);
                    return Some(Assignment { id, step: TaskStep::Run(token), job });
                }
            } else if idle == Idle::TimedOut {
                state.skipped.shrink_to_fit();
                break;
            } else if idle == Idle::Spun || state.spinning > 0 {
                if self.work_arrived.wait_for(&mut state, LINGER).timed_out() {
                    idle = Idle::TimedOut;
                } else {
                    (idle, state.worker_requested) = (Idle::Fresh, false);
                }
            } else {
                self.spin(&mut state);
                idle = Idle::Spun;
            }
        }
        state.lineages.remove(&Caller::current().id);
        None
    }

    fn spin(&self, state: &mut MutexGuard<'_, State>) {
        let (seen, began) = (self.nudges.load(Relaxed), Instant::now());
        state.spinning += 1;
        MutexGuard::unlocked(state, || {
            while self.nudges.load(Relaxed) == seen && began.elapsed() < SPIN {
                std::hint::spin_loop();
            }
        });
        state.spinning -= 1;
    }

    /// Waits for what a task enqueued, and ends its lease.
    pub fn end(&self, token: Token) -> Result<Reading> {
        let reading = self.pool.inner().resolve(token).and_then(|(context, _)| context.finish_profile());
        self.pool.inner().release(token);
        reading
    }

    /// Forgets a task, and frees its slot and its dependants. Its handle must already say how it ended.
    pub fn finish(&self, id: u64, succeeded: bool) {
        let mut state = self.state.lock();
        let Some(node) = state.graph.remove(id, succeeded) else { return };
        if let Some((device, worker)) = node.placed {
            state.running.remove(&worker);
            state.placement.vacate(device);
            let load = &mut state.placement.loads[device];
            load.lenders -= usize::from(node.children > 0);
            load.completed += u64::from(succeeded);
            load.failed += u64::from(!succeeded);
        }
        node.parent.into_iter().for_each(|parent| state.disown(parent));
        for &dependant in &node.dependants {
            match succeeded {
                true => self.make_ready(&mut state, dependant),
                false => state.skipped.push_back((dependant, None)),
            }
        }
        // The node's job may hold the application's values, whose drops could call back, so it outlives the lock.
        drop(state);
    }

    /// Looks again at everything that waits. Called when the gate changes, and many times a second.
    pub fn review(&self) {
        let any_held = !self.state.lock().held.is_empty();
        let admission = match self
            .gate
            .check_not_closed()
            .and_then(|()| any_held.then(|| self.gate.admission()).transpose())
        {
            Ok(admission) => admission,
            Err(closed) => return self.close(closed),
        };
        let mut state = self.state.lock();
        let mut ready: Vec<u64> =
            state.placement.stranded(self.gate.poison()).iter().map(|rank| rank.id.0).collect();
        if let Some(admission) = &admission {
            ready.extend(self.review_held(&mut state, admission));
        }
        ready.into_iter().for_each(|id| self.make_ready(&mut state, id));
        // A worker that was asked for may never have started, so let the dispatch below ask again.
        state.worker_requested = false;
        let still_held = !state.held.is_empty();
        self.dispatch(state);
        if still_held {
            self.gate.demand();
        }
    }

    fn close(&self, why: Error) {
        let mut state = self.state.lock();
        state.closed = Some(why.clone());
        let graph = std::mem::take(&mut state.graph);
        state.placement = ReadyQueues::new(state.placement.loads.len());
        (state.skipped, state.held, state.running, state.lineages) = Default::default();
        drop(state);
        self.work_arrived.notify_all();
        graph.nodes.into_values().filter_map(|node| node.job).for_each(|job| job.abandon(&why));
    }

    pub(super) fn balance(&self, weights: Option<Vec<f64>>) {
        let mut state = self.state.lock();
        let mut queued = state.placement.balance(weights);
        queued.sort_unstable();
        queued.iter().rev().for_each(|rank| self.make_ready(&mut state, rank.id.0));
        self.dispatch(state);
    }

    /// Counts a device as busy during `work`, which holds a pass.
    pub(super) fn busy_with<T>(&self, device: usize, work: impl FnOnce() -> T) -> T {
        self.state.lock().placement.loads[device].any.enter();
        let result = work();
        let mut state = self.state.lock();
        if state.closed.is_none() {
            state.placement.loads[device].any.leave();
        }
        result
    }

    pub(super) fn loads(&self) -> Vec<Load> {
        self.state.lock().placement.loads.clone()
    }

    pub(super) fn age(&self) -> Duration {
        self.born.elapsed()
    }
}

impl State {
    /// Notes that the current caller has been given a task, and returns its job.
    fn assign(&mut self, id: u64) -> Option<Arc<dyn Job>> {
        let node = self.graph.node(id);
        let mut lineage = node.lineage.clone();
        lineage.ancestors.push(id);
        self.lineages.insert(Caller::current().id, lineage);
        node.job.clone()
    }

    /// For a task that `submitter` adds now.
    fn lineage(&self, submitter: u64) -> Lineage {
        let fresh = || Lineage { origin: submitter, ..Lineage::default() };
        let mut lineage = self.lineages.get(&submitter).cloned().unwrap_or_else(fresh);
        lineage.ancestors.retain(|ancestor| self.graph.nodes.contains_key(ancestor));
        lineage
    }

    /// Counts a new child of a running task, and returns the child's depth.
    fn adopt(&mut self, parent: u64) -> u32 {
        let node = self.graph.node(parent);
        node.children += 1;
        if let (1, Some((device, _))) = (node.children, node.placed) {
            self.placement.loads[device].lenders += 1;
        }
        node.depth.saturating_add(1)
    }

    fn disown(&mut self, parent: u64) {
        let Some(node) = self.graph.nodes.get_mut(&parent) else { return };
        node.children -= 1;
        if let (0, Some((device, _))) = (node.children, node.placed) {
            self.placement.loads[device].lenders -= 1;
        }
    }
}

impl LeaseSource for Scheduler {
    /// None of its own: the pool reports its tasks' leases. It is a source only to hear when the gate changes.
    fn open_leases(&self, _: &mut Vec<Holding>) {}

    fn gate_changed(&self) {
        self.review();
    }
}
