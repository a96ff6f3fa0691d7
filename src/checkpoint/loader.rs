//! Filling named buffers from files, all or nothing: the work that a restore and a load share.
//!
//! A buffer that does not exist yet is read into directly, and gets its name only at the end. One that does
//! exist is live data, and is left alone until every file has been read through once: its new content waits in
//! spare device memory, or else is read a second time.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::engine::{Engine, ScopeState};
use super::options::OperationControl;
use super::results::ProgressTracker;
use crate::backend::{Span, Transfer};
use crate::dtype::DType;
use crate::error::{Detail, Result, ensure, err};
use crate::gate::Caller;
use crate::gate::Touch;
use crate::memory::{
    Buffer, Copier, Destination, Need, Overwriter, Pin, Region, Route, TempMemory, block_size, enqueue,
    is_impatient,
};
use crate::parallel;
use crate::prefix::{ByPrefix, PrefixMap, check_name};
use crate::store::contract::Shards;
use crate::store::io::{Aligned, PIECE};
use crate::store::manifest::ShardRecord;
use crate::store::model::ModelFile;
use crate::store::model::floats::{Conversion, ConvertingReader};
use crate::store::shard::ShardReader;
use crate::stream::Marks;

/// A buffer that the files hold.
#[derive(Clone, Copy)]
pub(super) struct WantedBuffer<'a> {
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
    /// Back to back in the input.
    pub parts: Vec<JobPart>,
}

/// A range of one buffer.
#[derive(Clone, Copy)]
pub(super) struct JobPart {
    /// Its index among the wanted buffers. With none, the bytes are read and passed over.
    pub buffer: Option<usize>,
    pub offset: u64,
    pub bytes: u64,
}

#[derive(Clone, Copy)]
pub(super) enum JobInput<'a> {
    Shard {
        generation: &'a dyn Shards,
        record: &'a ShardRecord,
    },
    /// Someone else's file, which has no checksums, from this offset on.
    Plain {
        file: &'a ModelFile,
        offset: u64,
        /// With one, the job's parts count bytes of the new type.
        conversion: Option<Conversion>,
    },
}

/// Fills the front of a slice and says how far. 0 is the end.
type Reader<'a, T = usize> = Box<dyn FnMut(&mut [u8]) -> Result<T> + 'a>;

/// Whether these jobs, which are all of one checkpoint or model, read from a network.
pub(super) fn are_remote(jobs: &[ReadJob<'_>]) -> bool {
    jobs.first().is_some_and(|job| match job.input {
        JobInput::Shard { generation, .. } => generation.is_remote(),
        JobInput::Plain { file, .. } => file.is_remote(),
    })
}

impl ReadJob<'_> {
    pub fn bytes(&self) -> u64 {
        self.parts.iter().map(|part| part.bytes).sum()
    }

    /// Reads the job's bytes to the targets, or with none just reads them.
    pub fn run(
        &self,
        copier: &Copier,
        to: Option<&[Destination]>,
        scratch: &mut Aligned,
        tracker: &ProgressTracker,
    ) -> Result<()> {
        let mut read: Reader<'_> = match self.input {
            JobInput::Shard { generation, record } => {
                let mut reader = ShardReader::open(generation, record, scratch)?;
                Box::new(move |into| reader.read(into))
            }
            JobInput::Plain { file, offset, conversion } => {
                let mut left = self.bytes();
                let stored = conversion.map_or(left, |it| left / it.to.size() * it.from.size());
                let mut reader = file.reader(offset..offset + stored)?;
                let mut fill: Reader<'_, ()> = match conversion {
                    Some(conversion) => {
                        let mut reader = ConvertingReader::new(reader, conversion);
                        Box::new(move |into| reader.read(into))
                    }
                    None => Box::new(move |into| reader.read(into)),
                };
                Box::new(move |into| {
                    let count = left.min(into.len() as u64) as usize;
                    left -= count as u64;
                    fill(&mut into[..count]).map(|()| count)
                })
            }
        };
        let mut source = |into: &mut [u8]| read(into).and_then(|count| tracker.add(count).map(|()| count));
        match to {
            Some(targets) => copier.fill(targets, &mut source),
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
    copier: Copier,
    threads: usize,
}

/// A wanted buffer's full name, and the buffer of that name if there is one.
type NameAndBuffer = (Arc<str>, Option<Buffer>);

fn find(engine: &Engine, scope: &ScopeState, wanted: &[WantedBuffer<'_>]) -> Result<Vec<NameAndBuffer>> {
    let find = |WantedBuffer { name, dtype, shape, .. }: &WantedBuffer<'_>| {
        let full: Arc<str> = format!("{}{name}", scope.prefix).into();
        check_name(name).and_then(|()| check_name(&full)).map_err(|why| {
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

/// The buffers that were missing, still without names, and the pins that keep every region of the wanted ones resident.
pub(super) struct NewBuffers {
    buffers: Vec<Option<Buffer>>,
    pins: PrefixMap<Pin>,
}

impl NewBuffers {
    pub fn has_pins(&self) -> bool {
        !self.pins.is_empty()
    }
}

/// What filling these buffers needs.
pub(super) struct Requirements {
    pub regions: PrefixMap<Arc<Region>>,
    /// The missing buffers' blocks, by device and by region, where 0 is none.
    pub missing: BTreeMap<(usize, u64), u64>,
    found: Vec<NameAndBuffer>,
}

impl Requirements {
    pub fn of(engine: &Engine, scope: &ScopeState, wanted: &[WantedBuffer<'_>]) -> Result<Requirements> {
        let (found, names) = (find(engine, scope, wanted)?, &engine.memory.shared.names);
        let (mut regions, mut missing) = (PrefixMap::new(), BTreeMap::<_, u64>::new());
        let has_regions = names.has_regions();
        for ((full, existing), wanted) in found.iter().zip(wanted) {
            let region = if has_regions { names.region_of(full) } else { None };
            if existing.is_none() {
                let sum = missing
                    .entry((wanted.device, region.as_ref().map_or(0, |region| region.id)))
                    .or_default();
                *sum = sum.saturating_add(block_size(wanted.dtype.bytes_for(wanted.shape)?));
            }
            regions.extend(region.map(|region| (region.prefix.clone(), region)));
        }
        Ok(Requirements { regions, missing, found })
    }

    pub fn missing_on(&self, device: usize) -> u64 {
        self.missing.range((device, 0)..(device + 1, 0)).fold(0, |sum, (_, &bytes)| sum.saturating_add(bytes))
    }
}

/// Makes all of the missing buffers or none, so that nothing is held while [`crate::memory::Heap::with_retry`] waits.
pub(super) fn make_missing(
    engine: &Engine,
    scope: &ScopeState,
    wanted: &[WantedBuffer<'_>],
) -> Result<NewBuffers> {
    let needs = Requirements::of(engine, scope, wanted)?;
    let heap = |device: usize| engine.memory.devices[device].heap();
    let attempt = || {
        let mut pins = PrefixMap::new();
        for mut pin in Region::pin_all(needs.regions.values())? {
            pin.note(None, true);
            pins.insert(pin.region().prefix.clone(), pin);
        }
        let devices: BTreeSet<usize> = needs.missing.keys().map(|&(device, _)| device).collect();
        for device in devices {
            let (bytes, unspent) = (needs.missing_on(device), heap(device).reserved_and_unspent().1);
            heap(device).check_room(bytes)?;
            // A model that is loaded beside requests leaves them what they have reserved, as a wake does.
            if unspent > 0
                && !pins.is_empty()
                && !is_impatient(engine.gate(), &[Caller::current().id])
                && heap(device).check_room(bytes + unspent).is_err()
            {
                return Err(heap(device).no_room(bytes));
            }
        }
        if wanted.iter().all(|it| it.address.is_none()) {
            let mut in_regions = needs.missing.iter().filter(|((_, region), _)| *region != 0);
            in_regions.try_for_each(|(&(device, region), &bytes)| heap(device).map_ahead(region, bytes))?;
        }
        let mut found = needs.found.clone();
        make(engine, &mut found, wanted, &pins)?;
        let made = found
            .into_iter()
            .zip(&needs.found)
            .map(|((_, buffer), (_, before))| buffer.filter(|_| before.is_none()));
        Ok(NewBuffers { buffers: made.collect(), pins })
    };
    attempt().map_err(|error: crate::Error| match error.detail() {
        Detail::Shortage { device, .. } => {
            Need::attach(&heap(device).no_room(needs.missing_on(device)), needs.regions.values())
        }
        _ => error,
    })
}

/// Makes the buffers that were not found.
fn make(
    engine: &Engine,
    found: &mut [NameAndBuffer],
    wanted: &[WantedBuffer<'_>],
    pins: &PrefixMap<Pin>,
) -> Result<()> {
    // Those that can have their old addresses go first, so that none is displaced by one that cannot.
    let mut earlier_uses = Marks::default();
    for at_old_address in [true, false] {
        for ((full, slot), wanted) in found.iter_mut().zip(wanted) {
            if slot.is_some() || (at_old_address && wanted.address.is_none()) {
                continue;
            }
            let (device, address) =
                (&engine.memory.devices[wanted.device], wanted.address.filter(|_| at_old_address));
            let region = pins.above(full).next().map(|(_, pin)| pin.region());
            let buffer = device.create_named(full.clone(), region, wanted.dtype, wanted.shape, address)?;
            earlier_uses.merge(&buffer.tracker().birth());
            *slot = address.is_none_or(|address| address == buffer.span().address).then_some(buffer);
        }
    }
    earlier_uses.synchronize()
}

impl<'a> Loader<'a> {
    /// Finds the buffers that exist now, and takes the others from `made`.
    pub fn prepare(
        engine: &'a Engine,
        scope: &'a ScopeState,
        wanted: &[WantedBuffer<'_>],
        made: &'a NewBuffers,
        is_remote: bool,
    ) -> Result<Loader<'a>> {
        let mut found = find(engine, scope, wanted)?;
        for region in found.iter().filter_map(|(_, existing)| existing.as_ref()?.region()) {
            let is_pinned = made.pins.get(&region.prefix).is_some_and(|pin| pin.region().id == region.id);
            ensure!(
                is_pinned,
                InvalidState,
                "scope {:?} was opened anew meanwhile. Nothing has changed",
                region.name()
            );
        }
        let is_live = found.iter().map(|(_, existing)| existing.is_some()).collect();
        found
            .iter_mut()
            .zip(&made.buffers)
            .for_each(|((_, slot), made)| *slot = slot.take().or_else(|| made.clone()));
        // Makes again the buffers that were closed since `made` was. This may be under the cut, so a shortage is not
        // retried.
        make(engine, &mut found, wanted, &made.pins)?;
        let buffers = found.into_iter().filter_map(|(_, it)| it).collect();
        let copier = Copier::new(&engine.memory);
        let copier = if is_remote { copier.for_a_network() } else { copier };
        Ok(Loader { engine, scope, buffers, is_live, copier, threads: parallel::readers(is_remote) })
    }

    pub fn overwrites(&self) -> bool {
        self.is_live.contains(&true)
    }

    /// Whether no name has come or gone among its buffers since it was prepared.
    pub fn is_current(&self) -> bool {
        let names = &self.engine.memory.shared.names;
        self.buffers.iter().zip(&self.is_live).all(|(buffer, &is_live)| {
            names
                .get(buffer.name().unwrap_or_default())
                .map_or(!is_live, |now| now.shares_memory_with(buffer))
        })
    }

    /// Reads everything, and touches no live buffer.
    pub fn read<'b>(
        &'b self,
        jobs: &'b [ReadJob<'b>],
        staging_limit: u64,
        control: &OperationControl,
    ) -> Result<Verified<'b>> {
        let mut staging = self.stage(jobs, staging_limit)?;
        let twice: Vec<&ReadJob> =
            jobs.iter().zip(&staging.targets).filter(|it| it.1.is_none()).map(|it| it.0).collect();
        let total = jobs.iter().chain(twice.iter().copied()).map(ReadJob::bytes).sum();
        let tracker = ProgressTracker::new(control, self.engine.gate(), &self.scope.prefix, total);
        let first: Vec<_> = jobs.iter().zip(std::mem::take(&mut staging.targets)).collect();
        self.copier.finishing(|| {
            parallel::map_on(self.threads, &first, |scratch, (job, to)| {
                job.run(&self.copier, to.as_deref(), scratch, &tracker)
            })
        })?;
        Ok(Verified { loader: self, staging, twice, tracker })
    }

    /// For files that have been verified already, and are now read straight into place.
    pub fn trusting<'b>(&'b self, jobs: &'b [ReadJob<'b>]) -> Verified<'b> {
        let tracker =
            ProgressTracker::new(&OperationControl::default(), self.engine.gate(), &self.scope.prefix, 0);
        Verified { loader: self, staging: StagedWrites::default(), twice: jobs.iter().collect(), tracker }
    }

    fn target(&self, &JobPart { buffer, offset, bytes }: &JobPart) -> Destination {
        match buffer.map(|index| &self.buffers[index]) {
            Some(buffer) => {
                Destination::new(buffer.device(), Span { address: buffer.span().address + offset, bytes })
            }
            None => Destination {
                device: self.buffers[0].device(),
                span: Span { address: 0, bytes },
                skipped: true,
            },
        }
    }

    fn is_live(&self, part: &JobPart) -> bool {
        part.buffer.is_some_and(|index| self.is_live[index])
    }

    /// Borrows memory for as many whole jobs as there is room for.
    fn stage(&self, jobs: &[ReadJob<'_>], limit: u64) -> Result<StagedWrites> {
        let devices = &self.engine.memory.devices;
        let needs = |job: &ReadJob<'_>| {
            let mut needs = vec![0u64; devices.len()];
            for part in job.parts.iter().filter(|part| self.is_live(part)) {
                needs[self.target(part).device] += part.bytes;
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
            let temp = if bytes > 0 { TempMemory::borrow(heap, bytes)? } else { None };
            match temp {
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
                if self.is_live(part) && part.bytes > 0 {
                    let from = next[target.device];
                    copies[target.device].push(Transfer { from, to: target.span.address, bytes: part.bytes });
                    (target.span.address, next[target.device]) = (from, from + part.bytes);
                }
                target
            };
            job.parts.iter().map(divert).collect()
        };
        let targets = jobs
            .iter()
            .zip(staged)
            .map(|(job, staged)| if staged { Some(place(job)) } else { None })
            .collect();
        Ok(StagedWrites { targets, copies, temps })
    }
}

#[derive(Default)]
struct StagedWrites {
    /// Where each job is read to at first. `None` for one that has to be read twice.
    targets: Vec<Option<Vec<Destination>>>,
    /// For each device, from the spare memory to the live buffers.
    copies: Vec<Vec<Transfer>>,
    temps: Vec<TempMemory>,
}

/// Every file has been read, and found whole.
pub(super) struct Verified<'a> {
    loader: &'a Loader<'a>,
    staging: StagedWrites,
    twice: Vec<&'a ReadJob<'a>>,
    tracker: ProgressTracker,
}

impl Verified<'_> {
    /// Whether it has device memory that others may come to wait for.
    pub fn has_loan(&self) -> bool {
        !self.staging.temps.is_empty()
    }

    /// Overwrites the live buffers and names the new ones. `by` is what holds the cut, and marks the scope as torn
    /// until the caller clears that. It is `None` only if no buffer is live, which needs no cut.
    pub fn apply(self, by: Option<Overwriter>) -> Result<()> {
        let Loader { engine, scope, buffers, is_live, copier, threads } = self.loader;
        scope.check_open()?;
        buffers.iter().try_for_each(Buffer::check_open)?;
        by.into_iter().for_each(|by| engine.torn().mark(&scope.prefix, by));
        copier.finishing(|| {
            for (device, copies) in self.staging.copies.iter().enumerate().filter(|it| !it.1.is_empty()) {
                enqueue(&*copier.stream(device)?, copies.iter().copied(), Route::WithinDevice)?;
            }
            parallel::map_on(*threads, &self.twice, |scratch, job| {
                let targets: Vec<Destination> =
                    job.parts.iter().map(|part| self.loader.target(part)).collect();
                job.run(copier, Some(&targets), scratch, &self.tracker)
            })
        })?;

        let new: Vec<Buffer> =
            buffers.iter().zip(is_live).filter(|it| !it.1).map(|it| it.0.clone()).collect();
        let enter =
            |first: &Buffer| engine.gate().enter(first.device(), Touch::under([scope.prefix.clone()]));
        let _pass = new.first().filter(|_| by.is_none()).map(enter).transpose()?;
        let names = &engine.memory.shared.names;
        names.insert(&new)?;
        scope.check_open().inspect_err(|_| new.iter().for_each(|buffer| names.discard(buffer)))
    }
}
