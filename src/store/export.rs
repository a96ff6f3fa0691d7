//! A generation's buffers as one safetensors file, with no device.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::Mutex;

use super::contract::{OpenGeneration, Shards};
use super::directory::MANIFEST;
use super::fs::{self, Access, File};
use super::inspect::{Generation, summarise};
use super::io::Aligned;
use super::manifest::{BufferRecord, Manifest, ShardRecord};
use super::safetensors::{self, Tensor};
use super::shard::{self, ShardReader};
use super::url::Url;
use super::{Progress, bucket, draft, metadata};
use crate::error::{Error, Result};
use crate::parallel;

/// Why an export failed.
pub(crate) enum Unexported {
    /// The generation's shards could not be read, or failed their checks.
    Damaged(Error),
    Other(Error),
}

impl From<Error> for Unexported {
    fn from(error: Error) -> Self {
        Unexported::Other(error)
    }
}

/// Checks every byte on the way. A new file is as private as the checkpoint, and one that is replaced keeps its
/// permissions.
pub(crate) fn export(
    directory: &Path,
    generation: Option<u64>,
    path: &Path,
    listener: &(dyn Fn(Progress) + Sync),
) -> Result<Generation, Unexported> {
    let held = OpenGeneration::require(directory, generation)?;
    let manifest = held.manifest()?;
    // Sizes first, so that no disk is taken on the word of a manifest that claims more than is there.
    for record in &manifest.shards {
        shard::check_size(&*held.files, record).map_err(Unexported::Damaged)?;
    }
    let access = fs::stat(&held.path.join(MANIFEST)).map_or(Access::Owner, |it| Access::of(&it));
    let summary = summarise(held.number, held.path.clone(), held.files.is_kept(), &manifest);
    if let Some(url) = Url::parse(path)? {
        return upload(&*held.files, &manifest, &url, listener).map(|()| summary);
    }
    let (header, starts) = lay_out(&manifest, |_, buffer| buffer.name.clone())?;
    let (done, is_damaged) = (Mutex::new(0), AtomicBool::new(false));
    let outcome = draft::replace(path, access, true, |draft| {
        let file = File::create(draft, access)?;
        file.allocate(header.len() as u64 + summary.bytes)?;
        file.write(&header, 0)?;
        parallel::map(&manifest.shards, |scratch, record| {
            let mut written = Ok(());
            let read = scatter(&*held.files, record, scratch, |buffer, offset, data| {
                written = file.write(data, starts[buffer] + offset).map_err(Error::from);
                written.clone()
            });
            written?;
            read.inspect_err(|_| is_damaged.store(true, Relaxed))?;
            let mut done = done.lock();
            *done += record.data_bytes();
            Progress { done_bytes: *done, total_bytes: summary.bytes }.tell(listener);
            Ok(())
        })?;
        Ok(file.sync()?)
    });
    outcome.map_err(if is_damaged.into_inner() { Unexported::Damaged } else { Unexported::Other })?;
    Ok(summary)
}

/// An object is written from front to back. So its tensors follow the shards' order, and a shard is read once for each
/// width of element in it.
fn upload(
    generation: &dyn Shards,
    manifest: &Manifest,
    url: &Url,
    listener: &(dyn Fn(Progress) + Sync),
) -> Result<(), Unexported> {
    let shards = manifest.shards.iter().enumerate();
    let mut parts: Vec<_> = shards
        .flat_map(|(shard, record)| {
            record.parts.iter().enumerate().map(move |(at, part)| ((shard, at), part))
        })
        .collect();
    let firsts: HashMap<_, _> = parts.iter().map(|(place, part)| (part.index, *place)).collect();
    let (header, starts) = lay_out(manifest, |index, _| firsts.get(&index).copied())?;
    parts.sort_by_key(|(_, part)| starts[part.index] + part.offset);

    let total_bytes: u64 = manifest.buffers.iter().map(|it| it.bytes).sum();
    let (mut object, mut scratch) =
        (bucket::replace(url, header.len() as u64 + total_bytes)?, Aligned::default());
    object.append(&header).map_err(Error::from)?;
    let mut end = header.len() as u64;
    for run in parts.chunk_by(|((a, _), _), ((b, _), _)| a == b) {
        let (record, goal) =
            (&manifest.shards[run[0].0.0], end + run.iter().map(|(_, part)| part.bytes).sum::<u64>());
        while end < goal {
            let mut written = Ok(());
            let read = scatter(generation, record, &mut scratch, |buffer, offset, data| {
                if starts[buffer] + offset == end && end < goal {
                    end += data.len() as u64;
                    written = object.append(data).map_err(Error::from);
                }
                written.clone()
            });
            written?;
            read.map_err(Unexported::Damaged)?;
        }
        Progress { done_bytes: end - header.len() as u64, total_bytes }.tell(listener);
    }
    Ok(object.close().map(drop)?)
}

/// The file's header, and where each of the manifest's buffers starts. Wide types go first, so that each tensor is
/// aligned for its own, and `rank` orders those of one width.
fn lay_out<K: Ord>(
    manifest: &Manifest,
    rank: impl Fn(usize, &BufferRecord) -> K,
) -> Result<(Vec<u8>, Vec<u64>)> {
    let mut order: Vec<(usize, &BufferRecord)> = manifest.buffers.iter().enumerate().collect();
    order.sort_by_key(|&(index, it)| (Reverse(it.dtype.size()), rank(index, it)));
    let tensors: Vec<Tensor> = order.iter().map(|(_, it)| Tensor::from(*it)).collect();
    let names: HashSet<&str> = tensors.iter().map(|it| it.name.as_str()).collect();
    let metadata = metadata::flatten(&manifest.metadata, |name| names.contains(name));
    let header = safetensors::render(&tensors, metadata)?;
    let (mut starts, mut end) = (vec![0; order.len()], header.len() as u64);
    for (index, buffer) in order {
        starts[index] = end;
        end += buffer.bytes;
    }
    Ok((header, starts))
}

/// Reads a shard, and hands over each run of its data with its buffer's index and its offset in that buffer.
fn scatter(
    generation: &dyn Shards,
    record: &ShardRecord,
    scratch: &mut Aligned,
    mut each: impl FnMut(usize, u64, &[u8]) -> Result<()>,
) -> Result<()> {
    let (mut at, mut done) = (0, 0);
    ShardReader::open(generation, record, scratch)?.drain(scratch, |mut piece| {
        while !piece.is_empty() {
            let part = &record.parts[at];
            let (run, rest) = piece.split_at((part.bytes - done).min(piece.len() as u64) as usize);
            each(part.index, part.offset + done, run)?;
            (piece, done) = (rest, done + run.len() as u64);
            if done == part.bytes {
                (at, done) = (at + 1, 0);
            }
        }
        Ok(())
    })
}
