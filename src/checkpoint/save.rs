//! A checkpoint: cut, snapshot, write, commit.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use super::admission::{Admitted, check_content};
use super::engine::{Engine, ScopeState};
use super::history::Base;
use super::layout::{Layout, ShardState};
use super::options::{RETAINED, Requester};
use super::overlap::{FingerprintCheck, Overlap};
use super::quiesce::{Intent, Quiesced};
use super::results::ProgressTracker;
use super::snapshot::{Snapshot, copy_if_small, fingerprints, mapping_meanwhile};
use super::{CheckpointOptions, CheckpointResult, PendingCheckpoint, SnapshotTier};
use crate::compute::KernelSource;
use crate::error::{Detail, Result, catch_panic, ensure, err};
use crate::gate::ScopeLock;
use crate::memory::{Copier, Exposure, TempMemory};
use crate::parallel;
use crate::store::contract::{CommitContents, Writer};
use crate::store::io::Aligned;
use crate::store::manifest::{DeviceRecord, Id, KernelRecord, Manifest, PoolRecord, Source};
use crate::store::shard::StoredShard;

/// A checkpoint whose moment is fixed. The fields drop in order, the lock last.
struct Save {
    /// The snapshot's copies, if they are still to be made.
    overlap: Option<Overlap>,
    /// The application's objects. Dropping one may write a buffer, so it has to come after those copies.
    owners: Option<Box<dyn Send + Sync>>,
    snapshot: Option<Snapshot>,
    writer: Box<dyn Writer>,
    engine: Arc<Engine>,
    scope: Arc<ScopeState>,
    options: CheckpointOptions,
    manifest: Manifest,
    base: Base,
    /// The slots that have no file yet, in the snapshot's order.
    changed: Vec<usize>,
    /// The generation that this one follows.
    previous: Option<Id>,
    tracker: ProgressTracker,
    tier: SnapshotTier,
    /// Whether a raw pointer could have written during the snapshot's copy, which then has to be checked against the
    /// fingerprints.
    checks: bool,
    /// Whether the data left the device before this save began, so that no later fault can have touched it.
    parked: bool,
    started: Instant,
    stall: Duration,
    _lock: ScopeLock,
}

impl Engine {
    pub fn checkpoint(
        self: &Arc<Self>,
        prefix: &str,
        directory: &Path,
        options: &CheckpointOptions,
    ) -> Result<CheckpointResult> {
        self.checkpoint_scope(&self.scope(prefix)?, directory, options)
    }

    pub(super) fn checkpoint_scope(
        self: &Arc<Self>,
        scope: &Arc<ScopeState>,
        directory: &Path,
        options: &CheckpointOptions,
    ) -> Result<CheckpointResult> {
        let _paused = self.arrive()?;
        let save = || Save::start(self, scope, directory, options).and_then(Save::finish);
        let outcome = save().or_else(|error| match error.detail() {
            Detail::Overtaken => {
                log::warn!("a checkpoint is being taken again: {error}");
                save()
            }
            _ => Err(error),
        });
        match &outcome {
            Ok(_) if options.requester == Requester::Program => scope.failures.note(directory, &outcome),
            Ok(_) => {}
            Err(error) => self.counters.fail(error),
        }
        outcome
    }

    pub fn checkpoint_async(
        self: &Arc<Self>,
        prefix: &str,
        directory: &Path,
        options: &CheckpointOptions,
    ) -> Result<PendingCheckpoint> {
        let _paused = self.arrive()?;
        let (scope, directory) = (self.scope(prefix)?, directory.to_owned());
        let (pending, engine) = (PendingCheckpoint::new(), self.clone());
        let mut writes = self.writes.lock();
        writes.retain(|(earlier, _)| !earlier.is_done());
        writes.push((pending.clone(), directory.clone()));
        drop(writes);
        let save = Save::start(self, &scope, &directory, options).inspect_err(|error| {
            self.counters.fail(error);
            pending.complete(Err(error.clone()));
        })?;
        let write = completing(&pending, move || {
            let outcome = save.finish().inspect_err(|it| engine.counters.fail(it));
            scope.failures.note(&directory, &outcome);
            outcome
        });
        if let Err(cause) = std::thread::Builder::new().name("ctxpool-save".into()).spawn(write) {
            pending.complete(Err(err!(Checkpoint, "cannot start a thread to write with: {cause}")));
        }
        Ok(pending)
    }
}

/// A job that completes `pending`. A failure is logged as well, since nobody has to look at the future.
pub(super) fn completing(
    pending: &PendingCheckpoint,
    work: impl FnOnce() -> Result<CheckpointResult> + Send + 'static,
) -> impl FnOnce() + Send + 'static {
    let pending = pending.clone();
    move || {
        pending.complete(catch_panic(work).inspect_err(|error| log::warn!("a checkpoint failed: {error}")))
    }
}

/// Fingerprints the buffers, and returns the slots that have to be written. Meanwhile it borrows device memory for
/// their snapshot, by a guess: the slots with no file, and as much again as changed last time, or at first everything.
fn find_changes(
    engine: &Engine,
    scope: &ScopeState,
    quiesced: &Quiesced,
    layout: &mut Layout,
    options: &CheckpointOptions,
) -> Result<(Vec<usize>, Vec<TempMemory>)> {
    let devices = engine.memory.devices.len();
    let on_device = |slot: &ShardState| quiesced.image_of(slot.shard.group()).is_none();
    let unsaved = |layout: &Layout| {
        layout.bytes_by_device(devices, |slot| {
            on_device(slot) && (!options.incremental || slot.stored.is_none())
        })
    };
    let (certain, all) = (unsaved(layout), layout.bytes_by_device(devices, on_device));
    let likely = scope.history.lock().changed_bytes.clone();
    let foreseen =
        |device: usize| likely.get(device).map_or(all[device], |it| all[device].min(certain[device] + it));
    let (prints, temps) = mapping_meanwhile(engine, quiesced, foreseen, options.device_limit, || {
        fingerprints(engine, quiesced, layout)
    });
    layout.update(prints?);
    if certain != all {
        let found = unsaved(layout).into_iter().zip(&certain).map(|(now, it)| now.saturating_sub(*it));
        scope.history.lock().changed_bytes = found.collect();
    }
    let mut changed = Vec::new();
    for (index, slot) in layout.slots.iter_mut().enumerate() {
        slot.stored.take_if(|_| !options.incremental);
        changed.extend(slot.stored.is_none().then_some(index));
    }
    Ok((changed, temps))
}

impl Save {
    /// Everything up to the point where work can go on.
    fn start(
        engine: &Arc<Engine>,
        scope: &Arc<ScopeState>,
        directory: &Path,
        options: &CheckpointOptions,
    ) -> Result<Save> {
        let (options, started, unmet) = (&options.afresh(), Instant::now(), engine.gate().unmet_demands());
        let attempt = |lock| Save::attempt(engine, scope, directory, options, lock, started);
        match attempt(engine.lock(scope, &options.control)?) {
            // A callback needed the device during a suspension that ends on demand. Resume, and try again.
            Err(_) if engine.gate().unmet_demands() != unmet => {
                attempt(engine.lock_awake(scope, &options.control)?)
            }
            outcome => outcome,
        }
    }

    fn attempt(
        engine: &Arc<Engine>,
        scope: &Arc<ScopeState>,
        directory: &Path,
        options: &CheckpointOptions,
        lock: ScopeLock,
        started: Instant,
    ) -> Result<Save> {
        let (prefix, names) = (&*scope.prefix, &engine.memory.shared.names);
        let Admitted { writer, previous, retain } = engine.admit(scope, directory, options)?;
        let mut base = scope.history.lock().base(&writer.next().root);
        let had_buffers = !base.layout.slots.is_empty();
        // Done again under the cut, by when there is usually nothing left to do.
        base.layout.follow(&scope.history.lock().buffer_list(names, prefix));

        for slot in &mut base.layout.slots {
            slot.stored.take_if(|stored| options.incremental && !writer.can_reuse(base.number, stored));
        }

        let asked = Instant::now();
        // Declared first, so that the application's objects are not dropped under the cut.
        let (mut state, owners);
        let mut quiesced = engine.quiesce(scope, &options.control)?;
        engine.torn().check_whole(prefix)?;
        quiesced.drain(Intent::Read, &options.control)?;
        (state, owners) = engine.states.save(engine.gate(), prefix, engine.timeout(&options.control))?;
        if !state.is_empty() {
            quiesced.drain(Intent::Read, &options.control)?;
        }
        quiesced.freeze();
        let membership = engine.membership.lock();
        engine.states.gone(&owners).iter().for_each(|name| _ = state.remove(&name[prefix.len()..]));
        let buffer_list = scope.history.lock().buffer_list(names, prefix);
        drop(membership);
        base.layout.follow(&buffer_list);
        scope.check_open()?;
        check_content(scope, options, had_buffers, !buffer_list.buffers.is_empty(), !state.is_empty())?;
        let (id, generation, metadata) = (writer.next().id, writer.next().number, engine.metadata(prefix));
        let manifest =
            Manifest { id, writer: scope.id, generation, retain, state, metadata, ..engine.describe(prefix) };

        copy_if_small(engine, &mut quiesced, &buffer_list, options)?;
        let still = asked.elapsed();
        let (changed, temps) = find_changes(engine, scope, &quiesced, &mut base.layout, options)?;
        let compared = asked.elapsed();

        let gathers: Vec<_> = changed.iter().map(|&index| base.layout.slots[index].shard.gather()).collect();
        let groups = changed.iter().map(|&index| base.layout.slots[index].shard.group());
        let mut snapshot = Snapshot::plan(engine, &quiesced, &gathers, groups, temps, options)?;
        if writer.is_remote() {
            snapshot = snapshot.for_a_network();
        }
        let live: Vec<usize> = (0..gathers.len()).filter(|&at| snapshot.is_live(at, &gathers[at])).collect();
        let may_overlap = live.is_empty()
            && options.requester != Requester::Termination
            && !scope.history.lock().was_overtaken;
        let mut overlap = None;
        if may_overlap {
            let shards: Vec<_> = changed.iter().map(|&index| &*base.layout.slots[index].shard).collect();
            let (copier, buffers) = (Copier::new(&engine.memory), names.under(prefix));
            overlap = Overlap::promise(copier, &snapshot, &shards, &buffers, || quiesced.take_freeze())?;
        }
        if overlap.is_none() {
            snapshot.fill(&gathers)?;
        }
        overlap.take_if(|it| it.exposure > Exposure::Declared).map_or(Ok(()), Overlap::copy)?;

        let mut save = Save {
            tracker: ProgressTracker::new(
                &options.control,
                engine.gate(),
                &scope.prefix,
                gathers.iter().map(|it| it.bytes).sum(),
            ),
            tier: snapshot.tier(&gathers),
            checks: overlap.as_ref().is_some_and(|it| it.exposure == Exposure::Declared),
            overlap,
            owners: None,
            parked: quiesced.is_parked(),
            snapshot: Some(snapshot),
            writer,
            engine: engine.clone(),
            scope: scope.clone(),
            options: options.clone(),
            manifest,
            base,
            changed,
            previous,
            started,
            stall: Duration::ZERO,
            _lock: lock,
        };
        if !live.is_empty() {
            save.writer.begin(save.tracker.total())?;
            save.write(&live)?;
        }
        drop(quiesced);
        save.owners = Some(Box::new(owners));
        save.stall = asked.elapsed();
        log::debug!(
            "a checkpoint began its cut after {:.1?}; from then, it had the scope still at {still:.1?}, \
             found the changes at {compared:.1?}, and let work go on at {:.1?}",
            asked - started,
            save.stall
        );
        Ok(save)
    }

    /// Writes the shards at these places in the snapshot.
    fn write(&mut self, places: &[usize]) -> Result<()> {
        let snapshot = self.snapshot.as_ref().expect("it is kept until every shard is written");
        let written = parallel::map_in_background(places, |_: &mut (), &place| {
            let slot @ ShardState { shard, .. } = &self.base.layout.slots[self.changed[place]];
            let mut file = self.writer.shard(place, &shard.header()?, shard.records(), slot.fingerprint())?;
            let mut check = self.checks.then(|| FingerprintCheck::of(slot));
            snapshot.read(place, shard.gather(), &mut |piece| {
                check.as_mut().map_or(Ok(()), |check| check.add(piece))?;
                file.write(piece)?;
                self.tracker.add(piece.len())
            })?;
            file.finish().map(Arc::new)
        })
        .inspect_err(|error| {
            self.scope.history.lock().was_overtaken |= error.detail() == Detail::Overtaken
        })?;
        for (&place, stored) in places.iter().zip(written) {
            self.base.layout.slots[self.changed[place]].stored = Some(stored);
        }
        Ok(())
    }

    fn finish(mut self) -> Result<CheckpointResult> {
        self.overlap.take().map_or(Ok(()), Overlap::copy)?;
        self.owners = None;
        let slots = &self.base.layout.slots;
        let left: Vec<_> =
            (0..self.changed.len()).filter(|&at| slots[self.changed[at]].stored.is_none()).collect();
        if self.tier != SnapshotTier::WriteThrough {
            self.writer.begin(self.tracker.total())?;
        }
        self.write(&left)?;
        self.snapshot = None;
        let written = self.changed.iter().filter_map(|&index| self.base.layout.slots[index].stored.as_ref());
        let bytes_written =
            written.map(|it| it.record.stored_bytes()).sum::<u64>() + self.reuse_unchanged()?;

        let Save {
            ref engine, ref scope, ref mut writer, ref base, ref manifest, ref options, parked, ..
        } = self;
        let buffer_list = base.layout.buffer_list.clone();
        let shards: Vec<Arc<StoredShard>> =
            base.layout.slots.iter().filter_map(|it| it.stored.clone()).collect();
        ensure!(shards.len() == base.layout.slots.len(), Internal, "a shard was neither written nor linked");
        let (id, retain) = (manifest.id, manifest.retain.map_or(RETAINED, usize::from));
        let contents = CommitContents {
            manifest,
            buffers: buffer_list.json(),
            shards: &shards,
            keep: options.keep,
            retain,
        };
        let path = writer.commit(&contents, &|| {
            if !parked {
                engine.driver().poison().check_all()?;
            }
            options.control.check_deadline()?;
            // Known from now, since a commit that reports failure may yet be there to find.
            scope.history.lock().known.insert(id);
            Ok(())
        })?;
        let mut history = scope.history.lock();
        self.previous.iter().for_each(|previous| _ = history.known.remove(previous));
        history.remember(Base { number: writer.next().number, ..base.clone() });
        drop(history);
        let elapsed = self.started.elapsed();
        writer.retire(retain, &mut base.spared.lock());
        let result = CheckpointResult {
            generation: writer.next().number,
            path,
            buffers: buffer_list.buffers.len(),
            bytes: buffer_list.bytes,
            bytes_written,
            tier: self.tier,
            stall: self.stall,
            elapsed,
        };
        engine.counters.commit(&result);
        engine.observer.get().into_iter().for_each(|observer| observer(&result));
        Ok(result)
    }

    /// Takes over the shards that did not change, and returns how many bytes of them had to be copied.
    fn reuse_unchanged(&mut self) -> Result<u64> {
        let slots = self.base.layout.slots.iter().enumerate();
        let unchanged = slots.filter(|(index, _)| self.changed.binary_search(index).is_err());
        let unchanged: Vec<_> =
            unchanged.filter_map(|(index, it)| Some((index, it.stored.clone()?))).collect();
        // Links into one directory go one at a time whatever we do, so only copies are worth threads.
        let refused: Vec<_> =
            unchanged.iter().filter(|(_, it)| !self.writer.link(self.base.number, it)).collect();
        let copies = parallel::map(&refused, |scratch: &mut Aligned, (_, stored)| {
            self.options.control.check_deadline()?;
            self.writer.copy(self.base.number, stored, scratch)
        })?;
        let bytes = copies.iter().map(|copy| copy.record.stored_bytes()).sum();
        for ((index, _), copy) in refused.into_iter().zip(copies) {
            self.base.layout.slots[*index].stored = Some(Arc::new(copy));
        }
        Ok(bytes)
    }
}

impl Engine {
    /// The parts of a manifest that describe the process.
    fn describe(&self, prefix: &str) -> Manifest {
        let devices = self.driver().devices().iter().map(|device| DeviceRecord {
            ordinal: device.ordinal,
            name: device.name.clone(),
            total_memory: device.total_memory,
        });
        let pools = self.pools.open().into_iter().map(|pool| PoolRecord {
            kind: if pool.options.shares { "basic" } else { "limited" }.into(),
            contexts: pool.stats(None).total,
            max_size: pool.options.max_size,
        });
        let kernels = self.kernels.all().into_iter().map(|kernel| KernelRecord {
            name: kernel.name().into(),
            source: match kernel.source().clone() {
                KernelSource::Ptx(text) => Source::Ptx(text),
                KernelSource::Cuda(text) => Source::Cuda(text),
            },
        });
        Manifest {
            created_unix_ms: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64,
            ctxpool_version: env!("CARGO_PKG_VERSION").into(),
            backend: self.driver().backend().name().into(),
            scope: prefix.strip_suffix('/').unwrap_or(prefix).into(),
            devices: devices.collect(),
            peers: self.memory.grants(),
            pools: pools.collect(),
            kernels: kernels.collect(),
            ..Manifest::default()
        }
    }
}
