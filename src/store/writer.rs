//! Adding a generation to a folder. See the note on the commit in [`super`].

use std::path::{Path, PathBuf};

use super::claim::claimant;
use super::contract::{ByteSink, CommitContents, NextGeneration, Writer};
use super::directory::{
    COMPRESSED, DAMAGED, KEEP, LOCK, MANIFEST, PENDING, TRASH, check_not_a_generation,
    check_not_named_as_a_generation, generation_path, is_marked_damaged, is_shard_name, numbers_in,
    shard_name, shard_prefix,
};
use super::folder::GenerationFolder;
use super::fs::{self, Access, File, Lock, LockKind};
use super::in_place;
use super::io::{Aligned, FileSink};
use super::local_path::check_is_local;
use super::manifest::{Id, Manifest, ShardRecord};
use super::retention::SparedGenerations;
use super::shard::{ShardReader, ShardWriter, Stamp, StoredShard};
use super::sweep::{self, Sweeper};
use crate::error::{Error, Result, ensure, err};

/// The sole right to add the next generation. Dropping it before the commit leaves nothing in sight.
pub(super) struct FolderWriter {
    pub next: NextGeneration,
    /// What the directory held when the lock was taken: all its names, its generations, and its damaged shards.
    pub(super) names: Vec<String>,
    pub(super) older: Vec<u64>,
    pub(super) damaged: Vec<String>,
    pending: PathBuf,
    pub(super) sweeper: Sweeper,
    /// `None` where files cannot be locked, and one writer is taken on trust.
    lock: Option<Lock>,
    /// See [`super::in_place`].
    pub(super) is_in_place: bool,
}

impl FolderWriter {
    /// Makes the directory if need be, and locks it. Quick enough for the caller's thread, unless it is locked and
    /// `wait`, which is given its real path, waits and says to try again.
    pub fn open(
        root: &Path,
        access: Access,
        sweeper: &Sweeper,
        wait: impl Fn(&Path) -> Result<bool>,
    ) -> Result<FolderWriter> {
        ensure!(!root.as_os_str().is_empty(), InvalidArgument, "the checkpoint directory's path is empty");
        check_is_local(root)?;
        check_not_named_as_a_generation(root)?;
        fs::create_dirs(root, access)?;
        let root = fs::canonical(root)?;
        let lock = loop {
            match File::touch(&root.join(LOCK), access).and_then(|file| file.try_lock(LockKind::Exclusive)) {
                Ok(Some(lock)) => break Some(lock),
                Ok(None) if wait(&root)? => {}
                Ok(None) => {
                    return Err(err!(
                        Checkpoint,
                        "another writer is saving to {}; give each process and scope its own directory",
                        root.display()
                    ));
                }
                // Mountpoint for S3 cannot open an existing file to write, so there is no lock to be had.
                Err(failure)
                    if failure.is_unsupported() && fs::list(&root)?.iter().any(|name| name == LOCK) =>
                {
                    break None;
                }
                Err(failure) => return Err(failure.into()),
            }
        };
        let names = fs::list(&root)?;
        check_not_a_generation(&root, &names).inspect_err(|_| _ = fs::remove_file(&root.join(LOCK)))?;
        let older = numbers_in(&names);
        let next = NextGeneration::after(older.last().copied(), root, access)?;
        let is_in_place = in_place::is_needed(&next.root);
        let pending = match is_in_place {
            true => generation_path(&next.root, next.number),
            false => next.root.join(format!("{PENDING}{:032x}", next.id)),
        };
        let damaged =
            names.iter().filter_map(|name| name.strip_prefix(DAMAGED)).filter(|it| is_shard_name(it));
        let damaged = damaged.map(str::to_owned).collect();
        Ok(FolderWriter { next, names, older, damaged, pending, sweeper: sweeper.clone(), lock, is_in_place })
    }

    fn newest_manifest(&self) -> Option<PathBuf> {
        self.older.last().map(|&newest| generation_path(&self.next.root, newest).join(MANIFEST))
    }

    fn rename_pending(&self, to: &Path) -> Result<()> {
        fs::rename(&self.pending, to).map_err(|failure| match failure.is_unsupported() {
            true => err!(
                Checkpoint,
                "{}. A commit renames a folder, which this mount cannot do; use another file system, or an object store's URL",
                Error::from(failure)
            ),
            false => failure.into(),
        })
    }

    /// Has retention spare the new generation.
    fn keep(&self) -> Result<()> {
        Ok(File::touch(&self.pending.join(KEEP), self.next.access).map(drop)?)
    }

    fn make_pending(&self) -> Result<()> {
        let NextGeneration { root, number, access, .. } = &self.next;
        for hidden in in_place::hidden_in(&self.names) {
            // Asked again, because the writer that this one replaces may have committed it since the listing.
            if in_place::is_hidden(root, hidden) {
                in_place::clear(root, hidden)?;
            }
        }
        if self.is_in_place && !in_place::is_hidden(root, *number) {
            ensure!(
                fs::stat(&self.pending).is_err(),
                Checkpoint,
                "another writer has just saved to {}",
                root.display()
            );
            in_place::hide(root, *number, *access)?;
        }
        Ok(fs::create_dirs(&self.pending, *access)?)
    }

    /// Deletes what an unfinished save left. Where files cannot be locked, that save may still be running, so its
    /// folder is renamed first: it then fails to commit, rather than commit half a generation.
    fn clear_debris(&self, path: &Path) {
        let trash = self.next.root.join(format!("{TRASH}{:032x}", rand::random::<u128>()));
        match self.lock {
            Some(_) => sweep::remove(path),
            None => fs::rename(path, &trash).iter().for_each(|()| sweep::remove(&trash)),
        }
    }
}

impl Writer for FolderWriter {
    fn next(&self) -> &NextGeneration {
        &self.next
    }

    fn next_mut(&mut self) -> &mut NextGeneration {
        &mut self.next
    }

    fn last_id(&self) -> Result<Option<Id>> {
        self.newest_manifest().map_or(Ok(None), |manifest| Manifest::read_id(&manifest))
    }

    fn last_writer(&self) -> Option<Id> {
        Some(Manifest::read(&self.newest_manifest()?).ok()?.writer)
    }

    fn claimant(&self) -> Option<Id> {
        claimant(&self.next.root)
    }

    /// The claim is not synced. If a crash of the machine loses it, its writer has ended too, or will claim again.
    fn claim(&mut self, writer: Id) -> Result<bool> {
        let (path, text) = (self.next.root.join(LOCK), format!("{writer:032x}\n"));
        match &self.lock {
            _ if self.claimant() == Some(writer) => {}
            Some(lock) => lock.sign(&text)?,
            None => {
                fs::remove_file(&path)?;
                File::create(&path, self.next.access)?.write(text.as_bytes(), 0)?;
            }
        }
        Ok(true)
    }

    fn last_access(&self) -> Option<Access> {
        fs::stat(&self.newest_manifest()?).ok().map(|manifest| Access::of(&manifest))
    }

    fn was_compressed(&self) -> bool {
        let names =
            self.older.last().and_then(|&newest| fs::list(&generation_path(&self.next.root, newest)).ok());
        names.is_some_and(|names| names.iter().any(|name| name.ends_with(COMPRESSED)))
    }

    fn rehearse(&self) -> Result<()> {
        if self.is_in_place {
            // Not under the next generation's name, which the writer that this one replaces may be committing.
            let probe = self.next.root.join(format!("{PENDING}{:032x}", self.next.id));
            fs::create_dirs(&probe, self.next.access)?;
            File::create(&probe.join(KEEP), self.next.access)?;
            return Ok(sweep::try_to_remove(&probe)?);
        }
        self.make_pending()?;
        self.keep()?;
        let trash = self.next.root.join(format!("{TRASH}{:032x}", self.next.id));
        self.rename_pending(&trash).map(|()| sweep::remove(&trash))
    }

    fn last_retain(&self) -> Option<usize> {
        let read = |number| Manifest::read(&generation_path(&self.next.root, number).join(MANIFEST)).ok();
        self.older.iter().copied().rev().find_map(read)?.retain.map(usize::from)
    }

    fn can_reuse(&self, base: u64, shard: &StoredShard) -> bool {
        let file = &shard.record.file;
        let Ok(found) = fs::stat(&generation_path(&self.next.root, base).join(file)) else { return false };
        found.is_file()
            && Stamp::of(&found) == shard.stamp
            && Access::of(&found) == self.next.access
            && shard.record.frames_bytes.is_some() == self.next.compresses
            && !is_marked_damaged(&self.next.root, &self.damaged, file)
            // A generation that was copied in under a lower number has shards with the names of the new ones.
            && !file.starts_with(&shard_prefix(self.next.number))
    }

    fn begin(&self, bytes: u64) -> Result<()> {
        let mut sweeping = false;
        for name in self.names.iter().filter(|name| name.starts_with(PENDING) || name.starts_with(TRASH)) {
            match self.next.root.join(name) {
                path if self.sweeper.is_sweeping(&path) => sweeping = true,
                path => self.clear_debris(&path),
            }
        }
        if sweeping && fs::free_space(&self.next.root).is_ok_and(|free| free < bytes + bytes / 8 + (64 << 20))
        {
            self.sweeper.wait();
        }
        self.make_pending()
    }

    fn shard_name(&self, index: usize) -> String {
        shard_name(self.next.number, index, self.next.compresses)
    }

    fn create(&self, file: &str, bytes: u64) -> Result<Box<dyn ByteSink>> {
        let create = if self.is_in_place { FileSink::create_plainly } else { FileSink::create };
        Ok(Box::new(create(&self.pending.join(file), self.next.access, bytes)?))
    }

    fn link(&self, base: u64, shard: &StoredShard) -> bool {
        let file = &shard.record.file;
        fs::link(&generation_path(&self.next.root, base).join(file), &self.pending.join(file)).is_ok()
    }

    fn copy(&self, base: u64, shard: &StoredShard, scratch: &mut Aligned) -> Result<StoredShard> {
        let (base, record @ ShardRecord { file, .. }) =
            (GenerationFolder::unlocked(&self.next.root, base), &shard.record);
        let mut reader = ShardReader::open(&base, record, scratch)?;
        let (header, parts) = (&scratch[..record.header_bytes as usize], record.parts.clone());
        let mut copy =
            ShardWriter::create(|bytes| self.create(file, bytes), file, header, parts, record.fingerprint)?;
        reader.drain(scratch, |piece| copy.write(piece))?;
        copy.finish()
    }

    fn commit(
        &mut self,
        contents: &CommitContents<'_>,
        last_word: &dyn Fn() -> Result<()>,
    ) -> Result<PathBuf> {
        if contents.keep {
            self.keep()?;
        }
        contents.write_manifest(self, MANIFEST)?;
        fs::sync_dir(&self.pending)?;
        if self.next.number == 1 {
            // The directory may be new as well. One above that we cannot open is not one that we made.
            for above in self.next.root.ancestors().skip(1) {
                let _ = fs::sync_dir(above);
            }
        }
        last_word()?;
        let path = generation_path(&self.next.root, self.next.number);
        // A mounted bucket may grant every machine its own lock.
        let is_alone = self.lock.is_some() && !self.is_in_place;
        ensure!(
            is_alone || claimant(&self.next.root).is_none_or(|it| it == contents.manifest.writer),
            Checkpoint,
            "a newer writer has claimed {} during this save",
            self.next.root.display()
        );
        if self.is_in_place {
            in_place::reveal(&self.next.root, self.next.number)?;
            fs::sync_dir(&self.next.root)?;
            return Ok(path);
        }
        self.rename_pending(&path)?;
        if let Err(failure) = fs::sync_dir(&self.next.root) {
            // A save that reports failure should not be the one that a restore finds.
            let _ = fs::rename(&path, &self.pending);
            return Err(failure.into());
        }
        Ok(path)
    }

    fn retire(&self, retain: usize, spared: &mut SparedGenerations) {
        self.retire_older(retain, spared);
    }
}

impl Drop for FolderWriter {
    fn drop(&mut self) {
        // A generation that is hidden in place is left to the next save, as its number may be another writer's by now.
        if !self.is_in_place {
            sweep::remove(&self.pending);
        }
    }
}
