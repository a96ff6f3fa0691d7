//! Getting a task its lease, and what becomes of a task that cannot have one yet.
//!
//! No worker waits for the gate, or for a scope to wake. Such a task is *held*: it gives up its slot, which the task
//! that the cut is waiting for may need.
//!
//! # Note: sponsors
//!
//! A draining cut waits for open leases, and a lease's holder may be waiting for a task. So a task still starts if one
//! of its *sponsors* holds a lease: its submitter, whoever submitted the first task of its [`Lineage`], or the worker
//! of an ancestor that is running.
//!
//! Once the cut is held no task starts, even for a checkpoint's callback: it could outlast the callback and write
//! during the snapshot. So a callback is refused if it submits a task or waits for one. If it waits in a way that
//! cannot be seen, the gate comes to count it as stuck, and the held tasks fail, which frees it.

use std::sync::{Arc, Weak};
use std::task::Wake;
use std::time::Duration;

use parking_lot::MutexGuard;

use super::{Scheduler, State};
use crate::coordinator::graph::{Graph, Lineage, Node};
use crate::coordinator::placement::MOST_RUNNING;
use crate::error::{ErrorKind, Result, ensure, err};
use crate::gate::{Admission, Caller, Touch};
use crate::memory::{Goal, Need, Regions, RequestTerms, RoomRequest, Verdict};
use crate::pool::{Request, Token};

const FROM_A_CALLBACK: &str = "from a callback of a checkpoint or restore, because no task starts until that \
                               has returned. Acquire a lease in the callback, and do the work there";

const BEHIND_A_CALLBACK: &str = "did not run, because a Checkpointable has outlasted the cut timeout and may be \
                                 waiting for it. No task starts until that has returned: do not wait for tasks \
                                 there, or if it is only slow, raise the cut timeout";

/// The callers' ids, in the order in which the note above gives them. 0 is nobody.
type Sponsors = [u64; 3];

/// Tasks that wait for the same thing: they have the same sponsors, scopes and regions' ids.
pub(super) type HeldGroup = (Sponsors, Touch, Vec<u64>);

#[derive(Default)]
pub(super) struct HeldTasks {
    ids: Vec<u64>,
    room: Option<Arc<RoomRequest>>,
}

struct Review(Weak<Scheduler>);

impl Wake for Review {
    fn wake(self: Arc<Self>) {
        self.0.upgrade().into_iter().for_each(|scheduler| scheduler.review());
    }
}

impl Scheduler {
    pub(super) fn check_may_submit(&self) -> Result<()> {
        ensure!(!self.gate.is_held_for_caller(), InvalidState, "cannot submit a task {FROM_A_CALLBACK}");
        Ok(())
    }

    /// Fails where the current caller would wait for a task for ever.
    pub fn check_may_await(&self, id: u64) -> Result<()> {
        let is_queued = || self.state.lock().graph.nodes.get(&id).is_some_and(|node| node.placed.is_none());
        ensure!(
            !(self.gate.is_held_for_caller() && is_queued()),
            InvalidState,
            "cannot wait for task {id} {FROM_A_CALLBACK}"
        );
        Ok(())
    }

    /// Gets a lease for a task that has been given a slot, or else frees the slot and puts the task elsewhere.
    pub(super) fn lease_for(
        &self,
        state: &mut MutexGuard<'_, State>,
        id: u64,
        device: usize,
    ) -> Option<Token> {
        let worker = Caller::current().id;
        let (sponsors, scopes) = (self.sponsors(&state.graph, id), state.graph.node(id).terms.scopes.clone());
        let mut request =
            Request { name: Some(self.holder.clone()), scopes, ..Request::lease(worker, worker, device) };
        let regions = request.scopes.as_ref().map(|scopes| scopes.regions.clone()).unwrap_or_default();
        let group = (sponsors, request.touch().clone(), regions.iter().map(|region| region.id).collect());
        let lease = if state.placement.loads[device].tasks.users > MOST_RUNNING {
            Err(err!(
                InvalidState,
                "{MOST_RUNNING} tasks on device {device} are waiting for tasks that they submitted. \
                 Use dependencies in place of waiting"
            ))
        } else if state.held.contains_key(&group) {
            Ok(None)
        } else {
            MutexGuard::unlocked(state, || self.lease(&mut request, sponsors))
        };
        match lease {
            Ok(Some(token)) if state.closed.is_none() => {
                let node = state.graph.node(id);
                (node.placed, node.room) = (Some((device, worker)), None);
                state.running.insert(worker, id);
                return Some(token);
            }
            Ok(Some(token)) => _ = MutexGuard::unlocked(state, || self.pool.inner().release(token)),
            _ if state.closed.is_some() => {}
            Ok(None) => {
                let earlier = state.graph.node(id).room.take();
                let held = state.held.entry(group).or_default();
                held.ids.push(id);
                if held.room.is_none() && !regions.is_empty() {
                    held.room = Some(self.ask_for(regions, sponsors, earlier));
                }
            }
            Err(error) if error.kind() == ErrorKind::Fatal => self.make_ready(state, id),
            Err(error) => state.skipped.push_back((id, Some(error))),
        }
        if state.closed.is_none() {
            state.placement.vacate(device);
        }
        None
    }

    /// Asks for the regions to be woken. It keeps the place in the queue of an `earlier` request for the same task.
    fn ask_for(
        &self,
        regions: Regions,
        sponsors: Sponsors,
        earlier: Option<Arc<RoomRequest>>,
    ) -> Arc<RoomRequest> {
        let terms = RequestTerms::new(Need { regions, room: None }, Goal::Lease, Duration::MAX);
        let since = earlier.map_or(terms.since, |earlier| earlier.terms().since);
        let terms = RequestTerms {
            impatient: self.gate.open_leases().iter().any(|it| it.holds_room_for(&sponsors)),
            since,
            ..terms
        };
        let requests = &self.pool.inner().devices()[0].heap().shared.requests;
        let request = Arc::new(requests.submit(terms, Arc::new(Review(self.this.clone())).into()));
        requests.review();
        request
    }

    fn sponsors(&self, graph: &Graph, id: u64) -> Sponsors {
        let Node { sponsor, lineage: Lineage { origin, ancestors }, .. } = &graph.nodes[&id];
        // An origin that is itself asking for the cut is left out, or tasks that keep submitting more would keep that
        // cut waiting for ever.
        let origin = if origin == sponsor || self.gate.is_paused(*origin) { 0 } else { *origin };
        let ancestor = ancestors.iter().find_map(|ancestor| graph.nodes.get(ancestor)?.placed);
        [*sponsor, origin, ancestor.map_or(0, |(_, worker)| worker)]
    }

    fn lease(&self, request: &mut Request, sponsors: Sponsors) -> Result<Option<Token>> {
        let inner = self.pool.inner();
        let touch = request.touch().clone();
        let mut token = inner.try_quick(request);
        for sponsor in sponsors {
            if token.is_none() && sponsor != 0 {
                token = inner.try_now(Request { sponsor, ..request.clone() })?;
            }
        }
        // The gate grants a lease to a sponsor that is running a callback, though no task may start then. Looking after
        // the grant also catches a cut that came in between.
        if let Some(token) = token.take_if(|_| self.gate.is_holding(&touch)) {
            inner.release(token);
        }
        token.map(|token| inner.resolve(token).map(|(context, _)| context.start_profile())).transpose()?;
        Ok(token)
    }

    /// Returns the held tasks that are worth another try, and fails those that can never start.
    pub(super) fn review_held(&self, state: &mut State, admission: &Admission<'_>) -> Vec<u64> {
        let mut ready = Vec::new();
        for (group, held) in std::mem::take(&mut state.held) {
            let (sponsors, touch, _) = &group;
            let is_admitted = admission.admits(sponsors, touch);
            match held.room.as_ref().map_or(Verdict::Met, |room| room.verdict()) {
                Verdict::Failed(error) => {
                    state.skipped.extend(held.ids.iter().map(|&id| (id, Some(error.clone()))))
                }
                Verdict::Met if is_admitted => {
                    held.ids.iter().for_each(|&id| state.graph.node(id).room = held.room.clone());
                    ready.extend(held.ids);
                }
                _ if self.gate.is_stuck(touch) => {
                    let stuck = held
                        .ids
                        .iter()
                        .map(|&id| (id, Some(err!(InvalidState, "task {id} {BEHIND_A_CALLBACK}"))));
                    state.skipped.extend(stuck);
                }
                _ => _ = state.held.insert(group, held),
            }
        }
        ready
    }
}
