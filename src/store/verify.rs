//! Checking a generation against its checksums.

use std::fmt;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::Progress;
use super::contract::OpenGeneration;
use super::directory::MANIFEST;
use super::io::Aligned;
use super::manifest::ShardRecord;
use super::shard::ShardReader;
use crate::error::{Detail, Result};
use crate::parallel;

/// How to [verify](verify_with) a checkpoint.
#[derive(Clone, Default)]
pub struct VerifyOptions {
    pub(crate) progress: Option<Arc<dyn Fn(Progress) + Send + Sync>>,
    pub(crate) generation: Option<u64>,
}

impl VerifyOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Told of the bytes read, from one thread at a time. It holds up the reading, so it should be quick.
    pub fn progress(self, listener: impl Fn(Progress) + Send + Sync + 'static) -> Self {
        Self { progress: Some(Arc::new(listener)), ..self }
    }

    /// Checks this generation rather than the newest.
    pub fn generation(self, number: u64) -> Self {
        Self { generation: Some(number), ..self }
    }
}

impl fmt::Debug for VerifyOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("VerifyOptions").field("generation", &self.generation).finish_non_exhaustive()
    }
}

/// What reading a whole generation found.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Verification {
    /// The generation that was read.
    pub generation: u64,
    /// How many files were checked, the manifest included.
    pub files: usize,
    /// The bytes of buffer data in them.
    pub bytes: u64,
    /// How long that took.
    pub elapsed: Duration,
    /// The files that failed. Empty if the generation is whole.
    pub damage: Vec<Damage>,
}

/// A file that failed its check.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Damage {
    /// Its name in the generation's directory.
    pub file: String,
    /// What is wrong with it.
    pub problem: String,
}

/// Reads every byte of the newest generation, and checks it against its checksum.
///
/// Damage is part of the answer, and an error means that there is no such generation, or that its object store failed.
/// A damaged shard is marked in the directory, so that no later save links to it.
pub fn verify(directory: impl AsRef<Path>) -> Result<Verification> {
    verify_with(directory, &VerifyOptions::new())
}

/// [`verify`] with options.
pub fn verify_with(directory: impl AsRef<Path>, options: &VerifyOptions) -> Result<Verification> {
    let started = Instant::now();
    let held = OpenGeneration::require(directory.as_ref(), options.generation)?;
    let (shards, mut damage) = match held.manifest() {
        Ok(manifest) => (manifest.shards, Vec::new()),
        Err(error) if error.detail() == Detail::Unserved => return Err(error),
        Err(error) => (Vec::new(), vec![Damage { file: MANIFEST.into(), problem: error.to_string() }]),
    };
    let bytes = shards.iter().map(ShardRecord::data_bytes).sum();
    let done = Mutex::new(0);
    let outcomes = parallel::map_on(
        parallel::readers(held.files.is_remote()),
        &shards,
        |scratch: &mut Aligned, shard| {
            let reader = ShardReader::open(&*held.files, shard, scratch);
            let outcome = reader.and_then(|mut reader| reader.drain(scratch, |_| Ok(())));
            if let Some(listener) = &options.progress {
                let mut done = done.lock();
                *done += shard.data_bytes();
                Progress { done_bytes: *done, total_bytes: bytes }.tell(&**listener);
            }
            match outcome {
                Err(error) if error.detail() == Detail::Unserved => Err(error),
                _ => Ok(outcome
                    .err()
                    .map(|error| Damage { file: shard.file.clone(), problem: error.to_string() })),
            }
        },
    )?;
    damage.extend(outcomes.into_iter().flatten());
    Ok(Verification {
        generation: held.number,
        files: shards.len() + 1,
        bytes,
        elapsed: started.elapsed(),
        damage,
    })
}
