//! Taking the cut. See the note in the parent module.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{Caller, Gate, Holding, ScopeLock, State, Touch, time_left};
use crate::error::{Error, Result, ensure, err};
use crate::sync::Signal;

/// Leases that keep a cut waiting this long, or half its timeout, may have leaked.
const LONG_WAIT: Duration = Duration::from_secs(15);

/// What a cut stops.
#[derive(Clone, Debug)]
pub(crate) enum Reach {
    /// Work that may touch the scope with this prefix.
    Scope(Arc<str>),
    /// Everything that calls the driver.
    Process,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum CutPhase {
    Draining,
    Closing,
    Held,
}

/// A cut that has left the queue.
pub(super) struct ActiveCut {
    pub phase: CutPhase,
    pub stops_driver: bool,
    /// Raised when a lease or call that it may be waiting for ends.
    pub progress: Arc<Signal>,
    /// When the callback that is saving or restoring state counts as stuck.
    pub stuck_at: Option<Instant>,
    number: u64,
}

/// Counts a caller's leases as paused while it asks for a cut, or waits for someone who does.
pub(crate) struct Paused {
    gate: Arc<Gate>,
    caller: u64,
    leases: Vec<Touch>,
}

/// The gate, held. Dropping it lets work go on. Its holder calls the driver without a pass.
pub(crate) struct Cut {
    gate: Arc<Gate>,
    prefix: Arc<str>,
    stops_driver: bool,
    progress: Arc<Signal>,
    _place: ScopeLock,
}

impl Gate {
    /// Fails where asking for a cut could only deadlock. [`Gate::cut`] checks too, but an embedder that
    /// moves the request to another thread must check on the first one.
    pub fn check_may_cut(&self) -> Result<()> {
        ensure!(
            !Gate::is_inside_call(),
            InvalidState,
            "cannot checkpoint, restore, suspend or close inside an interop block; end the block first"
        );
        ensure!(
            self.callback_scope().is_none(),
            InvalidState,
            "cannot checkpoint, restore, suspend or close from a callback of one"
        );
        Ok(())
    }

    /// Waits for the related cuts that came first, then for leases and calls to finish. The caller has
    /// [paused](Gate::pause_holder) its own leases. All of that ends at `deadline`. With none, only the wait for leases
    /// and calls ends, after `timeout`.
    ///
    /// `give_up` is asked throughout, with no lock held, and ends the wait with its error. The device is not
    /// drained. While suspended, the cut is had as soon as it leaves the queue.
    pub fn cut(
        self: &Arc<Self>,
        reach: Reach,
        timeout: Duration,
        deadline: Option<Instant>,
        give_up: &dyn Fn() -> Result<()>,
    ) -> Result<Cut> {
        self.check_may_cut()?;
        let give_up =
            || self.check_not_closed().and_then(|()| self.poison().check_all()).and_then(|()| give_up());
        let late = |what: &str| -> Error {
            err!(Checkpoint, "gave up after {timeout:?} waiting for {what}. Nothing has changed")
        };
        let (prefix, stops_driver) = match reach {
            Reach::Scope(prefix) => (prefix, false),
            Reach::Process => ("".into(), true),
        };
        let place = self.queue.take(prefix.clone(), deadline, &|_| give_up())?;
        let place = place.ok_or_else(|| {
            late("a checkpoint, restore or suspend of this scope, or of one around or inside it")
        })?;
        self.stand_back(deadline, &give_up)?;

        let cut = Cut { gate: self.clone(), prefix, stops_driver, progress: Arc::default(), _place: place };
        let suspended = self.change(|state| {
            let phase = if state.suspended { CutPhase::Held } else { CutPhase::Draining };
            let (number, progress) = (state.fairness.begin(), cut.progress.clone());
            state.cuts.insert(
                cut.prefix.clone(),
                ActiveCut { phase, stops_driver, progress, stuck_at: None, number },
            );
            state.suspended
        });
        if suspended {
            return self.check_not_closed().map(|()| cut);
        }
        let deadline = deadline.or_else(|| Instant::now().checked_add(timeout));
        let suspicious = Instant::now() + LONG_WAIT.min(timeout / 2);
        let suspicious = Some(deadline.map_or(suspicious, |deadline| deadline.min(suspicious)));
        loop {
            let drained = || cut.awaited().is_empty();
            if !cut.wait_until(suspicious, &give_up, drained)? && !timeout.is_zero() {
                self.embedder.collect();
            }
            if !cut.wait_until(deadline, &give_up, drained)? {
                let holders = Holding::describe(&mut cut.awaited(), 8, self.embedder());
                return Err(err!(
                    Checkpoint,
                    "{}. Close leases between steps, have them name their scope, or raise the cut timeout",
                    late(&format!("open leases, held by {holders}"))
                ));
            }
            cut.set(&mut self.state.lock(), CutPhase::Closing);
            if !cut.wait_until(deadline, &give_up, || !cut.has_calls_in_flight())? {
                return Err(late("a call or an interop block to return"));
            }
            if cut.try_hold() {
                return self.check_not_closed().map(|()| cut);
            }
            self.wake();
        }
    }

    /// Delays a new cut while [`super::fairness`] asks for that, for at most half of the time to the deadline.
    fn stand_back(&self, deadline: Option<Instant>, give_up: &dyn Fn() -> Result<()>) -> Result<()> {
        let halfway =
            deadline.map(|deadline| Instant::now() + deadline.saturating_duration_since(Instant::now()) / 2);
        loop {
            let seen = self.changed.seen();
            // The model checker needs the same steps whatever the clock says.
            #[cfg(test)]
            if crate::sync::model::switch() {
                return Ok(());
            }
            let pause = self.state.lock().fairness.pause();
            let Some((pause, left)) = pause.zip(time_left(halfway)) else { return Ok(()) };
            give_up()?;
            self.changed.wait(seen, pause.min(left));
        }
    }

    /// Pauses the caller's leases, if it has any.
    pub fn pause_holder(self: &Arc<Self>) -> Option<Paused> {
        let caller = Caller::current().id;
        let own = self.open_leases().into_iter().filter(|lease| lease.holder() == caller);
        let leases: Vec<Touch> = own.map(|lease| lease.touch).collect();
        if leases.is_empty() {
            return None;
        }
        *self.state.lock().paused.entry(caller).or_default() += 1;
        leases.iter().for_each(|touch| self.made_progress(touch));
        Some(Paused { gate: self.clone(), caller, leases })
    }

    /// Whether this caller is asking for a cut while it holds a lease. It cannot then be waiting for any other work.
    pub fn is_paused(&self, caller: u64) -> bool {
        !self.is_open() && self.state.lock().paused.contains_key(&caller)
    }

    /// Whether a cut lets only callbacks start such work now.
    pub fn is_holding(&self, touch: &Touch) -> bool {
        !self.is_open() && self.state.lock().phase(touch) >= Some(CutPhase::Closing)
    }
}

impl Cut {
    fn set(&self, state: &mut State, phase: CutPhase) {
        state.cuts.get_mut(&self.prefix).expect("a cut is listed until it is dropped").phase = phase;
    }

    fn leases(&self) -> Vec<Holding> {
        let mut leases = self.gate.open_leases();
        leases.retain(|lease| lease.touch.reaches(&self.prefix));
        leases
    }

    /// The open leases that it must wait for.
    fn awaited(&self) -> Vec<Holding> {
        let (mut leases, state) = (self.leases(), self.gate.state.lock());
        leases.retain(|lease| !state.paused.contains_key(&lease.holder()));
        leases
    }

    fn has_calls_in_flight(&self) -> bool {
        self.gate.in_flight(|touch| self.stops_driver || touch.reaches(&self.prefix))
    }

    /// Goes on to be held, or back to draining if a holder has taken another lease or gone back to work.
    fn try_hold(&self) -> bool {
        let (leases, mut state) = (self.leases(), self.gate.state.lock());
        let quiet = leases.iter().all(|lease| state.paused.contains_key(&lease.holder()))
            && !self.has_calls_in_flight();
        self.set(&mut state, if quiet { CutPhase::Held } else { CutPhase::Draining });
        quiet
    }

    /// Returns false at the deadline.
    fn wait_until(
        &self,
        deadline: Option<Instant>,
        give_up: &dyn Fn() -> Result<()>,
        done: impl Fn() -> bool,
    ) -> Result<bool> {
        loop {
            let seen = self.progress.seen();
            give_up()?;
            if done() {
                return Ok(true);
            }
            let Some(left) = time_left(deadline) else { return Ok(false) };
            self.progress.wait(seen, left);
        }
    }

    /// Keeps the gate shut after this cut. `on_demand` is called, often and from any thread, while someone
    /// is held by that; it must not block.
    pub fn suspend(&self, on_demand: Option<Arc<dyn Fn() + Send + Sync>>) {
        self.gate.change(|state| (state.suspended, state.on_demand) = (true, on_demand));
    }

    /// Lets the gate open when this cut ends.
    pub fn resume(&self) {
        self.gate.change(|state| (state.suspended, state.on_demand) = (false, None));
    }
}

impl Drop for Cut {
    fn drop(&mut self) {
        self.gate.change(|state| {
            state.cuts.remove(&self.prefix).into_iter().for_each(|cut| state.fairness.end(cut.number))
        });
        // Pools serve their waiters here, before the next cut leaves the queue, so cuts cannot starve leases.
        self.gate.wake();
    }
}

impl Drop for Paused {
    fn drop(&mut self) {
        let mut state = self.gate.state.lock();
        let times = state.paused.remove(&self.caller).unwrap_or(1) - 1;
        if times > 0 {
            state.paused.insert(self.caller, times);
            return;
        }
        drop(state);
        // A cut that is held counted these leases as paused, so their holder must not go back to work until that cut
        // ends.
        loop {
            let seen = self.gate.changed.seen();
            let state = self.gate.state.lock();
            if self.leases.iter().all(|touch| state.phase(touch) != Some(CutPhase::Held)) {
                return;
            }
            drop(state);
            self.gate.changed.wait(seen, Duration::MAX);
        }
    }
}
