//! The traits that each kind of store implements: [`Store`] finds generations, [`GenerationFiles`] reads one, and
//! [`Writer`] adds the next.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::folder::Folder;
use super::fs::{Access, IoResult};
use super::inspect::Generation;
use super::io::Aligned;
use super::manifest::{Id, Manifest, PartRecord};
use super::retention::SparedGenerations;
use super::shard::{ShardWriter, Stamp, StoredShard};
use super::sweep::Sweeper;
use super::url::Url;
use crate::error::{Detail, Error, Result, ensure, err};

/// Called with the real path of a folder that another writer has locked. It may sleep, and returns whether to try
/// again.
pub(crate) type Wait<'a> = &'a dyn Fn(&Path) -> Result<bool>;

/// One checkpoint directory.
pub(crate) trait Store {
    /// The committed generations, oldest first.
    fn generations(&self) -> Result<Vec<Generation>>;
    /// The named generation, else the newest. `None` only if nothing was ever committed.
    fn hold(&self, wanted: Option<u64>) -> Result<Option<OpenGeneration>>;
    fn keep(&self, number: u64, kept: bool) -> Result<()>;
    fn writer(&self, access: Access, sweeper: &Sweeper, wait: Wait<'_>) -> Result<Box<dyn Writer>>;
}

/// The store that a path or a URL names.
pub(crate) fn store_at(location: &Path) -> Result<Box<dyn Store + '_>> {
    match Url::parse(location)? {
        None => Ok(Box::new(Folder(location))),
        #[cfg(feature = "object-stores")]
        Some(url) => Ok(Box::new(super::bucket::Bucket::open(url)?)),
        #[cfg(not(feature = "object-stores"))]
        Some(url) => Err(err!(InvalidArgument, "{url} needs the crate's feature object-stores")),
    }
}

/// A committed generation. In a folder, retention leaves it alone while this lives.
pub(crate) struct OpenGeneration {
    /// The checkpoint directory, in the one spelling that every way of naming it has.
    pub root: PathBuf,
    pub number: u64,
    pub path: PathBuf,
    pub was_newest: bool,
    pub files: Box<dyn GenerationFiles>,
}

pub(crate) trait GenerationFiles: Shards {
    fn manifest(&self) -> Result<Manifest>;
    /// The writer that last claimed the directory, if that can be read.
    fn claimant(&self) -> Option<Id>;
    fn is_kept(&self) -> bool;
    /// The newest generation before this one.
    fn older(&self) -> Option<u64>;
}

/// Where one generation's shards are read from.
pub(crate) trait Shards: Sync {
    fn is_remote(&self) -> bool {
        false
    }
    fn path_of(&self, file: &str) -> PathBuf;
    fn stamp(&self, file: &str) -> IoResult<Stamp>;
    fn open(&self, file: &str) -> IoResult<(Box<dyn ByteSource>, Stamp)>;
    /// Notes that a shard failed a check, so that no later save reuses it.
    fn mark_damaged(&self, file: &str);
}

/// A file that is read from front to back.
pub(crate) trait ByteSource {
    /// Reads at least `needed` bytes, and may fill the rest of `into`.
    fn read(&mut self, into: &mut [u8], needed: usize, offset: u64) -> IoResult<()>;
    /// Bypasses the page cache if it can, and says whether it does.
    fn go_direct(&self) -> bool;
}

/// A new file that is written from front to back, and no longer than was said when it was made.
pub(crate) trait ByteSink {
    /// Whether large pieces go out with no copy.
    fn is_direct(&self) -> bool;
    fn append(&mut self, data: &[u8]) -> IoResult<()>;
    /// Makes it durable.
    fn close(self: Box<Self>) -> Result<Stamp>;
}

impl OpenGeneration {
    pub fn find(root: &Path, wanted: Option<u64>) -> Result<Option<OpenGeneration>> {
        store_at(root)?.hold(wanted)
    }

    /// As [`OpenGeneration::find`], where there has to be one.
    pub fn require(root: &Path, wanted: Option<u64>) -> Result<OpenGeneration> {
        Self::find(root, wanted)?.ok_or_else(|| super::directory::nothing_committed(root))
    }

    pub fn manifest(&self) -> Result<Manifest> {
        self.files.manifest()
    }

    /// Adds advice on restoring an older generation to an error that was found in this one's files.
    pub fn with_fallback(&self, error: Error) -> Error {
        match self.files.older().filter(|_| error.detail() != Detail::Unserved) {
            Some(older) => Error::new(
                error.kind(),
                format!("{error}. To fall back on generation {older}, restore it by number"),
            ),
            None => error,
        }
    }
}

pub(super) fn no_such_generation(root: &Path, number: u64, numbers: &[u64]) -> Error {
    err!(Checkpoint, "{} has no generation {number}, only {numbers:?}", root.display())
}

/// The generation that a writer adds.
pub(crate) struct NextGeneration {
    /// As [`OpenGeneration::root`].
    pub root: PathBuf,
    pub number: u64,
    pub id: Id,
    pub access: Access,
    pub compresses: bool,
}

impl NextGeneration {
    pub(super) fn after(newest: Option<u64>, root: PathBuf, access: Access) -> Result<NextGeneration> {
        let number = newest.map_or(1, |newest| newest.saturating_add(1));
        ensure!(
            number <= i64::MAX as u64,
            Checkpoint,
            "{} has run out of generation numbers",
            root.display()
        );
        Ok(NextGeneration { root, number, id: rand::random(), access, compresses: false })
    }
}

/// What a commit writes, with the JSON of the list of buffers standing in for the manifest's own.
pub(crate) struct CommitContents<'a> {
    pub manifest: &'a Manifest,
    pub buffers: &'a str,
    pub shards: &'a [Arc<StoredShard>],
    /// Retention is to spare it.
    pub keep: bool,
    /// How many of the newest generations to leave, besides those that are kept.
    pub retain: usize,
}

/// Adds the next generation. If it never commits, its files are cleared when it is dropped, or by the next writer.
pub(crate) trait Writer: Send + Sync {
    fn is_remote(&self) -> bool {
        false
    }
    fn next(&self) -> &NextGeneration;
    fn next_mut(&mut self) -> &mut NextGeneration;

    /// The newest generation's identity, unless there is none or it is damaged.
    fn last_id(&self) -> Result<Option<Id>>;
    /// The identity of the scope that saved the newest generation.
    fn last_writer(&self) -> Option<Id>;
    /// Who may read the newest generation.
    fn last_access(&self) -> Option<Access>;
    /// How many generations the newest one's save retained, if not the default.
    fn last_retain(&self) -> Option<usize>;
    fn was_compressed(&self) -> bool;

    /// See the note on fencing in [`super::claim`].
    fn claimant(&self) -> Option<Id>;
    /// Makes `writer` the directory's claimant. False if another has claimed or committed since this was opened, which
    /// then has to be opened again.
    fn claim(&mut self, writer: Id) -> Result<bool>;
    /// Tries whatever a commit needs that opening and claiming do not, and leaves nothing behind.
    fn rehearse(&self) -> Result<()>;

    /// Whether a shard of generation `base` is, as far as can be told without reading it, as it was.
    fn can_reuse(&self, base: u64, shard: &StoredShard) -> bool;
    /// Starts a generation that will write about `bytes`.
    fn begin(&self, bytes: u64) -> Result<()>;
    /// The file name of a new shard.
    fn shard_name(&self, index: usize) -> String;

    /// Starts a file of the new generation, of at most `bytes`.
    fn create(&self, file: &str, bytes: u64) -> Result<Box<dyn ByteSink>>;
    /// Starts a new shard. No two get the same `index`.
    fn shard(
        &self,
        index: usize,
        header: &[u8],
        parts: Vec<PartRecord>,
        fingerprint: u128,
    ) -> Result<ShardWriter> {
        let file = self.shard_name(index);
        ShardWriter::create(|bytes| self.create(&file, bytes), &file, header, parts, fingerprint)
    }

    /// Takes over a shard of generation `base` as it lies, and says whether that was possible.
    fn link(&self, base: u64, shard: &StoredShard) -> bool;
    /// Takes over one that could not be linked, and checks it on the way.
    fn copy(&self, base: u64, shard: &StoredShard, scratch: &mut Aligned) -> Result<StoredShard>;
    /// Writes the manifest and commits, unless `last_word` objects. Returns where the generation is.
    fn commit(
        &mut self,
        contents: &CommitContents<'_>,
        last_word: &dyn Fn() -> Result<()>,
    ) -> Result<PathBuf>;
    /// Deletes what is not retained. The save has succeeded by now, so trouble is only logged.
    fn retire(&self, retain: usize, spared: &mut SparedGenerations);
}
