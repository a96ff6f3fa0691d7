//! A scope's buffers as one safetensors file, for other tools.

use std::path::Path;

use super::CheckpointOptions;
use super::engine::Engine;
use super::quiesce::Intent;
use super::results::ProgressTracker;
use super::snapshot::Snapshot;
use crate::backend::Span;
use crate::error::Result;
use crate::memory::Gather;
use crate::store::contract::ByteSink;
use crate::store::draft;
use crate::store::io::FileSink;
use crate::store::metadata::{self, ByScope};
use crate::store::safetensors::{self, Tensor};

impl Engine {
    /// Replaces `path` in one step, or leaves it as it was.
    pub fn export(&self, prefix: &str, path: &Path, options: &CheckpointOptions) -> Result<()> {
        let options = &options.afresh();
        #[cfg(feature = "object-stores")]
        if let Some(url) = crate::store::url::Url::parse(path)? {
            return self.write_export(prefix, &|bytes| crate::store::bucket::replace(&url, bytes), options);
        }
        let keeps_permissions = options.owner_only.is_none();
        draft::replace(path, options.access(), keeps_permissions, |draft| {
            self.write_export(
                prefix,
                &|bytes| Ok(Box::new(FileSink::create(draft, options.access(), bytes)?)),
                options,
            )
        })
    }

    pub(super) fn metadata(&self, prefix: &str) -> ByScope {
        let scopes = self.scopes_under(prefix);
        let all = scopes.iter().map(|it| (it.prefix[prefix.len()..].to_owned(), it.metadata.lock().clone()));
        all.filter(|(_, metadata)| !metadata.is_empty()).collect()
    }

    fn write_export(
        &self,
        prefix: &str,
        create: &dyn Fn(u64) -> Result<Box<dyn ByteSink>>,
        options: &CheckpointOptions,
    ) -> Result<()> {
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
        let snapshot = Snapshot::plan(
            self,
            &quiesced,
            &gathers,
            buffers.iter().map(|it| it.group),
            Vec::new(),
            options,
        )?;
        snapshot.fill(&gathers)?;
        let _quiesced = (snapshot.tier(&gathers) == super::SnapshotTier::WriteThrough).then_some(quiesced);

        let is_buffer = |name: &str| self.memory.shared.names.get(&format!("{prefix}{name}")).is_some();
        let metadata = metadata::flatten(&self.metadata(prefix), is_buffer);
        let header =
            safetensors::render(&buffers.iter().map(|it| Tensor::from(&**it)).collect::<Vec<_>>(), metadata)?;
        let tracker = ProgressTracker::new(
            &options.control,
            self.gate(),
            &scope.prefix,
            buffers.iter().map(|it| it.bytes).sum(),
        );
        let mut output = create(header.len() as u64 + tracker.total())?;
        output.append(&header)?;
        for (index, &gather) in gathers.iter().enumerate() {
            snapshot.read(index, gather, &mut |piece| {
                output.append(piece)?;
                tracker.add(piece.len())
            })?;
        }
        drop((snapshot, _quiesced));
        output.close().map(drop)
    }
}
