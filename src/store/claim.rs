//! # Note: fencing
//!
//! A replaced process may save once more after its replacement has restored. The replacement has to win.
//!
//! Each scope has a random identity as a writer, and signs its manifests with it. It *claims* a directory by putting
//! that in a folder's lock file or a bucket's head, at its first save or when it registers periodic or final ones. A
//! writer that finds its claim taken is refused from then on.
//!
//! A restore writes nothing, since a reader may restore from a live directory. It only notes who had the claim. The
//! restored scope may then save after whatever that writer has added since.

use std::path::Path;

use super::directory::LOCK;
use super::fs::{File, Links};
use super::manifest::Id;

/// The writer that last claimed a folder, if that can be read.
pub(crate) fn claimant(root: &Path) -> Option<Id> {
    let mut digits = [0; 32];
    File::open(&root.join(LOCK), Links::Refuse).and_then(|(file, _)| file.read(&mut digits, 32, 0)).ok()?;
    Id::from_str_radix(str::from_utf8(&digits).ok()?, 16).ok()
}
