//! Adding a generation to a checkpoint directory. See the note on the commit in [`super`].

use std::iter::once_with;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::directory::{
    DAMAGED, KEEP, LOCK, MANIFEST, PENDING, TRASH, check_not_a_generation, check_not_named_as_a_generation,
    generation_path, is_marked_damaged, is_ours, is_shard_name, numbers_in, shard_name,
};
use super::fs::{self, Access, File, Lock, Outcome, if_present};
use super::io::{Aligned, Output};
use super::manifest::{Id, Manifest, PartRecord};
use super::shard::{ShardReader, ShardWriter, Stamp, Stored};
use super::sweep::{self, Sweeper};
use crate::error::{Error, Result, ensure, err};

/// The sole right to add the next generation. Dropping it before the commit leaves nothing behind.
pub(crate) struct Writer {
    /// The checkpoint directory, with links resolved.
    pub root: PathBuf,
    /// The number and the identity that the new generation will have.
    pub number: u64,
    pub id: Id,
    access: Access,
    /// What the directory held when the lock was taken.
    names: Vec<String>,
    pending: PathBuf,
    sweeper: Sweeper,
    _lock: Lock,
}

impl Writer {
    /// Makes the directory if need be, and locks it. Quick enough for the caller's thread.
    pub fn open(root: &Path, access: Access, sweeper: &Sweeper) -> Result<Writer> {
        ensure!(!root.as_os_str().is_empty(), InvalidArgument, "the checkpoint directory's path is empty");
        check_not_named_as_a_generation(root)?;
        fs::create_dirs(root, access)?;
        let root = fs::canonical(root)?;
        let lock = File::touch(&root.join(LOCK), access)?.try_lock(true)?.ok_or_else(|| {
            let root = root.display();
            err!(
                Checkpoint,
                "another writer is saving to {root}; give each process and scope its own directory"
            )
        })?;
        let names = fs::list(&root)?;
        check_not_a_generation(&root, &names).inspect_err(|_| _ = fs::remove_file(&root.join(LOCK)))?;
        let number = numbers_in(&names).last().map_or(1, |newest| newest + 1);
        ensure!(
            number <= i64::MAX as u64,
            Checkpoint,
            "{} has run out of generation numbers",
            root.display()
        );
        let id: Id = rand::random();
        let pending = root.join(format!("{PENDING}{id:032x}"));
        Ok(Writer { root, number, id, access, names, pending, sweeper: sweeper.clone(), _lock: lock })
    }

    /// Refuses a directory whose newest generation the caller does not know, and returns that generation's
    /// identity.
    pub fn check_lineage(&self, is_known: impl Fn(Id) -> bool) -> Result<Option<Id>> {
        let newest = self.number - 1;
        if newest == 0 {
            return Ok(None);
        }
        let id = Manifest::read_id(&generation_path(&self.root, newest).join(MANIFEST))?;
        ensure!(
            id.is_some_and(is_known),
            Checkpoint,
            "{} already holds generation {newest}, which this scope neither wrote nor restored from, or which \
             is damaged; restore it first, use another directory, or set the overwrite option",
            self.root.display()
        );
        Ok(id)
    }

    /// What the newest generation that can be read says that its save retained.
    pub fn last_retain(&self) -> Option<usize> {
        let read = |number| Manifest::read(&generation_path(&self.root, number).join(MANIFEST)).ok();
        numbers_in(&self.names).into_iter().rev().find_map(read)?.retain.map(usize::from)
    }

    /// Whether a shard of generation `base` is, as far as can be told without reading it, as it was.
    pub fn can_reuse(&self, base: u64, shard: &Stored) -> bool {
        let file = &shard.record.file;
        let Ok(found) = fs::stat(&generation_path(&self.root, base).join(file)) else { return false };
        found.is_file()
            && Stamp::of(&found) == shard.stamp
            && (found.mode() & 0o077 == 0) == (self.access == Access::Owner)
            && !is_marked_damaged(&self.root, &self.names, file)
    }

    /// Clears what earlier saves left, and starts a generation that will write about `bytes`.
    pub fn begin(&self, bytes: u64) -> Result<()> {
        let mut sweeping = false;
        for name in self.names.iter().filter(|name| name.starts_with(PENDING) || name.starts_with(TRASH)) {
            match self.root.join(name) {
                path if self.sweeper.is_sweeping(&path) => sweeping = true,
                path => sweep::remove(&path),
            }
        }
        if sweeping && fs::free_space(&self.root).is_ok_and(|free| free < bytes + bytes / 8 + (64 << 20)) {
            self.sweeper.wait();
        }
        Ok(fs::create_dirs(&self.pending, self.access)?)
    }

    /// Starts a new shard. No two get the same `index`.
    pub fn shard(
        &self,
        index: usize,
        header: &[u8],
        parts: Vec<PartRecord>,
        fingerprint: u128,
    ) -> Result<ShardWriter> {
        ShardWriter::create(
            &self.pending,
            shard_name(self.number, index),
            self.access,
            header,
            parts,
            fingerprint,
        )
    }

    /// Takes over a shard of generation `base` by a hard link, and says whether the file system allowed it.
    pub fn link(&self, base: u64, shard: &Stored) -> bool {
        let file = &shard.record.file;
        fs::link(&generation_path(&self.root, base).join(file), &self.pending.join(file)).is_ok()
    }

    /// Takes over a shard of generation `base` by copying it, and checks it on the way.
    pub fn copy(&self, base: u64, shard: &Stored, scratch: &mut Aligned) -> Result<Stored> {
        let (base, record) = (generation_path(&self.root, base), &shard.record);
        let target = self.pending.join(&record.file);
        let mut reader = ShardReader::open(&base, record, scratch)?;
        let mut output = Output::create(&target, self.access, record.file_bytes())?;
        output.append(&scratch[..record.header_bytes as usize])?;
        reader.drain(scratch, |piece| Ok(output.append(piece)?))?;
        output.finish()?;
        Ok(Stored { stamp: Stamp::of(&fs::stat(&target)?), ..shard.clone() })
    }

    /// Has retention spare the new generation.
    pub fn keep(&self) -> Result<()> {
        Ok(File::touch(&self.pending.join(KEEP), self.access).map(drop)?)
    }

    /// Writes the manifest and commits, unless `last_word` objects.
    pub fn commit(
        &self,
        manifest: &Manifest,
        buffers: &str,
        shards: &[Arc<Stored>],
        last_word: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let shards: Vec<&str> = shards.iter().map(|shard| shard.json.as_str()).collect();
        manifest.write(&self.pending.join(MANIFEST), self.access, buffers, &shards)?;
        fs::sync_dir(&self.pending)?;
        if self.number == 1 {
            // The directory may be new as well. One above that we cannot open is not one that we made.
            for above in self.root.ancestors().skip(1) {
                let _ = fs::sync_dir(above);
            }
        }
        last_word()?;
        let path = generation_path(&self.root, self.number);
        fs::rename(&self.pending, &path)?;
        if let Err(failure) = fs::sync_dir(&self.root) {
            // A save that reports failure should not be the one that a restore finds.
            let _ = fs::rename(&path, &self.pending);
            return Err(failure.into());
        }
        Ok(())
    }

    /// After the commit: retires all but the newest `retain` generations and those marked to keep. The save
    /// has succeeded by now, so trouble is only logged.
    pub fn retire(&self, retain: usize) {
        let older = numbers_in(&self.names);
        let outcome = older.iter().rev().skip(retain - 1).map(|&number| self.retire_one(number));
        for failure in outcome.chain(once_with(|| self.forget_damage(&older))).filter_map(Outcome::err) {
            log::warn!("{}; the next checkpoint will try again", Error::from(failure));
        }
    }

    fn retire_one(&self, number: u64) -> Outcome<()> {
        let path = generation_path(&self.root, number);
        if !fs::stat(&path)?.is_dir() {
            return Ok(());
        }
        // A reader holds a shared lock. Where directories cannot be locked, there is no telling.
        let lock = File::open_dir(&path)?.try_lock(true);
        if matches!(lock, Ok(None)) {
            return Ok(());
        }
        let names = fs::list(&path)?;
        let written_by_us = names.iter().any(|name| is_shard_name(name))
            || Manifest::read_id(&path.join(MANIFEST)).is_ok_and(|id| id.is_some());
        if !written_by_us || names.iter().any(|name| name == KEEP) {
            return Ok(());
        }
        let trash = self.root.join(format!("{TRASH}{:032x}", rand::random::<u128>()));
        if names.iter().all(|name| is_ours(name)) {
            fs::rename(&path, &trash)?;
        } else {
            fs::create_dirs(&trash, self.access)?;
            for name in names.iter().filter(|name| is_ours(name)) {
                fs::rename(&path.join(name), &trash.join(name))?;
            }
        }
        self.sweeper.start(trash);
        Ok(())
    }

    /// Drops the marks of damaged shards that no generation holds any more.
    fn forget_damage(&self, older: &[u64]) -> Outcome<()> {
        for name in &self.names {
            let Some(shard) = name.strip_prefix(DAMAGED).filter(|shard| is_shard_name(shard)) else {
                continue;
            };
            let mut held = false;
            for &number in older {
                held |= if_present(fs::stat(&generation_path(&self.root, number).join(shard)))?.is_some();
            }
            if !held {
                fs::remove_file(&self.root.join(name))?;
            }
        }
        Ok(())
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        sweep::remove(&self.pending);
    }
}
