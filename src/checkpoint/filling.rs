//! The order of a restore's or a load's steps: make room, read and verify, and only then take the cut.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::engine::{Engine, ScopeState};
use super::loader::{
    JobPart, Loader, NewBuffers, ReadJob, Requirements, WantedBuffer, are_remote, make_missing,
};
use super::options::OperationControl;
use super::quiesce::{Intent, Quiesced};
use super::results::ProgressTracker;
use crate::error::{Error, ErrorKind, Result};
use crate::gate::{Caller, Paused, ScopeLock};
use crate::memory::{Buffer, Copier, Overwriter};
use crate::parallel;

/// What the wait for room gets beyond a timeout, since even with no one in the way an eviction takes time.
const LEAST_FOR_ROOM: Duration = Duration::from_secs(1);

/// While it waits for the cut, it keeps its regions pinned against others' requests for only this long.
const PINNED_FOR: Duration = Duration::from_millis(100);

pub(super) struct Filling<'a, 'e> {
    pub engine: &'e Engine,
    pub scope: &'a ScopeState,
    pub wanted: &'a [WantedBuffer<'a>],
    pub jobs: &'a [ReadJob<'a>],
    pub by: Overwriter,
    pub staging_limit: u64,
    pub control: &'a OperationControl,
    /// Adds advice to a failure to read the files.
    pub in_the_files: &'a dyn Fn(Error) -> Error,
    /// Has the last word on the files, once they have been read through and before anything changes.
    pub check_read: &'a dyn Fn() -> Result<()>,
}

pub(super) struct Filled<'a> {
    /// In the order in which they were wanted.
    pub buffers: Vec<Buffer>,
    pub copy_time: Duration,
    pub cut_wait: Duration,
    /// `None` for a load that overwrote nothing.
    pub quiesced: Option<Quiesced<'a>>,
    _paused: Option<Paused>,
}

impl<'e> Filling<'_, 'e> {
    /// `lock` is the scope's. It is given up while memory is short, so that the application's listener is free to
    /// use the device, or to checkpoint a scope before it closes it.
    pub fn run(&self, lock: &mut Option<ScopeLock>) -> Result<Filled<'e>> {
        let Filling { engine, scope, wanted, jobs, control, .. } = *self;
        if self.needs_turns()? {
            return self.in_turns();
        }
        let made = self.retrying(|| {
            if lock.is_none() {
                *lock = Some(engine.lock_awake(scope, control)?);
            }
            make_missing(engine, scope, wanted).inspect_err(|_| *lock = None)
        })?;
        let (loader, began) =
            (Loader::prepare(engine, scope, wanted, &made, are_remote(jobs))?, Instant::now());
        let verified = loader.read(jobs, self.staging_limit, control).map_err(self.in_the_files)?;
        (self.check_read)()?;
        if self.by == Overwriter::Load && !loader.overwrites() {
            verified.apply(None)?;
            let (copy_time, cut_wait) = (began.elapsed(), Duration::ZERO);
            return Ok(Filled {
                buffers: loader.buffers,
                copy_time,
                cut_wait,
                quiesced: None,
                _paused: None,
            });
        }

        // The cut waits for leases, and a lease that runs short may be waiting for the memory that is borrowed here, or
        // for the pinned regions' room. So the wait for the cut yields to such a lease: that memory is given back, and
        // the files are read again under the cut.
        let (paused, asked, mut yielding) = (engine.arrive()?, Instant::now(), control.clone());
        let (shared, has_loan, has_pins) =
            (engine.memory.shared.clone(), verified.has_loan(), made.has_pins());
        yielding.also_give_up_if(move || {
            (has_loan && shared.are_loans_wanted())
                || (has_pins && shared.requests.is_contended() && asked.elapsed() > PINNED_FOR)
        });
        let (mut quiesced, verified) = match engine.quiesce(scope, &yielding) {
            Err(error) if error.kind() == ErrorKind::Cancelled && has_pins => {
                drop(verified);
                drop(loader);
                drop((made, paused));
                return self.under_the_cut(began);
            }
            Err(error) if error.kind() == ErrorKind::Cancelled && has_loan => {
                drop(verified);
                (engine.quiesce(scope, control)?, None)
            }
            quiesced => (quiesced?, Some(verified)),
        };
        let cut_wait = asked.elapsed();
        quiesced.drain(Intent::Write, control)?;
        quiesced.freeze();
        let buffers = match verified.filter(|_| loader.is_current()) {
            Some(verified) => verified.apply(Some(self.by)).map(|()| loader.buffers.clone())?,
            None => {
                let loader = Loader::prepare(engine, scope, wanted, &made, are_remote(jobs))?;
                loader
                    .read(jobs, self.staging_limit, control)
                    .map_err(self.in_the_files)?
                    .apply(Some(self.by))?;
                loader.buffers
            }
        };
        quiesced.thaw();
        Ok(Filled {
            buffers,
            copy_time: began.elapsed() - cut_wait,
            cut_wait,
            quiesced: Some(quiesced),
            _paused: paused,
        })
    }

    fn retrying(&self, attempt: impl FnMut() -> Result<NewBuffers>) -> Result<NewBuffers> {
        let give_up = || self.scope.check_open().and_then(|()| self.control.check_waiting());
        let heap = self.engine.memory.devices[self.wanted.first().map_or(0, |first| first.device)].heap();
        self.control.waiting(|deadline| {
            let give_up = || match deadline {
                Some(deadline) if Instant::now() > deadline + LEAST_FOR_ROOM => {
                    Err(self.engine.too_late(self.control, "room on the device"))
                }
                _ => give_up(),
            };
            heap.with_retry_unless(&give_up, attempt)
        })
    }

    /// Whether it fills several evictable scopes that do not fit side by side.
    fn needs_turns(&self) -> Result<bool> {
        if self.engine.memory.shared.names.regions(&self.scope.prefix).len() < 2 {
            return Ok(false);
        }
        let needs = Requirements::of(self.engine, self.scope, self.wanted)?;
        let fits = |heap: &crate::memory::Heap| {
            let present: u64 = needs.regions.values().map(|region| region.share_on(heap.index).blocks).sum();
            needs.missing_on(heap.index).saturating_add(present) <= heap.room_for_regions()
        };
        Ok(needs.regions.len() > 1 && !self.engine.memory.devices.iter().all(|device| fits(device.heap())))
    }

    /// For regions that do not fit side by side: verifies every file without keeping its data, and then fills them one
    /// at a time.
    fn in_turns(&self) -> Result<Filled<'e>> {
        let Filling { engine, scope, jobs, control, .. } = *self;
        let began = Instant::now();
        let total: u64 = jobs.iter().map(ReadJob::bytes).sum();
        let (tracker, copier) =
            (ProgressTracker::new(control, engine.gate(), &scope.prefix, total), Copier::new(&engine.memory));
        parallel::map_on(parallel::readers(are_remote(jobs)), jobs, |scratch, job| {
            job.run(&copier, None, scratch, &tracker)
        })
        .map_err(self.in_the_files)?;
        (self.check_read)()?;
        self.under_the_cut(began)
    }

    /// Takes the cut, and fills one region after another from verified files, each evicting earlier ones.
    fn under_the_cut(&self, began: Instant) -> Result<Filled<'e>> {
        let Filling { engine, scope, wanted, jobs, control, .. } = *self;
        let names = &engine.memory.shared.names;
        let mut turns = BTreeMap::<u64, Vec<usize>>::new();
        for (index, it) in wanted.iter().enumerate() {
            let region = names.region_of(&format!("{}{}", scope.prefix, it.name));
            turns.entry(region.map_or(0, |region| region.id)).or_default().push(index);
        }

        let (paused, asked) = (engine.arrive()?, Instant::now());
        let mut quiesced = engine.quiesce(scope, control)?;
        let (cut_wait, mut buffers) = (asked.elapsed(), BTreeMap::new());
        quiesced.drain(Intent::Write, control)?;
        for indices in turns.values() {
            let own: Vec<WantedBuffer> = indices.iter().map(|&index| wanted[index]).collect();
            let part = |part: &JobPart| JobPart {
                buffer: part.buffer.and_then(|index| indices.binary_search(&index).ok()),
                ..*part
            };
            let narrowed = jobs
                .iter()
                .map(|job| ReadJob { input: job.input, parts: job.parts.iter().map(part).collect() });
            let jobs: Vec<ReadJob> =
                narrowed.filter(|job| job.parts.iter().any(|part| part.buffer.is_some())).collect();
            // The application's listener may be called, and has to pass the cut.
            let callback = engine.gate().callback(Caller::current().id, scope.prefix.clone());
            let made = self.retrying(|| make_missing(engine, scope, &own))?;
            drop(callback);
            quiesced.freeze();
            let loader = Loader::prepare(engine, scope, &own, &made, are_remote(&jobs))?;
            loader.trusting(&jobs).apply(Some(self.by))?;
            quiesced.thaw();
            buffers.extend(indices.iter().zip(loader.buffers));
        }
        let buffers = buffers.into_values().collect();
        Ok(Filled {
            buffers,
            copy_time: began.elapsed() - cut_wait,
            cut_wait,
            quiesced: Some(quiesced),
            _paused: paused,
        })
    }
}
