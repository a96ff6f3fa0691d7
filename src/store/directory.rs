//! The names inside a checkpoint directory, and opening a generation to read it.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use parking_lot::Mutex;

use super::fs::{self, Access, File, Lock, if_present};
use super::manifest::Manifest;
use super::typed::check_is_local;
use crate::error::{Result, ensure, err};

pub(crate) const MANIFEST: &str = "manifest.json";
/// How a shard's name ends.
const PLAIN: &str = ".safetensors";
pub(super) const COMPRESSED: &str = ".compressed";
/// In a generation: retention spares it.
pub(super) const KEEP: &str = "keep";
pub(super) const LOCK: &str = ".ctxpool-lock";
/// A generation has lost its mark to keep since the last save.
pub(super) const RELEASED: &str = ".ctxpool-released";
/// Followed by a random number: a generation that is not committed.
pub(super) const PENDING: &str = ".ctxpool-pending-";
/// Followed by a random number: a generation on its way out.
pub(super) const TRASH: &str = ".ctxpool-trash-";
/// Followed by a shard's name: that shard failed a check. A shard keeps its name when it is linked.
pub(super) const DAMAGED: &str = ".ctxpool-damaged-";

pub(crate) fn generation_path(root: &Path, number: u64) -> PathBuf {
    root.join(format!("gen-{number:08}"))
}

pub(super) fn generation_number(name: &str) -> Option<u64> {
    let digits = name.strip_prefix("gen-")?;
    let number = digits.parse::<i64>().ok().and_then(|number| u64::try_from(number).ok())?;
    let is_padded = digits.len() == 8 || (digits.len() > 8 && !digits.starts_with('0'));
    (number > 0 && is_padded && !digits.starts_with('+')).then_some(number)
}

/// The name of a shard that generation `number` is the first to hold.
pub(super) fn shard_name(number: u64, index: usize, is_compressed: bool) -> String {
    format!("{}{index:05}{}", shard_prefix(number), if is_compressed { COMPRESSED } else { PLAIN })
}

pub(super) fn shard_prefix(number: u64) -> String {
    format!("shard-{number:08}-")
}

pub(super) fn is_shard_name(name: &str) -> bool {
    let is_number = |text: &str| (1..=20).contains(&text.len()) && text.bytes().all(|c| c.is_ascii_digit());
    let numbers = name
        .strip_prefix("shard-")
        .and_then(|rest| rest.strip_suffix(PLAIN).or(rest.strip_suffix(COMPRESSED)));
    numbers.and_then(|numbers| numbers.split_once('-')).is_some_and(|(a, b)| is_number(a) && is_number(b))
}

/// Whether ctxpool puts a file of this name in a generation.
pub(super) fn is_ours(name: &str) -> bool {
    name == MANIFEST || name == KEEP || is_shard_name(name)
}

/// The generation numbers among a directory's names, oldest first.
pub(super) fn numbers_in(names: &[String]) -> Vec<u64> {
    let mut numbers: Vec<u64> = names.iter().filter_map(|name| generation_number(name)).collect();
    numbers.sort_unstable();
    numbers
}

/// The committed generations, oldest first. A directory that does not exist has none.
pub(super) fn committed(root: &Path) -> Result<Vec<u64>> {
    check_is_local(root)?;
    let names = if_present(fs::list(root))?.unwrap_or_default();
    check_not_a_generation(root, &names)?;
    let mut numbers = numbers_in(&names);
    // Retention leaves an old generation's directory behind if someone else's files are in it. The newest
    // always counts, so that its loss is reported rather than passed over.
    let newest = numbers.last().copied();
    numbers.retain(|&number| {
        let has_ours = |names: Vec<String>| names.iter().any(|name| is_ours(name));
        Some(number) == newest || fs::list(&generation_path(root, number)).map_or(true, has_ours)
    });
    Ok(numbers)
}

/// Catches a path that goes one level too deep, which would otherwise pass for an empty directory.
pub(super) fn check_not_a_generation(path: &Path, names: &[String]) -> Result<()> {
    let is_our_manifest =
        |name: &str| name == MANIFEST && Manifest::read_id(&path.join(name)).is_ok_and(|id| id.is_some());
    ensure!(
        !names.iter().any(|name| is_shard_name(name) || is_our_manifest(name)),
        Checkpoint,
        "{} is one generation of a checkpoint; name the directory above it",
        path.display()
    );
    Ok(())
}

/// Catches a new directory that would pass for the newest generation of the checkpoint above it.
pub(super) fn check_not_named_as_a_generation(path: &Path) -> Result<()> {
    let has_the_name = path.file_name().and_then(|name| generation_number(name.to_str()?)).is_some();
    ensure!(
        !(has_the_name && fs::stat(&path.with_file_name(LOCK)).is_ok()),
        Checkpoint,
        "{} would be one generation of a checkpoint; name the directory above it",
        path.display()
    );
    Ok(())
}

/// Damage that could not be noted on disk, such as in a full or read-only directory.
static UNMARKED: Mutex<BTreeSet<PathBuf>> = Mutex::new(BTreeSet::new());

/// Notes that a shard failed a check, so that no later save, by any process, links to it.
pub(super) fn mark_damaged(root: &Path, shard: &str) {
    let mark = root.join(format!("{DAMAGED}{shard}"));
    if File::touch(&mark, Access::Owner).is_err() {
        UNMARKED.lock().insert(mark);
    }
}

/// `marked` lists the shards that have a mark in `root`.
pub(super) fn is_marked_damaged(root: &Path, marked: &[String], shard: &str) -> bool {
    let unmarked = UNMARKED.lock();
    marked.iter().any(|name| name == shard)
        || (!unmarked.is_empty() && unmarked.contains(&root.join(format!("{DAMAGED}{shard}"))))
}

/// A committed generation, which retention leaves alone while this lives.
pub(crate) struct Held {
    /// The checkpoint directory, with links resolved.
    pub root: PathBuf,
    pub number: u64,
    pub path: PathBuf,
    pub was_newest: bool,
    _lock: Option<Lock>,
}

impl Held {
    /// Holds the named generation, else the newest. `None` only if nothing was ever committed.
    pub fn find(root: &Path, wanted: Option<u64>) -> Result<Option<Held>> {
        // Each further round means that a writer retired our choice after it was listed.
        for _ in 0..100 {
            let numbers = committed(root)?;
            let Some(&newest) = numbers.last() else { return Ok(None) };
            let number = wanted.unwrap_or(newest);
            if !numbers.contains(&number) {
                return Err(err!(
                    Checkpoint,
                    "{} has no generation {number}, only {numbers:?}",
                    root.display()
                ));
            }
            let root = fs::canonical(root)?;
            let path = generation_path(&root, number);
            let Some(directory) = if_present(File::open_dir(&path))? else { continue };
            let lock = match directory.try_lock(false) {
                Ok(None) => {
                    std::thread::sleep(std::time::Duration::from_millis(5));
                    continue;
                }
                Ok(lock) => lock,
                // Reading must work where locks do not.
                Err(_) => None,
            };
            if if_present(fs::stat(&path))?.is_some() {
                return Ok(Some(Held { root, number, path, was_newest: number == newest, _lock: lock }));
            }
        }
        Err(err!(
            Checkpoint,
            "the generation in {} is a broken link, or keeps being replaced",
            root.display()
        ))
    }

    /// As [`Held::find`], where there has to be one.
    pub fn require(root: &Path, wanted: Option<u64>) -> Result<Held> {
        Self::find(root, wanted)?.ok_or_else(|| nothing_committed(root))
    }

    pub fn manifest(&self) -> Result<Manifest> {
        Manifest::read(&self.path.join(MANIFEST))
    }

    /// Adds the way out to an error that was found in this generation's files.
    pub fn with_fallback(&self, error: crate::Error) -> crate::Error {
        let older = committed(&self.root).unwrap_or_default().into_iter().rfind(|&other| other < self.number);
        match older {
            Some(older) => crate::Error::new(
                error.kind(),
                format!("{error}. To fall back on generation {older}, restore it by number"),
            ),
            None => error,
        }
    }
}

pub(crate) fn nothing_committed(root: &Path) -> crate::Error {
    let why = if fs::is_dir(root).is_ok() { "nothing was ever committed there" } else { "it does not exist" };
    err!(Checkpoint, "there is no checkpoint in {}: {why}", root.display())
}
