//! Which tasks wait for which.
//!
//! Only unfinished tasks are here. How a finished one ended is kept by its handle, and goes with it. A failure
//! moves one step at a time, as each skipped task is finished in its turn, so a chain of any length needs no
//! stack. Handles can only name earlier tasks, so a cycle can arise only among the names of one batch.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap};
use std::sync::Arc;

use smallvec::SmallVec;

use super::task::Job;
use crate::error::{Error, Result, ensure, err};
use crate::memory::{RoomRequest, ScopeSet};

/// What a task asks for.
#[derive(Clone, Debug, Default)]
pub(crate) struct TaskTerms {
    pub priority: i32,
    pub device: Option<usize>,
    pub scopes: Option<Arc<ScopeSet>>,
}

/// The chain of tasks that led to a task, each submitted by the body or the callbacks of the one before. Any of them
/// may be waiting for it.
#[derive(Clone, Default)]
pub(super) struct Lineage {
    /// The caller that submitted the first task of the chain.
    pub origin: u64,
    /// The tasks of the chain that had not finished when this one was submitted.
    pub ancestors: SmallVec<[u64; 2]>,
}

#[derive(Default)]
pub(super) struct Node {
    pub terms: TaskTerms,
    /// An embedder keeps the body itself.
    pub job: Option<Arc<dyn Job>>,
    /// The request that woke its scope. It is kept until the task starts, so that the scope is not evicted again first.
    pub room: Option<Arc<RoomRequest>>,
    /// The caller that submitted it.
    pub sponsor: u64,
    pub lineage: Lineage,
    /// The task whose body submitted it, and how many such steps there are above it.
    pub parent: Option<u64>,
    pub depth: u32,
    /// The unfinished tasks that its body has submitted.
    pub children: usize,
    /// Its device and its worker, while it runs.
    pub placed: Option<(usize, u64)>,
    /// The dependencies that it still waits for; 0 once it is ready or is to be skipped.
    pub awaited: usize,
    pub dependants: SmallVec<[u64; 2]>,
}

/// An emptied table shrinks back to this.
const KEPT_CAPACITY: usize = 1024;

#[derive(Default)]
pub(super) struct Graph {
    pub nodes: HashMap<u64, Node>,
}

impl Graph {
    /// Adds a task behind some others, all of which are here.
    pub fn insert(&mut self, id: u64, node: Node, after: &[u64]) {
        for dependency in after {
            self.node(*dependency).dependants.push(id);
        }
        self.nodes.insert(id, Node { awaited: after.len(), ..node });
    }

    pub fn node(&mut self, id: u64) -> &mut Node {
        self.nodes.get_mut(&id).expect("the task is unfinished")
    }

    /// Takes a task out. Its `dependants` are then those that are ready, or after a failure to be skipped.
    pub fn remove(&mut self, id: u64, succeeded: bool) -> Option<Node> {
        let mut node = self.nodes.remove(&id)?;
        node.dependants.retain(|id| {
            self.nodes.get_mut(id).filter(|dependant| dependant.awaited > 0).is_some_and(|dependant| {
                dependant.awaited = if succeeded { dependant.awaited - 1 } else { 0 };
                dependant.awaited == 0
            })
        });
        if self.nodes.is_empty() {
            self.nodes.shrink_to(KEPT_CAPACITY);
        }
        Some(node)
    }
}

/// One task of a batch.
pub(crate) struct BatchMember<'a> {
    pub name: Option<&'a str>,
    pub after: &'a [String],
    pub priority: i32,
}

/// An order in which to submit a batch: dependencies first, and otherwise by priority.
pub(crate) fn order(batch: &[BatchMember<'_>]) -> Result<Vec<usize>> {
    let mut named = HashMap::new();
    for (at, name) in batch.iter().enumerate().filter_map(|(at, member)| Some((at, member.name?))) {
        ensure!(
            named.insert(name, at).is_none(),
            InvalidArgument,
            "two tasks of the batch are named {name:?}"
        );
    }
    let mut dependants = vec![SmallVec::<[usize; 2]>::new(); batch.len()];
    for (at, member) in batch.iter().enumerate() {
        for name in member.after {
            let dependency = named.get(&**name).ok_or_else(|| {
                err!(
                    InvalidArgument,
                    "unknown dependency {name:?}: no task of this batch has that name. To follow a task \
                     that was submitted earlier, pass its future"
                )
            })?;
            dependants[*dependency].push(at);
        }
    }
    let mut awaited: Vec<usize> = batch.iter().map(|member| member.after.len()).collect();
    let rank = |at: usize| (batch[at].priority, Reverse(at));
    let mut ready: BinaryHeap<_> = (0..batch.len()).filter(|&at| awaited[at] == 0).map(rank).collect();
    let mut order = Vec::with_capacity(batch.len());
    while let Some((_, Reverse(at))) = ready.pop() {
        order.push(at);
        for &dependant in &dependants[at] {
            awaited[dependant] -= 1;
            ready.extend((awaited[dependant] == 0).then(|| rank(dependant)));
        }
    }
    match awaited.iter().position(|&count| count > 0) {
        None => Ok(order),
        Some(stuck) => Err(cycle(batch, stuck, |at| {
            let mut dependencies = batch[at].after.iter().map(|name| named[&**name]);
            dependencies.find(|&dependency| awaited[dependency] > 0).expect("it waits for something")
        })),
    }
}

/// Describes the cycle that `stuck` waits for. `next` gives a stuck dependency of a stuck task.
fn cycle(batch: &[BatchMember<'_>], stuck: usize, next: impl Fn(usize) -> usize) -> Error {
    const MOST_SHOWN: usize = 8;
    let (mut seen, mut start) = (vec![false; batch.len()], stuck);
    while !std::mem::replace(&mut seen[start], true) {
        start = next(start);
    }
    let members = std::iter::successors(Some(start), |&at| Some(next(at)).filter(|&at| at != start));
    let name = |at: usize| format!("{:?}", batch[at].name.unwrap_or_default());
    let mut names: Vec<String> = members.take(MOST_SHOWN + 1).map(name).collect();
    if let Some(last) = names.get_mut(MOST_SHOWN) {
        *last = "...".into();
    }
    err!(
        InvalidArgument,
        "the tasks form a cycle, so none was started: {} after {}",
        names.join(" after "),
        name(start)
    )
}
