//! A scope's buffers as one safetensors file, for other tools.

use std::path::Path;
use std::time::Duration;

use super::CheckpointOptions;
use super::engine::Engine;
use super::quiesce::Intent;
use super::results::ProgressTracker;
use super::snapshot::Snapshot;
use crate::backend::Span;
use crate::error::{Result, ensure, err};
use crate::memory::Gather;
use crate::store::fs::{self, File, Lock};
use crate::store::io::Output;
use crate::store::safetensors::{self, Metadata, Tensor};
use crate::store::typed::check_is_local;

impl Engine {
    /// Replaces `path` in one step, or leaves it as it was.
    pub fn export(&self, prefix: &str, path: &Path, options: &CheckpointOptions) -> Result<()> {
        let folder = path.parent().filter(|_| path.file_name().is_some());
        let folder = folder.ok_or_else(|| err!(InvalidArgument, "{path:?} does not name a file"))?;
        let folder = if folder.as_os_str().is_empty() { Path::new(".") } else { folder };
        let is_dir = fs::is_dir(path).unwrap_or(false);
        ensure!(!is_dir, InvalidArgument, "{} is a directory; name the file to write", path.display());
        check_is_local(folder)?;
        fs::create_dirs(folder, options.access())?;

        let name = path.file_name().unwrap_or_default().as_encoded_bytes();
        let stem = format!(".ctxpool-export-{:08x}-", crc_fast::crc32_iscsi(name));
        let _exporting = clear_drafts(folder, &stem);
        let draft = folder.join(format!("{stem}{:016x}", rand::random::<u64>()));
        let outcome = self.write_export(prefix, &draft, &options.afresh()).and_then(|()| {
            if options.owner_only.is_none() {
                fs::copy_permissions(path, &draft)?;
            }
            Ok(fs::rename(&draft, path)?)
        });
        outcome.inspect_err(|_| _ = fs::remove_file(&draft))?;
        Ok(fs::sync_dir(folder)?)
    }

    /// What the models that were loaded into a scope said of themselves. Of an inner scope's, only the other names of
    /// tied tensors still mean anything. A name that has become a buffer of its own is no longer tied.
    pub(super) fn metadata(&self, prefix: &str) -> Metadata {
        let is_buffer = |name: &str| self.memory.shared.names.get(&format!("{prefix}{name}")).is_some();
        let mut all = Metadata::new();
        for scope in self.scopes_under(prefix) {
            let inner = &scope.prefix[prefix.len()..];
            for (key, value) in &*scope.metadata.lock() {
                let (key, value) = (format!("{inner}{key}"), format!("{inner}{value}"));
                let is_tie = is_buffer(&value);
                if (is_tie && !is_buffer(&key)) || (!is_tie && inner.is_empty()) {
                    all.insert(key, value);
                }
            }
        }
        all
    }

    fn write_export(&self, prefix: &str, path: &Path, options: &CheckpointOptions) -> Result<()> {
        let (_paused, scope) = (self.arrive()?, self.scope(prefix)?);
        let _lock = self.lock(&scope, &options.control)?;
        let mut quiesced = self.quiesce(&scope, &options.control)?;
        self.torn().check_whole(prefix)?;
        quiesced.drain(Intent::Read, &options.control)?;
        quiesced.freeze();
        let mut buffers = scope.history.lock().buffer_list(&self.memory.shared.names, prefix).buffers.clone();
        scope.check_open()?;

        // Wide types first, so that each tensor is aligned for its own.
        buffers.sort_by(|a, b| (b.dtype.size(), &a.name).cmp(&(a.dtype.size(), &b.name)));
        let spans: Vec<[Span; 1]> =
            buffers.iter().map(|it| [Span { address: it.address, bytes: it.bytes }]).collect();
        let gathers = buffers.iter().zip(&spans).map(|(it, spans)| Gather {
            device: it.device,
            spans,
            bytes: it.bytes,
        });
        let gathers: Vec<Gather> = gathers.collect();
        let snapshot = Snapshot::take(
            self,
            &quiesced,
            &gathers,
            buffers.iter().map(|it| it.group),
            Vec::new(),
            options,
        )?;
        let _quiesced = (snapshot.tier(&gathers) == super::SnapshotTier::WriteThrough).then_some(quiesced);

        let tensors = buffers.iter().map(|it| Tensor {
            name: it.name.to_string(),
            dtype: it.dtype,
            shape: it.shape.clone(),
            bytes: it.bytes,
        });
        let header = safetensors::render(&tensors.collect::<Vec<_>>(), self.metadata(prefix))?;
        let tracker = ProgressTracker::new(
            &options.control,
            self.gate(),
            &scope.prefix,
            buffers.iter().map(|it| it.bytes).sum(),
        );
        let mut output = Output::create(path, options.access(), header.len() as u64 + tracker.total())?;
        output.append(&header)?;
        for (index, &gather) in gathers.iter().enumerate() {
            snapshot.read(index, gather, &mut |piece| {
                output.append(piece)?;
                tracker.add(piece.len())
            })?;
        }
        drop((snapshot, _quiesced));
        output.finish()
    }
}

/// Removes what killed exports to one path have left, as far as it can. Exports share a lock on their folder,
/// which this returns, so drafts are known to be dead only when nobody holds it.
fn clear_drafts(folder: &Path, stem: &str) -> Option<Lock> {
    let lock = |exclusive| File::open_dir(folder).and_then(|folder| folder.try_lock(exclusive)).ok();
    if let Some(_alone) = lock(true)? {
        let names = fs::list(folder).unwrap_or_default();
        names.iter().filter(|it| it.starts_with(stem)).for_each(|it| _ = fs::remove_file(&folder.join(it)));
    }
    for _ in 0..200 {
        match lock(false)? {
            None => std::thread::sleep(Duration::from_millis(5)),
            shared => return shared,
        }
    }
    None
}
