//! Moving bytes off the devices and back, while their addresses stay: for one evictable scope, or for a suspension.
//!
//! Whoever needs a region or room puts a request in [`RoomRequests`](crate::memory::RoomRequests). A worker then makes
//! a [`plan`] of all the requests, which starts [`moves`], and plans again when each has ended. The phases that a
//! region goes through are described with [`Region`].
//!
//! Workers call the driver without a pass. A suspension and the close stop them first.

mod amounts;
mod background;
mod copies;
mod estimate;
mod image;
mod index;
mod moves;
mod parked;
mod plan;
mod shortage;
mod spill;
mod victims;

use std::collections::{HashMap, VecDeque};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, OnceLock, Weak};
use std::task::Waker;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

pub(crate) use image::Image;
pub(crate) use moves::Moved;
pub(crate) use parked::Parked;

use crate::error::{Detail, Error, Result};
use crate::gate::Backoff;
use crate::memory::{Memory, Pager, Pin, PressureStage, Queued, Region, Residency, ResidencyStats, Verdict};
use amounts::Amounts;
use copies::HostCopies;
use index::RegionIndex;
use moves::Move;

/// A worker ends after this long with nothing to do.
const LINGER: Duration = Duration::from_secs(1);

type Observer = Box<dyn Fn(&Moved<'_>) + Send + Sync>;

pub(crate) struct RegionPager {
    this: Weak<RegionPager>,
    memory: Arc<Memory>,
    copies: HostCopies,
    regions: RegionIndex,
    /// Held while a plan is made, and while a move takes effect.
    planner: Mutex<PlannerState>,
    move_ended: Condvar,
    /// A worker is on its way to make a plan.
    worker_requested: AtomicBool,
    idle_workers: (Mutex<()>, Condvar),
    observer: OnceLock<Observer>,
}

/// The state that is carried from one plan to the next.
#[derive(Default)]
struct PlannerState {
    /// Moves that no worker has taken yet, and how many have been taken and have not ended.
    moves: VecDeque<Move>,
    running: usize,
    /// By region: the room that each eviction under way will leave.
    leaving: HashMap<u64, Amounts>,
    /// By region: where each wake under way is from.
    arriving: HashMap<u64, Residency>,
    draining: HashMap<u64, Arc<Region>>,
    /// An eviction has left pieces mapped, which a wake may not have taken.
    has_spares: bool,
    /// By region: its latest move, if that failed.
    failures: HashMap<u64, FailedMove>,
    /// By region: when its eviction was put off, because host memory was full and another move or a snapshot was about
    /// to free some.
    postponed: HashMap<u64, Instant>,
    /// How many moves have ended well.
    successes: u64,
    /// The application is being asked to free memory.
    relieving: bool,
    /// Spaces out the garbage collections that look for leaked buffers. It starts again when `leaks`, the heaps' count
    /// of those found, changes.
    collections: Backoff,
    leaks: u64,
    mode: Mode,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Mode {
    #[default]
    Running,
    /// For a suspension. No move starts, and requests wait.
    Paused,
    /// Every request fails.
    Closed,
}

impl PlannerState {
    fn wakes_from(&self, place: Residency) -> usize {
        self.arriving.values().filter(|&&from| from == place).count()
    }

    fn set_mode_unless_closed(&mut self, mode: Mode) {
        if self.mode != Mode::Closed {
            self.mode = mode;
        }
    }
}

struct FailedMove {
    at: Instant,
    error: Error,
    waking: bool,
    /// How many in a row.
    count: u32,
}

/// Where a region's bytes can be read, for as long as this is kept.
pub(crate) enum RegionBytes {
    Device { _pin: Pin },
    Copy(Arc<Image>),
}

impl RegionPager {
    pub fn new(memory: Arc<Memory>, spill_to: Option<&Path>) -> Result<Arc<RegionPager>> {
        let copies = HostCopies::new(memory.clone(), spill_to)?;
        let pager = Arc::new_cyclic(|this| RegionPager {
            this: this.clone(),
            memory,
            copies,
            regions: RegionIndex::default(),
            planner: Mutex::default(),
            move_ended: Condvar::new(),
            worker_requested: AtomicBool::new(false),
            idle_workers: Default::default(),
            observer: OnceLock::new(),
        });
        pager.memory.shared.requests.set_pager(Arc::downgrade(&pager) as Weak<_>);
        Ok(pager)
    }

    /// Sets who hears of each move. It must not block.
    #[cfg(feature = "jvm")]
    pub fn observe(&self, observer: impl Fn(&Moved<'_>) + Send + Sync + 'static) {
        let _ = self.observer.set(Box::new(observer));
    }

    /// Where to read a region without waking it. The caller keeps writers out. `None` if the region has closed and its
    /// copy has gone.
    pub fn source(&self, region: &Arc<Region>) -> Option<RegionBytes> {
        loop {
            // The region may be away at the first look, and have woken and lost its copy by the second. Then look
            // again.
            let source = region
                .pin_to_read()
                .map(|pin| RegionBytes::Device { _pin: pin })
                .or_else(|| self.copies.of_absent(region).map(RegionBytes::Copy));
            if source.is_some() || region.status().ended {
                return source;
            }
        }
    }

    /// The sum over every region there has been.
    pub fn stats(&self) -> ResidencyStats {
        self.follow_news();
        self.regions.stats()
    }

    /// Takes in the regions that have been made, and lets go of those that have ended.
    pub fn follow_news(&self) {
        for ended in self.regions.follow(&self.memory.shared.requests) {
            self.copies.forget(&ended);
        }
    }

    /// Called many times a second. Nothing else tells the pager that a buffer was freed or that a request has timed
    /// out.
    pub fn tick(&self) {
        if !self.memory.shared.requests.is_empty() {
            self.review();
        }
    }

    fn serve(this: &Weak<RegionPager>) {
        while let Some(pager) = this.upgrade().filter(|pager| pager.work()) {
            let (lock, requested) = &pager.idle_workers;
            if requested.wait_for(&mut lock.lock(), LINGER).timed_out() {
                return;
            }
        }
    }

    /// Plans and moves until there is nothing to do. Returns false once closed.
    fn work(&self) -> bool {
        loop {
            let mut planner = self.planner.lock();
            self.worker_requested.store(false, SeqCst);
            let changed = self.plan(&mut planner);
            let (next, more, closed) =
                (planner.moves.pop_front(), !planner.moves.is_empty(), planner.mode == Mode::Closed);
            planner.running += usize::from(next.is_some());
            drop(planner);
            if more {
                self.review();
            }
            changed.into_iter().for_each(Waker::wake);
            match next {
                Some(next) => self.carry_out(next),
                None => return !closed,
            }
        }
    }

    /// Asks the application to free memory for a request that no eviction can meet. Its listener may take long, or
    /// close the runtime, so nothing waits for this thread.
    fn report_pressure(&self, planner: &mut PlannerState, request: &Arc<Queued>) {
        let (this, own) = (self.this.clone(), request.clone());
        let relieve = move || {
            let Some(pager) = this.upgrade() else { return };
            let (gate, mut step) = (&pager.memory.shared.gate, Some(0));
            gate.release_scratch();
            while let Some(next) = step {
                let changed = pager.plan(&mut pager.planner.lock());
                pager.review();
                changed.into_iter().for_each(Waker::wake);
                let verdict = own.progress.lock().verdict.clone();
                let Verdict::Short(error) = verdict else { break };
                let Detail::Shortage { device, bytes } = error.detail() else { break };
                let relieve =
                    std::panic::AssertUnwindSafe(|| gate.embedder().relieve(device, bytes, next, true));
                step = std::panic::catch_unwind(relieve).unwrap_or(None);
            }
            own.progress.lock().pressure = PressureStage::Asked;
            pager.planner.lock().relieving = false;
            pager.review();
        };
        request.progress.lock().pressure = PressureStage::Asking;
        planner.relieving =
            std::thread::Builder::new().name("ctxpool-pressure".into()).spawn(relieve).is_ok();
        if !planner.relieving {
            request.progress.lock().pressure = PressureStage::Asked;
        }
    }

    /// Starts no more moves, and waits for those under way.
    fn pause(&self) {
        let mut planner = self.planner.lock();
        planner.set_mode_unless_closed(Mode::Paused);
        planner.draining.drain().for_each(|(_, region)| region.set_draining(false));
        while let Some(next) = planner.moves.pop_front() {
            planner.running += 1;
            parking_lot::MutexGuard::unlocked(&mut planner, || self.carry_out(next));
        }
        self.move_ended.wait_while(&mut planner, |planner| planner.running > 0);
    }

    fn unpause(&self) {
        self.planner.lock().set_mode_unless_closed(Mode::Running);
        self.tick();
    }

    /// Fails every request, and gives up the copies. The gate is closed.
    pub fn close(&self) {
        self.planner.lock().mode = Mode::Closed;
        self.pause();
        self.work();
        self.idle_workers.1.notify_all();
        self.regions.clear();
        self.copies.close();
    }
}

impl Pager for RegionPager {
    fn review(&self) {
        if !self.worker_requested.swap(true, SeqCst) && !self.idle_workers.1.notify_one() {
            let this = self.this.clone();
            let worker = std::thread::Builder::new()
                .name("ctxpool-pager".into())
                .spawn(move || RegionPager::serve(&this));
            // The next tick tries again.
            if worker.is_err() {
                self.worker_requested.store(false, SeqCst);
            }
        }
    }

    fn make_host_room(&self, bytes: u64) {
        if let Err(error) = self.copies.make_room(bytes) {
            log::warn!("{error}");
        }
    }
}
