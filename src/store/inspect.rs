//! Looking at a checkpoint directory from outside.

use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use super::contract::store_at;
use super::manifest::Manifest;
use crate::error::Result;

/// One committed generation.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Generation {
    /// Counts up from 1.
    pub number: u64,
    /// Its own directory. In an object store, where it has none, the URL that it was saved to.
    pub path: PathBuf,
    /// When its snapshot was taken.
    pub created: SystemTime,
    /// How many buffers it holds.
    pub buffers: usize,
    /// The bytes in those buffers.
    pub bytes: u64,
    /// Whether retention spares it.
    pub kept: bool,
    /// Why its manifest cannot be read, in which case the time and the counts are zero.
    pub problem: Option<String>,
}

/// Lists the committed generations, oldest first. A directory that does not exist has none.
pub fn generations(directory: impl AsRef<Path>) -> Result<Vec<Generation>> {
    store_at(directory.as_ref())?.generations()
}

pub(super) fn summarise_or_blame(
    number: u64,
    path: PathBuf,
    kept: bool,
    manifest: Result<Manifest>,
) -> Generation {
    let problem = manifest.as_ref().err().map(ToString::to_string);
    Generation { problem, ..summarise(number, path, kept, &manifest.unwrap_or_default()) }
}

pub(super) fn summarise(number: u64, path: PathBuf, kept: bool, manifest: &Manifest) -> Generation {
    Generation {
        number,
        created: SystemTime::UNIX_EPOCH + Duration::from_millis(manifest.created_unix_ms),
        buffers: manifest.buffers.len(),
        bytes: manifest.buffers.iter().map(|buffer| buffer.bytes).sum(),
        kept,
        problem: None,
        path,
    }
}

/// Marks a generation so that retention spares it, or takes the mark off.
pub fn keep(directory: impl AsRef<Path>, generation: u64, kept: bool) -> Result<()> {
    store_at(directory.as_ref())?.keep(generation, kept)
}
