//! The application's callbacks, which run while other work is held and so must pass the gate themselves.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{Caller, CutPhase, Gate, Touch, would_block};
use crate::error::Result;
use crate::prefix::ByPrefix;

/// Lets a caller through the gate, and forbids it a cut, until dropped.
pub(crate) struct Callback {
    gate: Arc<Gate>,
    entry: (u64, Arc<str>),
}

impl Gate {
    /// Marks `caller` as running a callback for an operation on the scope `prefix`.
    pub fn callback(self: &Arc<Self>, caller: u64, prefix: Arc<str>) -> Callback {
        self.state.lock().callbacks.push((caller, prefix.clone()));
        Callback { gate: self.clone(), entry: (caller, prefix) }
    }

    /// The scope for which the current caller is running a callback, if it is.
    pub fn callback_scope(&self) -> Option<Arc<str>> {
        let caller = Caller::current().id;
        self.state
            .lock()
            .callbacks
            .iter()
            .rfind(|(other, _)| *other == caller)
            .map(|(_, prefix)| prefix.clone())
    }

    /// Whether the current caller is in a progress or memory listener, rather than saving or restoring state. A
    /// listener must not wait for a checkpoint to give back borrowed memory, since that checkpoint may be waiting for
    /// the listener.
    pub fn is_in_listener(&self) -> bool {
        self.callback_scope().is_some_and(|prefix| {
            self.state.lock().cuts.get(&prefix).is_none_or(|cut| cut.stuck_at.is_none())
        })
    }

    /// Whether the current caller is running a callback that held work has to wait for.
    pub fn is_held_for_caller(&self) -> bool {
        !self.is_open()
            && self
                .callback_scope()
                .is_some_and(|prefix| self.is_suspended() || self.is_holding(&Touch::under([prefix])))
    }

    /// Has a callback wait before it writes a buffer that another scope's cut is holding still.
    #[inline]
    pub fn check_may_write(&self, name: &str) -> Result<()> {
        if self.is_open() {
            return Ok(());
        }
        let (caller, state) = (Caller::current().id, self.state.lock());
        let mut held = state.cuts.above(name).filter(|(_, cut)| cut.phase == CutPhase::Held);
        let intrudes = held.any(|(prefix, _)| !state.callbacks.contains(&(caller, prefix.clone())));
        if intrudes { Err(would_block()) } else { Ok(()) }
    }

    /// Runs a callback under the cut of `prefix`. It must not unwind, and after `patience` it counts as stuck.
    pub fn watching<T>(&self, prefix: &str, patience: Duration, callback: impl FnOnce() -> T) -> T {
        let set = |stuck_at| {
            self.state.lock().cuts.get_mut(prefix).into_iter().for_each(|cut| cut.stuck_at = stuck_at)
        };
        set(Instant::now().checked_add(patience));
        let outcome = callback();
        set(None);
        outcome
    }

    /// Whether a cut that holds such work is in a callback that has run out of patience, and so may be waiting for that
    /// very work.
    pub fn is_stuck(&self, touch: &Touch) -> bool {
        self.state.lock().cuts_over(touch).any(|cut| cut.stuck_at.is_some_and(|at| at <= Instant::now()))
    }
}

impl Drop for Callback {
    fn drop(&mut self) {
        let mut state = self.gate.state.lock();
        if let Some(at) = state.callbacks.iter().rposition(|entry| *entry == self.entry) {
            state.callbacks.remove(at);
        }
    }
}
