//! Copies on disk. They are of use only to the process that wrote them, which alone has their checksums.
//!
//! Each runtime has a private folder of its own inside the spill folder, and holds a lock on it. The kernel drops
//! that lock when the process dies, which is how the next one knows that the folder is debris.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use crate::error::{Error, Result, ensure, err};
use crate::gate::fresh_id;
use crate::memory::LONG_PIECE;
use crate::store::fs::{self, Access, File, IoFailure, Links, Lock, LockKind};
use crate::store::io::{Aligned, BLOCK};

const FOLDER: &str = "ctxpool-spill-";
const FILE: &str = ".spill";

pub(super) struct SpillFolder {
    root: PathBuf,
    /// `None` once the runtime has closed.
    own: Mutex<Option<Arc<OwnFolder>>>,
}

struct OwnFolder {
    path: PathBuf,
    /// `None` where folders cannot be locked, and so are never cleared by others.
    _lock: Option<Lock>,
}

/// Removed when it is dropped.
pub(super) struct SpillFile {
    /// Whose bytes it has. Empty for the plain buffers of a suspension.
    scope: String,
    path: PathBuf,
    bytes: u64,
    /// For each block of [`LONG_PIECE`] bytes, how many it has and their CRC-32C.
    blocks: Vec<OnceLock<(usize, u32)>>,
    written: OnceLock<FileIdentity>,
    _folder: Arc<OwnFolder>,
}

/// A file's inode, length and time of last change.
type FileIdentity = (u64, u64, i64, i64);

pub(super) struct OpenSpillFile<'a> {
    spill: &'a SpillFile,
    file: File,
}

fn failed(failure: IoFailure) -> Error {
    err!(Driver, "the spill folder failed: {}", Error::from(failure))
}

impl SpillFolder {
    /// Makes the folder if need be, and clears what dead processes have left in it.
    pub fn open(root: &Path) -> Result<SpillFolder> {
        crate::store::local_path::check_is_local(root)?;
        let open = || {
            fs::create_dirs(root, Access::Owner)?;
            let root = fs::canonical(root)?;
            for name in fs::list(&root)?.iter().filter(|name| is_folder_name(name)) {
                let path = root.join(name);
                let is_folder = fs::stat(&path).is_ok_and(|entry| entry.is_dir());
                if let (true, Ok(Some(_dead))) =
                    (is_folder, File::open_dir(&path).and_then(|it| it.try_lock(LockKind::Exclusive)))
                {
                    remove_folder(&path);
                }
            }
            Ok(SpillFolder { own: Mutex::new(Some(OwnFolder::create(&root)?)), root })
        };
        open().map_err(|failure: IoFailure| {
            err!(InvalidArgument, "spillTo cannot be used: {}", Error::from(failure))
        })
    }

    /// Names a file, which its [writer](SpillFile::writer) makes.
    pub fn file(&self, scope: &str, bytes: u64) -> Result<SpillFile> {
        let mut own = self.own.lock();
        let folder = own.as_mut().ok_or_else(|| err!(InvalidState, "the runtime is closed"))?;
        // A cleaner of temporary files may have taken ours. If the spill folder itself has gone, a disk may have.
        if fs::stat(&folder.path).is_err() {
            fs::stat(&self.root).map_err(failed)?;
            *folder = OwnFolder::create(&self.root).map_err(failed)?;
        }
        let (path, blocks) =
            (folder.path.join(format!("{:x}{FILE}", fresh_id())), bytes.div_ceil(LONG_PIECE));
        let blocks = (0..blocks).map(|_| OnceLock::new()).collect();
        Ok(SpillFile {
            scope: scope.into(),
            path,
            bytes,
            blocks,
            written: OnceLock::new(),
            _folder: folder.clone(),
        })
    }

    /// The folder goes with its last file.
    pub fn close(&self) {
        self.own.lock().take();
    }
}

fn is_folder_name(name: &str) -> bool {
    name.strip_prefix(FOLDER)
        .is_some_and(|id| id.len() == 32 && id.bytes().all(|digit| digit.is_ascii_hexdigit()))
}

/// Removes our files, and then the folder if that empties it.
fn remove_folder(path: &Path) {
    let names = fs::list(path).unwrap_or_default();
    names.iter().filter(|name| name.ends_with(FILE)).for_each(|name| _ = fs::remove_file(&path.join(name)));
    let _ = fs::remove_dir(path);
}

impl OwnFolder {
    fn create(root: &Path) -> Result<Arc<OwnFolder>, IoFailure> {
        loop {
            let path = root.join(format!("{FOLDER}{:032x}", rand::random::<u128>()));
            fs::create_dirs(&path, Access::Owner)?;
            // Until it is locked, a process that is starting can take it for debris.
            let Some(folder) = fs::if_present(File::open_dir(&path))? else { continue };
            match folder.try_lock(LockKind::Exclusive) {
                Ok(None) => {}
                lock if fs::stat(&path).is_ok() => {
                    return Ok(Arc::new(OwnFolder { path, _lock: lock.ok().flatten() }));
                }
                _ => {}
            }
        }
    }
}

impl Drop for OwnFolder {
    fn drop(&mut self) {
        remove_folder(&self.path);
    }
}

impl SpillFile {
    pub fn writer(&self) -> Result<OpenSpillFile<'_>> {
        let file = File::create(&self.path, Access::Owner).map_err(failed)?;
        file.go_direct();
        file.allocate(self.bytes.next_multiple_of(BLOCK as u64)).map_err(failed)?;
        Ok(OpenSpillFile { spill: self, file })
    }

    pub fn reader(&self) -> Result<OpenSpillFile<'_>> {
        let (file, _) = File::open(&self.path, Links::Refuse).map_err(|failure| self.unreadable(failure))?;
        file.go_direct();
        Ok(OpenSpillFile { spill: self, file })
    }

    pub fn is_as_written(&self) -> bool {
        self.stamp().ok().as_ref() == self.written.get()
    }

    fn stamp(&self) -> Result<FileIdentity> {
        fs::stat(&self.path).map(|it| (it.ino(), it.len(), it.ctime(), it.ctime_nsec())).map_err(failed)
    }

    fn unreadable(&self, failure: IoFailure) -> Error {
        if failure.is_damage() { self.damaged(Error::from(failure)) } else { failed(failure) }
    }

    fn damaged(&self, why: impl std::fmt::Display) -> Error {
        err!(
            Driver,
            "its spill file is damaged or missing: {why}. Close scope {:?}, and load or restore it again",
            self.scope
        )
    }
}

impl Drop for SpillFile {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

impl OpenSpillFile<'_> {
    /// Writes one block, of [`LONG_PIECE`] bytes unless it is a device's last.
    pub fn write(&self, offset: u64, block: &[u8], scratch: &mut Aligned) -> Result<()> {
        self.spill.blocks[(offset / LONG_PIECE) as usize]
            .get_or_init(|| (block.len(), crc_fast::crc32_iscsi(block)));
        if block.len().is_multiple_of(BLOCK) {
            return self.file.write(block, offset).map_err(failed);
        }
        let padded = &mut scratch.at_least(LONG_PIECE as usize)[..block.len().next_multiple_of(BLOCK)];
        padded[..block.len()].copy_from_slice(block);
        self.file.write(padded, offset).map_err(failed)
    }

    /// Some file systems say that they are full only now.
    pub fn finish(self) -> Result<()> {
        self.file.sync().map_err(failed)?;
        self.spill.stamp().map(|stamp| _ = self.spill.written.set(stamp))
    }

    /// Reads and checks the block at `offset`, and returns its length.
    pub fn read(&self, offset: u64, into: &mut [u8]) -> Result<usize> {
        let block = self.spill.blocks.get((offset / LONG_PIECE) as usize).and_then(OnceLock::get);
        let &(bytes, crc) =
            block.ok_or_else(|| err!(Internal, "byte {offset} of a spill file was never written"))?;
        ensure!(offset.is_multiple_of(LONG_PIECE), Internal, "byte {offset} does not start a block");
        let padded = &mut into[..bytes.next_multiple_of(BLOCK)];
        self.file.read(padded, bytes, offset).map_err(|failure| self.spill.unreadable(failure))?;
        if crc_fast::crc32_iscsi(&padded[..bytes]) != crc {
            let path = self.spill.path.display();
            return Err(self.spill.damaged(format_args!("{path} fails its checksum from byte {offset}")));
        }
        Ok(bytes)
    }
}
