//! A generation in full, for `ctxpool inspect`. It follows the manifest too closely to be API.

use std::collections::BTreeMap;
use std::path::Path;

use serde::Serialize;

use super::contract::OpenGeneration;
use super::inspect::{Generation, summarise};
use super::manifest::{DeviceRecord, PoolRecord, dtype_name, format_version};
use crate::dtype::DType;
use crate::error::Result;

/// What a generation's manifest says.
#[derive(Clone, Debug, Serialize)]
pub struct Inspection {
    /// The generation in brief.
    #[serde(skip)]
    pub generation: Generation,
    /// The version of the file format.
    pub format_version: u64,
    /// The version of ctxpool that wrote it.
    pub ctxpool_version: String,
    /// `cuda` or `host`.
    pub backend: String,
    /// The scope that was saved; empty for the root.
    pub scope: String,
    /// The writer's devices, by index.
    pub devices: Vec<DeviceRecord>,
    /// The writer's pools.
    pub pools: Vec<PoolRecord>,
    /// The names of the kernels.
    pub kernels: Vec<String>,
    /// The size in bytes of each piece of application state.
    pub state: BTreeMap<String, u64>,
    /// The buffers.
    pub buffers: Vec<BufferInfo>,
    /// The files that hold them.
    pub shards: Vec<ShardInfo>,
}

/// A buffer in a checkpoint.
#[derive(Clone, Debug, Serialize)]
pub struct BufferInfo {
    /// Its name within the scope. Any Unicode, control characters included.
    pub name: String,
    /// The type of its elements.
    #[serde(with = "dtype_name")]
    pub dtype: DType,
    /// Its dimensions.
    pub shape: Vec<u64>,
    /// Its size.
    pub bytes: u64,
    /// The index of its device.
    pub device: usize,
    /// Its address on that device.
    pub address: u64,
}

/// A shard of a checkpoint.
#[derive(Clone, Debug, Serialize)]
pub struct ShardInfo {
    /// Its name in the generation's directory.
    pub file: String,
    /// Its size.
    pub bytes: u64,
    /// How many tensors it holds.
    pub tensors: usize,
}

/// Describes a generation, by default the newest. Reads and checks only its manifest.
pub fn inspect(directory: impl AsRef<Path>, generation: Option<u64>) -> Result<Inspection> {
    let held = OpenGeneration::require(directory.as_ref(), generation)?;
    let manifest = held.manifest()?;
    let generation = summarise(held.number, held.path.clone(), held.files.is_kept(), &manifest);
    let format_version = format_version(manifest.shards.iter());
    let buffers = manifest.buffers.into_iter().map(|buffer| BufferInfo {
        name: buffer.name.to_string(),
        dtype: buffer.dtype,
        shape: buffer.shape,
        bytes: buffer.bytes,
        device: buffer.device,
        address: buffer.address,
    });
    let shards = manifest.shards.into_iter().map(|shard| ShardInfo {
        bytes: shard.file_bytes(),
        tensors: shard.parts.len(),
        file: shard.file,
    });
    Ok(Inspection {
        generation,
        format_version,
        ctxpool_version: manifest.ctxpool_version,
        backend: manifest.backend,
        scope: manifest.scope,
        devices: manifest.devices,
        pools: manifest.pools,
        kernels: manifest.kernels.into_iter().map(|kernel| kernel.name).collect(),
        state: manifest.state.into_iter().map(|(name, blob)| (name, blob.0.len() as u64)).collect(),
        buffers: buffers.collect(),
        shards: shards.collect(),
    })
}
