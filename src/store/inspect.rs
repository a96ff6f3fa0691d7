//! Looking at a checkpoint directory from outside.

use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use super::directory::{Held, KEEP, MANIFEST, RELEASED, committed, generation_path};
use super::fs::{self, Access, File, if_present};
use super::manifest::Manifest;
use crate::error::Result;

/// One committed generation.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Generation {
    /// Counts up from 1.
    pub number: u64,
    /// Its own directory.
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
    let mut found = Vec::new();
    for number in committed(directory.as_ref())? {
        let path = generation_path(directory.as_ref(), number);
        let manifest = Manifest::read(&path.join(MANIFEST));
        // Retention may have taken it since the listing.
        if manifest.is_ok() || if_present(fs::stat(&path))?.is_some() {
            let problem = manifest.as_ref().err().map(ToString::to_string);
            found.push(Generation { problem, ..summarise(number, path, &manifest.unwrap_or_default()) });
        }
    }
    Ok(found)
}

pub(super) fn summarise(number: u64, path: PathBuf, manifest: &Manifest) -> Generation {
    Generation {
        number,
        created: SystemTime::UNIX_EPOCH + Duration::from_millis(manifest.created_unix_ms),
        buffers: manifest.buffers.len(),
        bytes: manifest.buffers.iter().map(|buffer| buffer.bytes).sum(),
        kept: fs::stat(&path.join(KEEP)).is_ok(),
        problem: None,
        path,
    }
}

/// Marks a generation so that retention spares it, or takes the mark off.
pub fn keep(directory: impl AsRef<Path>, generation: u64, kept: bool) -> Result<()> {
    let held = Held::require(directory.as_ref(), Some(generation))?;
    let mark = held.path.join(KEEP);
    if kept {
        File::touch(&mark, Access::Owner)?;
    } else {
        fs::remove_file(&mark)?;
        // Without it, a writer that has many kept generations only takes longer to notice.
        let _ = File::touch(&held.root.join(RELEASED), Access::Owner);
    }
    Ok(fs::sync_dir(&held.path)?)
}
