//! Adding a generation to a checkpoint directory. See the note on the commit in [`super`].

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::directory::{
    COMPRESSED, DAMAGED, KEEP, LOCK, MANIFEST, PENDING, TRASH, check_not_a_generation,
    check_not_named_as_a_generation, generation_path, is_marked_damaged, is_shard_name, numbers_in,
    shard_name, shard_prefix,
};
use super::fs::{self, Access, File, Lock};
use super::io::Aligned;
use super::manifest::{Id, Manifest, PartRecord, format_version};
use super::shard::{ShardReader, ShardWriter, Stamp, Stored};
use super::sweep::{self, Sweeper};
use super::typed::check_is_local;
use crate::error::{Error, Result, ensure, err};

/// The sole right to add the next generation. Dropping it before the commit leaves nothing behind.
pub(crate) struct Writer {
    /// The checkpoint directory, with links resolved.
    pub root: PathBuf,
    /// The number and the identity that the new generation will have.
    pub number: u64,
    pub id: Id,
    pub access: Access,
    pub compresses: bool,
    /// What the directory held when the lock was taken: all its names, its generations, and its damaged shards.
    pub(super) names: Vec<String>,
    pub(super) older: Vec<u64>,
    pub(super) damaged: Vec<String>,
    pending: PathBuf,
    pub(super) sweeper: Sweeper,
    pub(super) lock: Lock,
}

impl Writer {
    /// Makes the directory if need be, and locks it. Quick enough for the caller's thread, unless it is locked and
    /// `wait`, which is given its real path, waits and says to try again.
    pub fn open(
        root: &Path,
        access: Access,
        sweeper: &Sweeper,
        wait: impl Fn(&Path) -> Result<bool>,
    ) -> Result<Writer> {
        ensure!(!root.as_os_str().is_empty(), InvalidArgument, "the checkpoint directory's path is empty");
        check_is_local(root)?;
        check_not_named_as_a_generation(root)?;
        fs::create_dirs(root, access)?;
        let root = fs::canonical(root)?;
        let lock = loop {
            match File::touch(&root.join(LOCK), access)?.try_lock(true) {
                Ok(Some(lock)) => break lock,
                Ok(None) if wait(&root)? => {}
                Ok(None) => {
                    return Err(err!(
                        Checkpoint,
                        "another writer is saving to {}; give each process and scope its own directory",
                        root.display()
                    ));
                }
                Err(failure) => {
                    return Err(err!(
                        Checkpoint,
                        "{}. A checkpoint directory needs flock: mount Lustre with the option flock and NFS without \
                         nolock, or use another file system",
                        Error::from(failure)
                    ));
                }
            }
        };
        let names = fs::list(&root)?;
        check_not_a_generation(&root, &names).inspect_err(|_| _ = fs::remove_file(&root.join(LOCK)))?;
        let older = numbers_in(&names);
        let number = older.last().map_or(1, |newest| newest + 1);
        ensure!(
            number <= i64::MAX as u64,
            Checkpoint,
            "{} has run out of generation numbers",
            root.display()
        );
        let id: Id = rand::random();
        let pending = root.join(format!("{PENDING}{id:032x}"));
        let damaged =
            names.iter().filter_map(|name| name.strip_prefix(DAMAGED)).filter(|it| is_shard_name(it));
        let damaged = damaged.map(str::to_owned).collect();
        Ok(Writer {
            root,
            number,
            id,
            access,
            compresses: false,
            names,
            older,
            damaged,
            pending,
            sweeper: sweeper.clone(),
            lock,
        })
    }

    fn newest_manifest(&self) -> Option<PathBuf> {
        self.older.last().map(|&newest| generation_path(&self.root, newest).join(MANIFEST))
    }

    /// Refuses a directory whose newest generation the caller does not know, unless the writer that it is `replacing`
    /// added that. Returns that generation's identity.
    pub fn check_lineage(&self, is_known: impl Fn(Id) -> bool, replacing: Option<Id>) -> Result<Option<Id>> {
        let Some(manifest) = self.newest_manifest() else { return Ok(None) };
        let id = Manifest::read_id(&manifest)?;
        let is_superseded =
            || replacing.is_some_and(|writer| Manifest::read(&manifest).is_ok_and(|it| it.writer == writer));
        ensure!(
            id.is_some_and(is_known) || is_superseded(),
            Checkpoint,
            "{} already holds generation {}, which this scope neither wrote nor restored from, or which \
             is damaged; restore it first, use another directory, or set the overwrite option",
            self.root.display(),
            self.number - 1
        );
        Ok(id)
    }

    /// Who may read the newest generation.
    pub fn last_access(&self) -> Option<Access> {
        fs::stat(&self.newest_manifest()?).ok().map(|manifest| Access::of(&manifest))
    }

    /// Whether the newest generation is compressed.
    pub fn was_compressed(&self) -> bool {
        let names = self.older.last().and_then(|&newest| fs::list(&generation_path(&self.root, newest)).ok());
        names.is_some_and(|names| names.iter().any(|name| name.ends_with(COMPRESSED)))
    }

    /// Tries the step of a commit that some mounts lack, and leaves nothing behind.
    pub fn rehearse(&self) -> Result<()> {
        fs::create_dirs(&self.pending, self.access)?;
        self.keep()?;
        let trash = self.root.join(format!("{TRASH}{:032x}", self.id));
        self.rename_pending(&trash).map(|()| sweep::remove(&trash))
    }

    fn rename_pending(&self, to: &Path) -> Result<()> {
        fs::rename(&self.pending, to).map_err(|failure| match failure.is_unsupported() {
            true => err!(
                Checkpoint,
                "{}. A commit renames a folder, which a mounted bucket cannot do; use a POSIX file system",
                Error::from(failure)
            ),
            false => failure.into(),
        })
    }

    /// What the newest generation that can be read says that its save retained.
    pub fn last_retain(&self) -> Option<usize> {
        let read = |number| Manifest::read(&generation_path(&self.root, number).join(MANIFEST)).ok();
        self.older.iter().copied().rev().find_map(read)?.retain.map(usize::from)
    }

    /// Whether a shard of generation `base` is, as far as can be told without reading it, as it was.
    pub fn can_reuse(&self, base: u64, shard: &Stored) -> bool {
        let file = &shard.record.file;
        let Ok(found) = fs::stat(&generation_path(&self.root, base).join(file)) else { return false };
        found.is_file()
            && Stamp::of(&found) == shard.stamp
            && Access::of(&found) == self.access
            && shard.record.frames_bytes.is_some() == self.compresses
            && !is_marked_damaged(&self.root, &self.damaged, file)
            // A generation that was copied in under a lower number has shards with the names of the new ones.
            && !file.starts_with(&shard_prefix(self.number))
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
            shard_name(self.number, index, self.compresses),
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
        let mut reader = ShardReader::open(&base, record, scratch)?;
        let (header, parts) = (&scratch[..record.header_bytes as usize], record.parts.clone());
        let mut copy = ShardWriter::create(
            &self.pending,
            record.file.clone(),
            self.access,
            header,
            parts,
            record.fingerprint,
        )?;
        reader.drain(scratch, |piece| copy.write(piece))?;
        copy.finish()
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
        let version = format_version(shards.iter().map(|shard| &shard.record));
        let shards: Vec<&str> = shards.iter().map(|shard| shard.json.as_str()).collect();
        manifest.write(&self.pending.join(MANIFEST), self.access, version, buffers, &shards)?;
        fs::sync_dir(&self.pending)?;
        if self.number == 1 {
            // The directory may be new as well. One above that we cannot open is not one that we made.
            for above in self.root.ancestors().skip(1) {
                let _ = fs::sync_dir(above);
            }
        }
        last_word()?;
        let path = generation_path(&self.root, self.number);
        self.rename_pending(&path)?;
        if let Err(failure) = fs::sync_dir(&self.root) {
            // A save that reports failure should not be the one that a restore finds.
            let _ = fs::rename(&path, &self.pending);
            return Err(failure.into());
        }
        Ok(())
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        sweep::remove(&self.pending);
    }
}
