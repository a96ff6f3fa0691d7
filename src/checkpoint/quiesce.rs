//! A scope held still: by the cut, or because its memory is parked.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::MutexGuard;

use super::engine::{Engine, ScopeState};
use super::options::OperationControl;
use crate::error::Result;
use crate::gate::{Cut, Reach, time_left};
use crate::memory::Frozen;
use crate::residency::{Image, Parked, RegionBytes};
use crate::stream::Marks;
use crate::sync::RECHECK;

/// The least that queued device work is waited for, even if the timeout is zero or has run out.
const LEAST_FOR_WORK: Duration = Duration::from_millis(100);

pub(super) struct Quiesced<'a> {
    /// By region.
    sources: HashMap<u64, RegionBytes>,
    frozen: Option<Frozen>,
    /// A copy of everything that is not in an evicted region, if there is one.
    pub image: Option<Arc<Image>>,
    prefix: Arc<str>,
    engine: &'a Engine,
    held_by: HeldBy<'a>,
}

/// What [`Quiesced::freeze`] holds.
pub(super) struct Freeze {
    _sources: HashMap<u64, RegionBytes>,
    _frozen: Option<Frozen>,
}

enum HeldBy<'a> {
    Cut { _cut: Cut },
    Parked { _parked: Arc<Parked>, _parked_lock: MutexGuard<'a, ()> },
}

/// What is about to be done to a scope's buffers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Intent {
    Read,
    Write,
}

impl Engine {
    /// Holds a scope still, under its lock.
    pub(super) fn quiesce(&self, scope: &ScopeState, control: &OperationControl) -> Result<Quiesced<'_>> {
        let give_up = || scope.check_open().and_then(|()| control.check_waiting());
        let parked = || self.suspension.lock().as_ref().and_then(|suspension| suspension.parked.clone());
        let held = |held_by, image| Quiesced {
            sources: HashMap::new(),
            frozen: None,
            image,
            prefix: scope.prefix.clone(),
            engine: self,
            held_by,
        };
        control.waiting(|deadline| {
            // The caller holds its scope's lock, so a resume may come meanwhile, but no new suspension.
            while parked().is_some() {
                give_up()?;
                if let Some(parked_lock) =
                    self.parked_lock.try_lock_for(time_left(deadline).unwrap_or_default().min(RECHECK))
                {
                    let Some(parked) = parked() else { break };
                    let image = parked.image.clone();
                    return Ok(held(
                        HeldBy::Parked { _parked: parked, _parked_lock: parked_lock },
                        Some(image),
                    ));
                }
                time_left(deadline).ok_or_else(|| {
                    self.too_late(control, "a resume, or another checkpoint of the suspended runtime")
                })?;
            }
            let cut = self.gate().cut(
                Reach::Scope(scope.prefix.clone()),
                self.timeout(control),
                deadline,
                &give_up,
            )?;
            Ok(held(HeldBy::Cut { _cut: cut }, None))
        })
    }

    /// Waits for the devices' work, that of other libraries too. Only the wait for our own can time out.
    pub(super) fn drain_devices(&self, control: &OperationControl) -> Result<()> {
        if control.timeout.is_some() {
            self.memory.open_heaps().try_for_each(|heap| self.await_work(&heap.streams.marks(), control))?;
        }
        self.memory.open_heaps().try_for_each(|heap| self.driver().synchronize_device(heap.index))
    }

    fn await_work(&self, marks: &Marks, control: &OperationControl) -> Result<()> {
        control.waiting(|deadline| {
            match deadline.map(|deadline| deadline.max(Instant::now() + LEAST_FOR_WORK)) {
                None => marks.synchronize(),
                Some(deadline) if marks.synchronize_until(deadline)? => Ok(()),
                Some(_) => Err(self.too_late(control, "the work that is queued on the device")),
            }
        })
    }
}

impl Quiesced<'_> {
    pub fn is_parked(&self) -> bool {
        matches!(self.held_by, HeldBy::Parked { .. })
    }

    /// Waits for the scope's work. Where that cannot be told from the rest, waits for all of the devices'.
    pub fn drain(&self, intent: Intent, control: &OperationControl) -> Result<()> {
        if self.is_parked() {
            return Ok(());
        }
        let names = &self.engine.memory.shared.names;
        let is_root = self.prefix.is_empty();
        match if is_root { None } else { names.pending_work(&self.prefix, intent == Intent::Write) } {
            Some(marks) => self.engine.await_work(&marks, control),
            None => self.engine.drain_devices(control),
        }
    }

    /// Keeps the buffers' memory as it is, though they may be closed and their regions may be moving, which the cut
    /// does not prevent. An allocation that runs short meanwhile waits, so no callback may run until [`Self::thaw`].
    pub fn freeze(&mut self) {
        let (shared, pager) = (&self.engine.memory.shared, &self.engine.pager);
        self.frozen = Some(Frozen::new(shared, &self.prefix));
        let regions = shared.names.regions(&self.prefix);
        self.sources = regions.iter().filter_map(|region| Some((region.id, pager.source(region)?))).collect();
    }

    /// Hands the freeze to someone who will outlast the cut.
    pub fn take_freeze(&mut self) -> Freeze {
        Freeze { _sources: std::mem::take(&mut self.sources), _frozen: self.frozen.take() }
    }

    pub fn thaw(&mut self) {
        drop(self.take_freeze());
    }

    /// The copy to read a group of buffers from, unless that is the device.
    pub fn image_of(&self, group: u64) -> Option<&Arc<Image>> {
        match self.sources.get(&group) {
            Some(RegionBytes::Copy(image)) => Some(image),
            _ => self.image.as_ref(),
        }
    }
}
