//! Where a model's files lie: in a folder, or in an object store.

use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use crate::error::Result;
use crate::store::contract::ByteSource;
use crate::store::fs::{self, File, IoResult, Links};
use crate::store::io::read_bounded;
use crate::store::local_path::check_is_local;
use crate::store::shard::Stamp;
use crate::store::url::Url;

/// Every path that it is given is under the one that it was made for.
pub(super) trait ModelSource {
    fn is_folder(&self, path: &Path) -> Result<bool>;
    fn list(&self, folder: &Path) -> Result<Vec<String>>;
    /// A whole file, unless it is longer than `limit`.
    fn read(&self, path: &Path, limit: u64) -> Result<Vec<u8>>;
    fn open(&self, path: &Path) -> Result<Box<dyn FileVersion>>;
}

/// One version of a file.
pub(super) trait FileVersion: Sync {
    /// Its inode, or 0 for an object, and its stamp. Together they differ for any other version.
    fn identity(&self) -> (u64, Stamp);
    fn input(&self, range: Range<u64>) -> IoResult<Box<dyn ByteSource + '_>>;
    /// Whether the file has been changed in place since it was opened. An object store is asked only if a read
    /// `has_failed`, since it refuses to serve another version.
    fn was_overwritten(&self, has_failed: bool) -> Result<bool>;
}

pub(super) fn source_of(path: &Path) -> Result<&'static dyn ModelSource> {
    match Url::parse(path)? {
        #[cfg(feature = "object-stores")]
        Some(_) => Ok(&super::objects::Objects),
        _ => check_is_local(path).map(|()| &Files as _),
    }
}

struct Files;

impl ModelSource for Files {
    fn is_folder(&self, path: &Path) -> Result<bool> {
        Ok(fs::is_dir(path)?)
    }

    fn list(&self, folder: &Path) -> Result<Vec<String>> {
        Ok(fs::list(folder)?)
    }

    fn read(&self, path: &Path, limit: u64) -> Result<Vec<u8>> {
        read_bounded(path, Links::Follow, limit)
    }

    fn open(&self, path: &Path) -> Result<Box<dyn FileVersion>> {
        let (file, found) = File::open(path, Links::Follow)?;
        Ok(Box::new(OpenFile { file, inode: found.ino(), stamp: Stamp::of(&found) }))
    }
}

struct OpenFile {
    file: File,
    inode: u64,
    stamp: Stamp,
}

impl FileVersion for OpenFile {
    fn identity(&self) -> (u64, Stamp) {
        (self.inode, self.stamp)
    }

    fn input(&self, range: Range<u64>) -> IoResult<Box<dyn ByteSource + '_>> {
        Ok(crate::store::tmpfs::input(&self.file, range, false))
    }

    fn was_overwritten(&self, _: bool) -> Result<bool> {
        Ok(Stamp::of(&self.file.metadata()?) != self.stamp)
    }
}
