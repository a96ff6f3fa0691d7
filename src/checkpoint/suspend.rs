//! Parking the process, and bringing it back.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use super::engine::Engine;
use super::locks::LockTarget;
use super::options::OperationControl;
use super::{SuspendLevel, SuspendOptions};
use crate::error::{Error, ErrorKind, Result, err};
use crate::gate::{Cut, Reach, fresh_id};
use crate::residency::Parked;
use crate::sync::RECHECK;

/// How long a resume on demand waits before it tries again for memory that someone else has.
const RETRY: Duration = Duration::from_millis(250);

#[derive(Clone)]
pub(super) struct Suspension {
    /// Tells this request to suspend from any other.
    pub id: u64,
    level: SuspendLevel,
    /// `None` until a place for the memory has been found.
    pub parked: Option<Arc<Parked>>,
    /// The driver has given up the process's GPUs.
    pub released: bool,
}

impl Engine {
    /// Answers at once, whatever is under way.
    pub fn suspend_level(&self) -> Option<SuspendLevel> {
        self.suspension.lock().as_ref().map(|suspension| suspension.level)
    }

    /// Goes deeper if the runtime is suspended already, and never comes back up.
    pub fn suspend(self: &Arc<Self>, level: SuspendLevel, options: &SuspendOptions) -> Result<()> {
        let _paused = self.arrive()?;
        let control = &options.control.afresh();
        let give_up = || self.check_open().and_then(|()| control.check_waiting());
        give_up()?;
        if level == SuspendLevel::Full {
            self.driver().check_release_process()?;
        }
        // Loads NVIDIA's libraries now, so that a health check does not have to while the driver is locked.
        self.driver().versions();
        let _lock = self.take_lock(LockTarget::Everything, control, &|_| give_up())?;
        let cut = control
            .waiting(|deadline| self.gate().cut(Reach::Process, self.timeout(control), deadline, &give_up))?;

        let before = self.suspension.lock().clone();
        let blank = Suspension { id: 0, level: SuspendLevel::Memory, parked: None, released: false };
        let mut now = Suspension { id: fresh_id(), ..before.clone().unwrap_or(blank) };
        let outcome = self.go_down(&mut now, level, control);
        if let Err(error) = &outcome {
            if before.is_some() {
                // It stays as it was, unless the driver now has to be asked for the process back.
                self.suspension.lock().iter_mut().for_each(|before| before.released = now.released);
                return Err(refused(error, "cannot suspend further"));
            }
            let Err(stuck) = self.come_up(&mut now) else { return Err(refused(error, "cannot suspend")) };
            if error.kind() == ErrorKind::Fatal {
                // The copy may be incomplete, and must not pass for one that can be saved.
                return Err(error.clone());
            }
            log::error!("a suspension that failed could not be undone, and needs a resume: {stuck}");
        }
        self.settle(&cut, now, options.resume_on_demand);
        outcome.map_err(|error| refused(&error, "stuck halfway to suspended; call resume"))
    }

    fn go_down(
        &self,
        suspension: &mut Suspension,
        level: SuspendLevel,
        control: &OperationControl,
    ) -> Result<()> {
        if !self.gate().is_suspended() {
            self.drain_devices(control)?;
            // The driver cannot be asked during the suspension, so record now that all work has finished. Futures
            // complete from that record.
            self.memory.open_heaps().try_for_each(|heap| heap.drain_own())?;
        }
        if suspension.parked.is_none() {
            suspension.parked.insert(Arc::new(Parked::plan(&self.pager)?)).move_out()?;
        }
        if level == SuspendLevel::Full && !suspension.released {
            // A failure may leave the process locked, which asking for it back undoes.
            suspension.released = true;
            self.driver().release_process()?;
        }
        suspension.level = suspension.level.max(level);
        Ok(())
    }

    fn come_up(&self, suspension: &mut Suspension) -> Result<()> {
        let Some(parked) = &suspension.parked else { return Ok(()) };
        if suspension.released {
            self.driver().reclaim_process(&parked.needs())?;
            (suspension.released, suspension.level) = (false, SuspendLevel::Memory);
        }
        parked.move_back()
    }

    /// Keeps the gate shut after the cut.
    fn settle(self: &Arc<Self>, cut: &Cut, suspension: Suspension, on_demand: bool) {
        let (engine, id, asked) = (Arc::downgrade(self), suspension.id, AtomicBool::new(false));
        let wake = move || {
            if asked.swap(true, SeqCst) {
                return;
            }
            let engine = engine.clone();
            let work = move || engine.upgrade().into_iter().for_each(|engine| engine.resume_for_demand(id));
            asked
                .store(std::thread::Builder::new().name("ctxpool-resume".into()).spawn(work).is_ok(), SeqCst);
        };
        *self.suspension.lock() = Some(suspension);
        cut.suspend(on_demand.then(|| Arc::new(wake) as _));
    }

    fn resume_for_demand(&self, id: u64) {
        for attempt in 0u64.. {
            match self.resume_if(|suspension| suspension.id == id) {
                Err(error) if error.kind() == ErrorKind::OutOfMemory => {
                    if attempt == 0 {
                        log::warn!("{error}. Trying again until there is room");
                    }
                    std::thread::sleep(RETRY);
                }
                Err(error) if self.check_open().is_ok() => return log::error!("{error}"),
                _ => return,
            }
        }
    }

    /// Does nothing if the runtime is not suspended.
    pub fn resume(&self) -> Result<()> {
        self.resume_if(|_| true)
    }

    fn resume_if(&self, wanted: impl Fn(&Suspension) -> bool) -> Result<()> {
        let _paused = self.arrive()?;
        let give_up = || self.check_open();
        let _lock = self.take_lock(LockTarget::Resume, &OperationControl::default(), &|_| give_up())?;
        let Some(mut suspension) = self.suspension.lock().clone().filter(wanted) else { return Ok(()) };
        let _parked_lock = loop {
            give_up()?;
            if let Some(parked_lock) = self.parked_lock.try_lock_for(RECHECK) {
                break parked_lock;
            }
        };
        let cut = self.gate().cut(Reach::Process, Duration::MAX, None, &give_up)?;
        let outcome = self.come_up(&mut suspension);
        *self.suspension.lock() = outcome.is_err().then_some(suspension);
        outcome.map_err(|error| refused(&error, "cannot resume, so the runtime stays suspended"))?;
        cut.resume();
        Ok(())
    }
}

/// The driver's refusals become failures of the operation. Shortages and poison keep their kinds.
fn refused(error: &Error, what: &str) -> Error {
    match error.kind() {
        ErrorKind::Driver => err!(Checkpoint, "{what}: {error}"),
        kind => Error::new(kind, format!("{what}: {error}")),
    }
}
