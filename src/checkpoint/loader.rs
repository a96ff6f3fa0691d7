//! Filling named buffers from files, all or nothing: the work that a restore and a load share.
//!
//! A buffer that does not exist yet is read into directly, and gets its name only at the end. One that does
//! exist is live data, and is left alone until every file has been read through once: its new content waits in
//! spare device memory, or else is read a second time.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::engine::{Engine, Overwriter, Quiesced, ScopeState};
use super::locks::OperationLock;
use super::options::Control;
use super::results::ProgressTracker;
use crate::backend::{Span, Transfer};
use crate::dtype::DType;
use crate::error::{Result, ensure, err};
use crate::gate::Touch;
use crate::memory::{Buffer, Heap, Kind, Names, Route, Target, TempMemory, enqueue};
use crate::parallel;
use crate::store::fs::File;
use crate::store::io::{Aligned, PIECE};
use crate::store::manifest::ShardRecord;
use crate::store::shard::ShardReader;
use crate::stream::Marks;

/// A buffer that the files hold.
pub(super) struct Wanted<'a> {
    /// Within the scope.
    pub name: &'a str,
    pub dtype: DType,
    pub shape: &'a [u64],
    /// Where to make it if it is missing.
    pub device: usize,
    pub address: Option<u64>,
}

/// What one thread reads in one go.
pub(super) struct ReadJob<'a> {
    pub input: JobInput<'a>,
    /// Back to back in the input: an index into the wanted buffers, an offset in that buffer, and a length.
    pub parts: Vec<(usize, u64, u64)>,
}

pub(super) enum JobInput<'a> {
    Shard {
        generation: &'a Path,
        record: &'a ShardRecord,
    },
    /// Someone else's file, which has no checksums, from this offset on.
    Plain {
        path: &'a Path,
        offset: u64,
    },
}

/// Fills the front of a slice and says how far. 0 is the end.
type Reader<'a> = Box<dyn FnMut(&mut [u8]) -> Result<usize> + 'a>;

impl ReadJob<'_> {
    fn bytes(&self) -> u64 {
        self.parts.iter().map(|part| part.2).sum()
    }

    /// Reads the job's bytes to the targets, or with none just reads them.
    fn run(
        &self,
        engine: &Engine,
        to: Option<&[Target]>,
        scratch: &mut Aligned,
        tracker: &ProgressTracker,
    ) -> Result<()> {
        let mut read: Reader<'_> = match self.input {
            JobInput::Shard { generation, record } => {
                let mut reader = ShardReader::open(generation, record, scratch)?;
                Box::new(move |into| reader.read(into))
            }
            JobInput::Plain { path, mut offset } => {
                let (file, end) = (File::open(path, true)?.0, offset + self.bytes());
                Box::new(move |into| {
                    let count = (end - offset).min(into.len() as u64) as usize;
                    file.read(&mut into[..count], count, offset)?;
                    offset += count as u64;
                    Ok(count)
                })
            }
        };
        let mut source = |into: &mut [u8]| read(into).and_then(|count| tracker.add(count).map(|()| count));
        match to {
            Some(targets) => engine.copier.fill(targets, &mut source),
            None => {
                let room = scratch.at_least(PIECE);
                while source(room)? > 0 {}
                Ok(())
            }
        }
    }
}

/// The buffers that are being filled, in the order in which they were wanted.
pub(super) struct Loader<'a> {
    engine: &'a Engine,
    scope: &'a ScopeState,
    pub buffers: Vec<Buffer>,
    is_live: Vec<bool>,
    under_cut: bool,
}

/// A wanted buffer's full name, and the buffer of that name if there is one.
type Found = (Arc<str>, Option<Buffer>);

fn find(engine: &Engine, scope: &ScopeState, wanted: &[Wanted<'_>]) -> Result<Vec<Found>> {
    let find = |Wanted { name, dtype, shape, .. }: &Wanted<'_>| {
        let full: Arc<str> = format!("{}{name}", scope.prefix).into();
        Names::check(name).and_then(|()| Names::check(&full)).map_err(|why| {
            let start: String = name.chars().take(40).collect();
            err!(Checkpoint, "cannot make a buffer called {start:?}: {why}")
        })?;
        let existing = engine.memory.shared.names.get(&full);
        if let Some(buffer) = &existing {
            ensure!(
                (buffer.dtype(), buffer.shape()) == (*dtype, *shape),
                Checkpoint,
                "the buffer {buffer} was saved as {dtype}{shape:?}; close it, or allocate it that way. \
                 Nothing has changed"
            );
        }
        Ok((full, existing))
    };
    wanted.iter().map(find).collect()
}

/// Makes the buffers that were not found, each by way of `attempt`.
fn make(
    engine: &Engine,
    found: &mut [Found],
    wanted: &[Wanted<'_>],
    mut attempt: impl FnMut(&Heap, &dyn Fn() -> Result<Buffer>) -> Result<Buffer>,
) -> Result<()> {
    // Those that can have their old addresses go first, so that none is displaced by one that cannot.
    let mut earlier_uses = Marks::default();
    for at_old_address in [true, false] {
        for ((full, slot), wanted) in found.iter_mut().zip(wanted) {
            if slot.is_some() || (at_old_address && wanted.address.is_none()) {
                continue;
            }
            let device = &engine.memory.devices[wanted.device];
            let address = wanted.address.filter(|_| at_old_address);
            let create =
                || device.create(Kind::Named, Some(full.clone()), wanted.dtype, wanted.shape, address);
            let buffer = attempt(device.heap(), &create)?;
            earlier_uses.merge(&buffer.tracker().birth());
            *slot = address.is_none_or(|address| address == buffer.span().address).then_some(buffer);
        }
    }
    earlier_uses.synchronize()
}

/// Makes the missing buffers, without naming them yet, and leaves `None` for the others.
///
/// This comes before the cut, and gives `lock` up while memory is short, so the application's listener is free
/// to use the device, or to checkpoint a scope before it closes it. On success the lock is held again.
pub(super) fn make_missing(
    engine: &Engine,
    scope: &ScopeState,
    wanted: &[Wanted<'_>],
    control: &Control,
    lock: &mut Option<OperationLock>,
) -> Result<Vec<Option<Buffer>>> {
    let mut found = find(engine, scope, wanted)?;
    let existed: Vec<bool> = found.iter().map(|(_, existing)| existing.is_some()).collect();
    make(engine, &mut found, wanted, |heap, create| {
        heap.with_retry(|| {
            if lock.is_none() {
                *lock = Some(engine.lock_awake(scope, control)?);
            }
            create().inspect_err(|_| *lock = None)
        })
    })?;
    Ok(found.into_iter().zip(existed).map(|((_, buffer), existed)| buffer.filter(|_| !existed)).collect())
}

impl<'a> Loader<'a> {
    /// Finds the buffers that exist, and takes the others from [`make_missing`]. Only under the cut may any exist.
    pub fn prepare(
        engine: &'a Engine,
        scope: &'a ScopeState,
        wanted: &[Wanted<'_>],
        made: Vec<Option<Buffer>>,
        under_cut: bool,
    ) -> Result<Loader<'a>> {
        let mut found = find(engine, scope, wanted)?;
        if let Some(buffer) = found.iter().find_map(|(_, it)| it.as_ref()).filter(|_| !under_cut) {
            return Err(Names::taken(buffer));
        }
        let is_live = found.iter().map(|(_, existing)| existing.is_some()).collect();
        found.iter_mut().zip(made).for_each(|((_, slot), made)| *slot = slot.take().or(made));
        // Those that were closed meanwhile. It is too late to ask the application for room.
        make(engine, &mut found, wanted, |_, create| create())?;
        let buffers = found.into_iter().filter_map(|(_, it)| it).collect();
        Ok(Loader { engine, scope, buffers, is_live, under_cut })
    }

    /// Reads everything and changes nothing that anyone can see. Without a cut there are no live buffers.
    pub fn read<'b>(
        &'b self,
        quiesced: Option<&mut Quiesced<'_>>,
        jobs: &'b [ReadJob<'b>],
        staging_limit: u64,
        control: &Control,
    ) -> Result<Verified<'b>> {
        let (engine, started) = (self.engine, Instant::now());
        if let Some(quiesced) = quiesced {
            quiesced.drain(engine)?;
            quiesced.freeze(engine);
        }
        self.buffers.iter().try_for_each(Buffer::check_open)?;
        let mut staging = self.stage(jobs, staging_limit)?;
        let twice: Vec<&ReadJob> =
            jobs.iter().zip(&staging.targets).filter(|it| it.1.is_none()).map(|it| it.0).collect();
        let total = jobs.iter().chain(twice.iter().copied()).map(ReadJob::bytes).sum();
        let tracker = ProgressTracker::new(control, engine.gate(), total);
        let first: Vec<_> = jobs.iter().zip(std::mem::take(&mut staging.targets)).collect();
        engine.copier.finishing(|| {
            parallel::map(&first, |scratch, (job, to)| job.run(engine, to.as_deref(), scratch, &tracker))
        })?;
        Ok(Verified { loader: self, staging, twice, tracker, started })
    }

    fn target(&self, &(index, offset, bytes): &(usize, u64, u64)) -> Target {
        let buffer = &self.buffers[index];
        Target { device: buffer.device(), span: Span { address: buffer.span().address + offset, bytes } }
    }

    /// Borrows memory for as many whole jobs as there is room for.
    fn stage(&self, jobs: &[ReadJob<'_>], limit: u64) -> Result<StagedWrites> {
        let devices = &self.engine.memory.devices;
        let needs = |job: &ReadJob<'_>| {
            let mut needs = vec![0u64; devices.len()];
            for part in job.parts.iter().filter(|part| self.is_live[part.0]) {
                needs[self.buffers[part.0].device()] += part.2;
            }
            needs.iter_mut().for_each(|bytes| *bytes = bytes.next_multiple_of(256));
            needs
        };
        let needs: Vec<Vec<u64>> = jobs.iter().map(needs).collect();
        let (mut staged, mut temps, mut next) = (vec![true; jobs.len()], Vec::new(), vec![0; devices.len()]);
        for (device, heap) in devices.iter().map(|device| device.heap()).enumerate() {
            if needs.iter().all(|needs| needs[device] == 0) {
                continue;
            }
            let (room, mut bytes) = (TempMemory::room(heap, limit)?, 0);
            for (staged, needs) in staged.iter_mut().zip(&needs) {
                *staged &= bytes + needs[device] <= room;
                bytes += if *staged { needs[device] } else { 0 };
            }
            match (bytes > 0).then(|| TempMemory::borrow(heap, bytes)).transpose()?.flatten() {
                Some(temp) => {
                    next[device] = temp.address();
                    temps.push(temp);
                }
                None => staged.iter_mut().zip(&needs).for_each(|(staged, it)| *staged &= it[device] == 0),
            }
        }

        let mut copies = vec![Vec::new(); devices.len()];
        let mut place = |job: &ReadJob<'_>| {
            next.iter_mut().for_each(|address| *address = address.next_multiple_of(256));
            let divert = |part| {
                let mut target = self.target(part);
                if self.is_live[part.0] && part.2 > 0 {
                    let from = next[target.device];
                    copies[target.device].push(Transfer { from, to: target.span.address, bytes: part.2 });
                    (target.span.address, next[target.device]) = (from, from + part.2);
                }
                target
            };
            job.parts.iter().map(divert).collect()
        };
        let targets = jobs.iter().zip(staged).map(|(job, staged)| staged.then(|| place(job))).collect();
        Ok(StagedWrites { targets, copies, _temps: temps })
    }
}

struct StagedWrites {
    /// Where each job is read to at first. `None` for one that has to be read twice.
    targets: Vec<Option<Vec<Target>>>,
    /// For each device, from the spare memory to the live buffers.
    copies: Vec<Vec<Transfer>>,
    _temps: Vec<TempMemory>,
}

/// Every file has been read, and found whole.
pub(super) struct Verified<'a> {
    loader: &'a Loader<'a>,
    staging: StagedWrites,
    twice: Vec<&'a ReadJob<'a>>,
    tracker: ProgressTracker,
    started: Instant,
}

impl Verified<'_> {
    /// Overwrites the live buffers and names the new ones, and returns the time since reading began. Under
    /// the cut, the scope counts as torn until the caller says otherwise.
    pub fn apply(self, by: Overwriter) -> Result<Duration> {
        let Loader { engine, scope, buffers, is_live, under_cut } = self.loader;
        scope.check_open()?;
        if *under_cut {
            engine.torn.lock().push((scope.prefix.clone(), by));
        }
        engine.copier.finishing(|| {
            for (device, copies) in self.staging.copies.iter().enumerate().filter(|it| !it.1.is_empty()) {
                enqueue(&*engine.copier.stream(device)?, copies.iter().copied(), Route::WithinDevice)?;
            }
            parallel::map(&self.twice, |scratch, job| {
                let targets: Vec<Target> = job.parts.iter().map(|part| self.loader.target(part)).collect();
                job.run(engine, Some(&targets), scratch, &self.tracker)
            })
        })?;
        let elapsed = self.started.elapsed();

        let new: Vec<Buffer> =
            buffers.iter().zip(is_live).filter(|it| !it.1).map(|it| it.0.clone()).collect();
        let enter = |first: &Buffer| engine.gate().enter(first.device(), Touch::Names(&scope.prefix));
        let _pass = new.first().filter(|_| !under_cut).map(enter).transpose()?;
        let names = &engine.memory.shared.names;
        names.insert(&new)?;
        scope.check_open().inspect_err(|_| new.iter().for_each(|buffer| names.discard(buffer)))?;
        Ok(elapsed)
    }
}
