//! Folders that cannot be trusted to rename a directory in one step, such as a mounted bucket.
//!
//! There a generation is written, and later deleted, under its own name. A mark beside it hides it meanwhile, so the
//! commit is the deletion of one file, after the manifest.

use std::path::{Path, PathBuf};

use super::directory::{LOCK, generation_number, generation_path};
use super::fs::{self, Access, File, IoResult};
use super::sweep;

/// Followed by a generation's name: that generation is not there, whatever its directory holds.
const HIDDEN: &str = ".ctxpool-hidden-";
const PROBE: &str = ".ctxpool-link";

/// No call tells whether a rename is atomic, and gcsfuse can be set to move a folder file by file. But no bucket has
/// hard links, and writing in place is safe on any other file system that lacks them.
pub(super) fn is_needed(root: &Path) -> bool {
    let lacks_links = fs::link(&root.join(LOCK), &root.join(PROBE)).is_err_and(|it| it.is_unsupported());
    if !lacks_links {
        let _ = fs::remove_file(&root.join(PROBE));
    }
    lacks_links
}

fn mark(root: &Path, number: u64) -> PathBuf {
    root.join(format!("{HIDDEN}gen-{number:08}"))
}

/// The hidden generations among a directory's names.
pub(super) fn hidden_in(names: &[String]) -> Vec<u64> {
    names.iter().filter_map(|name| generation_number(name.strip_prefix(HIDDEN)?)).collect()
}

pub(super) fn is_hidden(root: &Path, number: u64) -> bool {
    fs::stat(&mark(root, number)).is_ok()
}

pub(super) fn hide(root: &Path, number: u64, access: Access) -> IoResult<()> {
    File::create(&mark(root, number), access)?.sync()?;
    fs::sync_dir(root)
}

pub(super) fn reveal(root: &Path, number: u64) -> IoResult<()> {
    fs::remove_file(&mark(root, number))
}

/// Deletes a hidden generation, and then its mark, unless someone else's file keeps its directory there.
pub(super) fn clear(root: &Path, number: u64) -> IoResult<()> {
    sweep::try_to_remove(&generation_path(root, number))?;
    fs::sync_dir(root)?;
    match fs::if_present(fs::stat(&generation_path(root, number)))? {
        Some(_) => Ok(()),
        None => reveal(root, number),
    }
}
