//! Bringing a generation back, by way of [`super::filling`].

use std::path::Path;
use std::time::Instant;

use super::engine::Engine;
use super::filling::Filling;
use super::history::{Base, WriterStatus};
use super::layout::Layout;
use super::loader::{JobInput, JobPart, ReadJob, WantedBuffer};
use super::{RestoreOptions, RestoreResult};
use crate::compute::KernelSource;
use crate::error::{Error, ErrorKind, Result, ensure};
use crate::memory::{Buffer, Overwriter};
use crate::prefix::check_name;
use crate::store::contract::OpenGeneration;
use crate::store::manifest::{BufferRecord, KernelRecord, PartRecord, Source};
use crate::store::shard;

impl Engine {
    /// `None` if nothing was ever committed to the directory.
    pub fn restore(
        &self,
        prefix: &str,
        directory: &Path,
        options: &RestoreOptions,
    ) -> Result<Option<RestoreResult>> {
        ensure!(
            !directory.as_os_str().is_empty(),
            InvalidArgument,
            "the checkpoint directory's path is empty"
        );
        options.devices.values().try_for_each(|&device| self.memory.device(device).map(drop))?;
        let (_paused, scope) = (self.arrive()?, self.scope(prefix)?);
        let control = &options.control.afresh();
        let mut lock = Some(self.lock_awake(&scope, control)?);
        let started = Instant::now();
        let Some(held) = OpenGeneration::find(directory, options.generation)? else { return Ok(None) };
        let previous_writer = held.files.claimant();
        let in_the_files = |error: Error| match error.kind() {
            ErrorKind::Checkpoint => held.with_fallback(error),
            _ => error,
        };
        let mut manifest = held.manifest().map_err(in_the_files)?;
        ensure!(
            !(options.from_outside && prefix.is_empty()) || manifest.scope.is_empty(),
            InvalidArgument,
            "{} is a checkpoint of scope {:?}, not of the whole runtime; name the scope to restore it into. \
             Nothing has changed",
            held.path.display(),
            manifest.scope
        );
        // Sizes first, so that nothing is allocated on the word of a manifest that claims more than is there.
        let stamps = manifest.shards.iter().map(|record| shard::check_size(&*held.files, record));
        let stamps = stamps.collect::<Result<Vec<_>>>().map_err(in_the_files)?;

        let place =
            |saved: usize| options.devices.get(&saved).copied().unwrap_or(saved % self.memory.devices.len());
        let wanted = manifest.buffers.iter().map(|saved| {
            let device = place(saved.device);
            let address = (device == saved.device).then_some(saved.address);
            WantedBuffer { name: &saved.name, dtype: saved.dtype, shape: &saved.shape, device, address }
        });
        let part = |it: &PartRecord| JobPart { buffer: Some(it.index), offset: it.offset, bytes: it.bytes };
        let jobs = manifest.shards.iter().map(|record| ReadJob {
            input: JobInput::Shard { generation: &*held.files, record },
            parts: record.parts.iter().map(part).collect(),
        });
        let (wanted, jobs): (Vec<_>, Vec<_>) = (wanted.collect(), jobs.collect());
        let (wanted, jobs, staging_limit) =
            (&wanted[..], &jobs[..], options.staging_limit.unwrap_or(u64::MAX));
        let (by, in_the_files) = (Overwriter::Restore, &in_the_files);
        let filling = Filling {
            engine: self,
            scope: &scope,
            wanted,
            jobs,
            by,
            staging_limit,
            control,
            in_the_files,
            check_read: &|| Ok(()),
        };
        let mut filled = filling.run(&mut lock)?;
        manifest.peers.iter().for_each(|grant| self.memory.regrant(grant.map(place)));
        for KernelRecord { name, source } in std::mem::take(&mut manifest.kernels) {
            let source = match source {
                Source::Ptx(text) => KernelSource::Ptx(text),
                Source::Cuda(text) => KernelSource::Cuda(text),
            };
            self.kernels.adopt(&name, source);
        }
        let state = std::mem::take(&mut manifest.state);
        let state_names: Vec<String> = state.keys().cloned().collect();
        self.states.restore(self.gate(), prefix, state, self.timeout(&options.control))?;
        let names =
            || manifest.buffers.iter().map(|it| &*it.name).chain(state_names.iter().map(String::as_str));
        self.torn().clear_restored(prefix, |inner| names().any(|name| name.starts_with(inner)));
        for (inner, metadata) in std::mem::take(&mut manifest.metadata) {
            // The manifest is not trusted, so a prefix that is no valid scope name is ignored.
            if inner.strip_suffix('/').map_or(inner.is_empty(), |name| check_name(name).is_ok()) {
                *self.scope(&format!("{prefix}{inner}"))?.metadata.lock() = metadata;
            }
        }
        drop(filled.quiesced.take());

        let moved = |(saved, buffer): &(&BufferRecord, &Buffer)| {
            (saved.device, saved.address) != (buffer.device(), buffer.span().address)
        };
        let relocated = manifest.buffers.iter().zip(&filled.buffers).filter(moved);
        let result = RestoreResult {
            generation: held.number,
            buffers: manifest.buffers.len(),
            bytes: manifest.buffers.iter().map(|buffer| buffer.bytes).sum(),
            copy_time: filled.copy_time,
            replay_time: started.elapsed().saturating_sub(filled.copy_time + filled.cut_wait),
            relocated: relocated.map(|(saved, _)| saved.name.to_string()).collect(),
        };
        let mut history = scope.history.lock();
        history.known.insert(manifest.id);
        if previous_writer != Some(scope.id) {
            history.writer_status.remove(&held.root);
            let followed = previous_writer.or(Some(manifest.writer)).filter(|_| held.was_newest);
            history
                .writer_status
                .extend(followed.map(|other| (held.root.clone(), WriterStatus::Follows(other))));
        }
        let (layout, spared) = (Layout::adopt(manifest, stamps), Default::default());
        history.remember(Base { root: held.root.clone(), number: held.number, layout, spared });
        Ok(Some(result))
    }
}
