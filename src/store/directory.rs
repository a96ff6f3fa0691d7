//! The names inside a checkpoint directory.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use parking_lot::Mutex;

use super::fs::{self, Access, File, if_present};
use super::local_path::check_is_local;
use super::manifest::Manifest;
use super::url::Url;
use crate::error::{Result, ensure, err};

pub(crate) const MANIFEST: &str = "manifest.json";
/// In an object store: the list of generations.
pub(super) const HEAD: &str = "ctxpool-head.json";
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

/// The generation numbers among a directory's names, oldest first, less those that are hidden.
pub(super) fn numbers_in(names: &[String]) -> Vec<u64> {
    let hidden = super::in_place::hidden_in(names);
    let mut numbers: Vec<u64> = names.iter().filter_map(|name| generation_number(name)).collect();
    numbers.retain(|number| !hidden.contains(number));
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

/// Catches a path that goes one level too deep, or holds a bucket's layout, and would otherwise pass for an empty
/// directory.
pub(super) fn check_not_a_generation(path: &Path, names: &[String]) -> Result<()> {
    ensure!(
        !names.iter().any(|name| name == HEAD),
        Checkpoint,
        "{} is a copy or a mount of a checkpoint in an object store; name that by its URL",
        path.display()
    );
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
        remember_damage(mark);
    }
}

pub(super) fn remember_damage(mark: PathBuf) {
    UNMARKED.lock().insert(mark);
}

/// `marked` lists the shards that have a mark in `root`.
pub(super) fn is_marked_damaged(root: &Path, marked: &[String], shard: &str) -> bool {
    let unmarked = UNMARKED.lock();
    marked.iter().any(|name| name == shard)
        || (!unmarked.is_empty() && unmarked.contains(&root.join(format!("{DAMAGED}{shard}"))))
}

pub(crate) fn nothing_committed(root: &Path) -> crate::Error {
    let is_there = fs::is_dir(root).is_ok() || matches!(Url::parse(root), Ok(Some(_)));
    let why = if is_there { "nothing was ever committed there" } else { "it does not exist" };
    err!(Checkpoint, "there is no checkpoint in {}: {why}", root.display())
}
