//! The store on a file system. See the note on the commit in [`super`].

use std::path::{Path, PathBuf};

use super::claim::claimant;
use super::contract::{
    ByteSource, GenerationFiles, OpenGeneration, Shards, Store, Wait, Writer, no_such_generation,
};
use super::directory::{KEEP, MANIFEST, RELEASED, committed, generation_path, mark_damaged};
use super::fs::{self, Access, File, IoResult, Links, Lock, LockKind, if_present};
use super::inspect::{Generation, summarise_or_blame};
use super::manifest::{Id, Manifest};
use super::shard::Stamp;
use super::sweep::Sweeper;
use super::writer::FolderWriter;
use crate::error::{Result, err};

pub(super) struct Folder<'a>(pub &'a Path);

impl Store for Folder<'_> {
    fn generations(&self) -> Result<Vec<Generation>> {
        let mut found = Vec::new();
        for number in committed(self.0)? {
            let path = generation_path(self.0, number);
            let (manifest, kept) = (Manifest::read(&path.join(MANIFEST)), is_kept(&path));
            // Retention may have taken it since the listing.
            if manifest.is_ok() || if_present(fs::stat(&path))?.is_some() {
                found.push(summarise_or_blame(number, path, kept, manifest));
            }
        }
        Ok(found)
    }

    fn hold(&self, wanted: Option<u64>) -> Result<Option<OpenGeneration>> {
        // Each further round means that a writer retired our choice after it was listed.
        for _ in 0..100 {
            let numbers = committed(self.0)?;
            let Some(&newest) = numbers.last() else { return Ok(None) };
            let number = wanted.unwrap_or(newest);
            if !numbers.contains(&number) {
                return Err(no_such_generation(self.0, number, &numbers));
            }
            let root = fs::canonical(self.0)?;
            let path = generation_path(&root, number);
            let Some(directory) = if_present(File::open_dir(&path))? else { continue };
            let lock = match directory.try_lock(LockKind::Shared) {
                Ok(None) => {
                    std::thread::sleep(std::time::Duration::from_millis(5));
                    continue;
                }
                Ok(lock) => lock,
                // Reading must work where locks do not.
                Err(_) => None,
            };
            if if_present(fs::stat(&path))?.is_some() && !super::in_place::is_hidden(&root, number) {
                let files = Box::new(GenerationFolder { root: root.clone(), number, _lock: lock });
                return Ok(Some(OpenGeneration { root, number, path, was_newest: number == newest, files }));
            }
        }
        Err(err!(
            Checkpoint,
            "the generation in {} is a broken link, or keeps being replaced",
            self.0.display()
        ))
    }

    fn keep(&self, number: u64, kept: bool) -> Result<()> {
        let held = OpenGeneration::require(self.0, Some(number))?;
        let mark = held.path.join(KEEP);
        if kept {
            File::touch(&mark, Access::Owner)?;
        } else {
            fs::remove_file(&mark)?;
            // A hint only. Without it, a writer that has many kept generations takes longer to notice this one.
            let _ = File::touch(&held.root.join(RELEASED), Access::Owner);
        }
        Ok(fs::sync_dir(&held.path)?)
    }

    fn writer(&self, access: Access, sweeper: &Sweeper, wait: Wait<'_>) -> Result<Box<dyn Writer>> {
        Ok(Box::new(FolderWriter::open(self.0, access, sweeper, wait)?))
    }
}

fn is_kept(generation: &Path) -> bool {
    fs::stat(&generation.join(KEEP)).is_ok()
}

pub(super) struct GenerationFolder {
    root: PathBuf,
    number: u64,
    _lock: Option<Lock>,
}

impl GenerationFolder {
    /// Takes no lock. Only the directory's writer could retire the generation, and it is the caller.
    pub fn unlocked(root: &Path, number: u64) -> GenerationFolder {
        GenerationFolder { root: root.to_owned(), number, _lock: None }
    }
}

impl GenerationFiles for GenerationFolder {
    fn manifest(&self) -> Result<Manifest> {
        Manifest::read(&self.path_of(MANIFEST))
    }

    fn claimant(&self) -> Option<Id> {
        claimant(&self.root)
    }

    fn is_kept(&self) -> bool {
        is_kept(&generation_path(&self.root, self.number))
    }

    fn older(&self) -> Option<u64> {
        committed(&self.root).ok()?.into_iter().rfind(|&other| other < self.number)
    }
}

impl Shards for GenerationFolder {
    fn path_of(&self, file: &str) -> PathBuf {
        generation_path(&self.root, self.number).join(file)
    }

    fn stamp(&self, file: &str) -> IoResult<Stamp> {
        self.open(file).map(|(_, stamp)| stamp)
    }

    fn open(&self, file: &str) -> IoResult<(Box<dyn ByteSource>, Stamp)> {
        let (file, metadata) = File::open(&self.path_of(file), Links::Refuse)?;
        Ok((super::tmpfs::input(file, 0..metadata.len(), true), Stamp::of(&metadata)))
    }

    fn mark_damaged(&self, file: &str) {
        mark_damaged(&self.root, file);
    }
}
