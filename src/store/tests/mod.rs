//! The store alone. What it promises together with a device is in the integration suite.

mod directory;
mod frames;
mod readers;

use std::path::Path;
use std::sync::Arc;

use super::contract::{CommitContents, OpenGeneration, Writer};
use super::fs::Access;
use super::io::Aligned;
use super::manifest::{BufferRecord, DeviceRecord, Manifest, PartRecord, to_json};
use super::safetensors::{Tensor, render};
use super::shard::{ShardReader, StoredShard};
use super::sweep::Sweeper;
use super::writer::FolderWriter;
use crate::dtype::DType;
use crate::error::Result;

fn pattern(seed: u8, bytes: usize) -> Vec<u8> {
    (0..bytes).map(|index| (index % 251) as u8 ^ seed).collect()
}

fn tensor(name: &str, bytes: usize) -> Tensor {
    Tensor { name: name.into(), dtype: DType::U8, shape: vec![bytes as u64], bytes: bytes as u64 }
}

/// Commits the shards in `reused`, from the generation before, and a new shard for each of `fresh`.
fn save(root: &Path, reused: &[Arc<StoredShard>], fresh: &[(&str, &[u8])]) -> Result<Vec<Arc<StoredShard>>> {
    let sweeper = Sweeper::default();
    let mut writer = FolderWriter::open(root, Access::Owner, &sweeper, |_| Ok(false))?;
    writer.begin(0)?;
    let mut shards = Vec::new();
    for shard in reused {
        shards.push(match writer.link(writer.next.number - 1, shard) {
            true => shard.clone(),
            false => Arc::new(writer.copy(writer.next.number - 1, shard, &mut Aligned::default())?),
        });
    }
    for (index, &(name, data)) in fresh.iter().enumerate() {
        let part = PartRecord {
            buffer: name.into(),
            offset: 0,
            bytes: data.len() as u64,
            crc32c: 0,
            index: 0,
            width: 1,
        };
        let mut shard =
            writer.shard(index, &render(&[tensor(name, data.len())], Default::default())?, vec![part], 7)?;
        data.chunks(100_001).try_for_each(|piece| shard.write(piece))?;
        shards.push(Arc::new(shard.finish()?));
    }
    let buffers = shards.iter().flat_map(|shard| &shard.record.parts).map(|part| BufferRecord {
        name: part.buffer.clone(),
        group: 0,
        dtype: DType::U8,
        shape: vec![part.bytes],
        device: 0,
        address: 0,
        bytes: part.bytes,
    });
    let devices = vec![DeviceRecord { ordinal: 0, name: "test".into(), total_memory: 0 }];
    let manifest =
        Manifest { id: writer.next.id, generation: writer.next.number, devices, ..Manifest::default() };
    let buffers = &to_json(&buffers.collect::<Vec<_>>());
    writer.commit(
        &CommitContents { manifest: &manifest, buffers, shards: &shards, keep: false, retain: 2 },
        &|| Ok(()),
    )?;
    writer.retire(2, &mut Default::default());
    sweeper.wait();
    Ok(shards)
}

/// The newest generation's number, and the data of each shard.
fn read(root: &Path) -> Result<(u64, Vec<Vec<u8>>)> {
    let (held, mut scratch, mut shards) =
        (OpenGeneration::require(root, None)?, Aligned::default(), Vec::new());
    for record in &held.manifest()?.shards {
        let mut data = Vec::new();
        ShardReader::open(&*held.files, record, &mut scratch)?.drain(&mut scratch, |piece| {
            data.extend_from_slice(piece);
            Ok(())
        })?;
        shards.push(data);
    }
    Ok((held.number, shards))
}

fn names(directory: &Path) -> Vec<String> {
    let mut names = super::fs::list(directory).unwrap();
    names.sort();
    names
}

#[track_caller]
fn assert_fails<T>(outcome: Result<T>, with: &str) {
    let message = outcome.err().expect("it succeeded").to_string();
    assert!(message.contains(with), "{message:?} does not mention {with:?}");
}
