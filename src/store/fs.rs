//! Every file operation of the store. Each passes through [`attempt`], which names it in errors and is where
//! tests make it fail.

use std::fs::{self, DirBuilder, Metadata, OpenOptions, Permissions, TryLockError};
use std::io::{self, ErrorKind};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, OpenOptionsExt, PermissionsExt, chown};
use std::path::{Path, PathBuf};

use rustix::fs::{FallocateFlags, OFlags};

use super::url::Url;
use crate::error::{Detail, Error};

/// A file operation that failed.
#[derive(Debug)]
pub(crate) struct IoFailure {
    action: &'static str,
    path: PathBuf,
    cause: io::Error,
}

impl IoFailure {
    #[cfg(feature = "object-stores")]
    pub fn new(action: &'static str, path: PathBuf, cause: io::Error) -> IoFailure {
        IoFailure { action, path, cause }
    }

    pub fn kind(&self) -> ErrorKind {
        self.cause.kind()
    }

    /// Whether it is how some file system says that it cannot do such a thing at all. gcsfuse's word for a folder's
    /// rename is `EMFILE`.
    pub fn is_unsupported(&self) -> bool {
        let codes = [libc::ENOSYS, libc::EOPNOTSUPP, libc::EPERM, libc::EXDEV, libc::EMFILE, libc::ENOLCK];
        self.cause.raw_os_error().is_some_and(|code| codes.contains(&code))
    }

    /// Whether the file itself is at fault, rather than our rights or resources.
    pub fn is_damage(&self) -> bool {
        matches!(self.kind(), ErrorKind::NotFound | ErrorKind::UnexpectedEof | ErrorKind::InvalidData)
            || matches!(self.cause.raw_os_error(), Some(libc::EIO | libc::ELOOP))
    }
}

impl From<IoFailure> for Error {
    fn from(failure: IoFailure) -> Error {
        let advice = match failure.kind() {
            ErrorKind::StorageFull | ErrorKind::QuotaExceeded => "; free some space and try again",
            _ => "",
        };
        let IoFailure { action, path, cause } = &failure;
        let is_unserved = !failure.is_damage() && matches!(Url::parse(path), Ok(Some(_)));
        let message = format!("cannot {action} {}: {cause}{advice}", path.display());
        Error::detailed(
            crate::ErrorKind::Checkpoint,
            message,
            if is_unserved { Detail::Unserved } else { Detail::None },
        )
    }
}

pub(crate) type IoResult<T> = Result<T, IoFailure>;

fn attempt<T>(action: &'static str, path: &Path, operation: impl FnOnce() -> io::Result<T>) -> IoResult<T> {
    #[cfg(any(test, feature = "testing"))]
    let operation = || faults::check(action, path).and_then(|()| operation());
    operation().map_err(|cause| IoFailure { action, path: path.to_owned(), cause })
}

/// Turns "there is no such file" into `None`.
pub(crate) fn if_present<T>(outcome: IoResult<T>) -> IoResult<Option<T>> {
    match outcome {
        Err(failure) if failure.kind() == ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

/// Who may read what is created.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Access {
    #[default]
    Owner,
    /// Whoever the process's umask allows.
    Umask,
}

impl Access {
    pub fn of(file: &Metadata) -> Access {
        if file.mode() & 0o077 == 0 { Access::Owner } else { Access::Umask }
    }

    fn mode(self) -> u32 {
        if self == Access::Owner { 0o700 } else { 0o777 }
    }
}

/// Makes a directory, and its parents, unless it exists.
pub(crate) fn create_dirs(path: &Path, access: Access) -> IoResult<()> {
    attempt("create directory", path, || DirBuilder::new().recursive(true).mode(access.mode()).create(path))
}

pub(crate) fn canonical(path: &Path) -> IoResult<PathBuf> {
    attempt("resolve", path, || fs::canonicalize(path))
}

/// The names in a directory, in no order. Those that are not Unicode cannot be ours, and come out mangled.
pub(crate) fn list(path: &Path) -> IoResult<Vec<String>> {
    attempt("list", path, || {
        fs::read_dir(path)?.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect()
    })
}

/// Describes the entry itself, even if it is a symbolic link.
pub(crate) fn stat(path: &Path) -> IoResult<Metadata> {
    attempt("examine", path, || fs::symlink_metadata(path))
}

pub(crate) fn is_dir(path: &Path) -> IoResult<bool> {
    attempt("examine", path, || Ok(fs::metadata(path)?.is_dir()))
}

pub(crate) fn link(from: &Path, to: &Path) -> IoResult<()> {
    attempt("link", from, || fs::hard_link(from, to))
}

pub(crate) fn rename(from: &Path, to: &Path) -> IoResult<()> {
    attempt("rename", from, || fs::rename(from, to))
}

/// Gives `to` the mode and the group of `from`, if there is such a file. If the group cannot be set, it gets no
/// permissions, since they were meant for another group.
pub(crate) fn copy_permissions(from: &Path, to: &Path) -> IoResult<()> {
    let Some(old) = if_present(attempt("examine", from, || fs::metadata(from)))? else { return Ok(()) };
    attempt("set the permissions of", to, || {
        let has_group = fs::metadata(to)?.gid() == old.gid() || chown(to, None, Some(old.gid())).is_ok();
        fs::set_permissions(to, Permissions::from_mode(old.mode() & if has_group { 0o777 } else { 0o707 }))
    })
}

pub(crate) fn remove_file(path: &Path) -> IoResult<()> {
    if_present(attempt("remove", path, || fs::remove_file(path))).map(drop)
}

pub(crate) fn remove_dir(path: &Path) -> IoResult<()> {
    if_present(attempt("remove", path, || fs::remove_dir(path))).map(drop)
}

pub(crate) fn sync_dir(path: &Path) -> IoResult<()> {
    attempt("sync", path, || match fs::File::open(path)?.sync_all() {
        // Some network file systems have nothing to sync in a directory, and say so.
        Err(error) if matches!(error.kind(), ErrorKind::InvalidInput | ErrorKind::Unsupported) => Ok(()),
        other => other,
    })
}

/// The bytes that could still be written under `path`.
pub(crate) fn free_space(path: &Path) -> IoResult<u64> {
    attempt("measure", path, || {
        let volume = rustix::fs::statvfs(path)?;
        Ok(volume.f_bavail.saturating_mul(volume.f_frsize))
    })
}

/// What opening a symbolic link does.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Links {
    Follow,
    Refuse,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum LockKind {
    Shared,
    Exclusive,
}

/// An open file or directory.
#[derive(Debug)]
pub(crate) struct File {
    inner: fs::File,
    path: PathBuf,
}

impl File {
    fn with(action: &'static str, path: &Path, options: &OpenOptions) -> IoResult<File> {
        attempt(action, path, || Ok(File { inner: options.open(path)?, path: path.to_owned() }))
    }

    /// Makes a file that must not exist yet.
    pub fn create(path: &Path, access: Access) -> IoResult<File> {
        Self::with(
            "create",
            path,
            OpenOptions::new().write(true).create_new(true).mode(access.mode() & 0o666),
        )
    }

    /// Opens a file whose content does not matter, making it if need be.
    pub fn touch(path: &Path, access: Access) -> IoResult<File> {
        let mut options = OpenOptions::new();
        options.write(true).create(true).truncate(false).mode(access.mode() & 0o666);
        Self::with("create", path, options.custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK))
    }

    /// Opens a regular file to read. Anything else is refused rather than waited for, as a pipe would be.
    pub fn open(path: &Path, links: Links) -> IoResult<(File, Metadata)> {
        let flags = libc::O_NONBLOCK | if links == Links::Follow { 0 } else { libc::O_NOFOLLOW };
        let file = Self::with("open", path, OpenOptions::new().read(true).custom_flags(flags))?;
        let metadata = attempt("open", path, || match file.inner.metadata()? {
            metadata if metadata.is_file() => Ok(metadata),
            _ => Err(io::Error::new(ErrorKind::InvalidData, "it is not a regular file")),
        })?;
        Ok((file, metadata))
    }

    pub fn metadata(&self) -> IoResult<Metadata> {
        attempt("examine", &self.path, || self.inner.metadata())
    }

    /// What a later [`stat`] will say, which on a network file system the open file need not.
    pub fn stat_by_name(&self) -> IoResult<Metadata> {
        stat(&self.path)
    }

    pub fn open_dir(path: &Path) -> IoResult<File> {
        Self::with("open", path, OpenOptions::new().read(true).custom_flags(libc::O_DIRECTORY))
    }

    pub fn is_in_memory(&self) -> bool {
        const IN_MEMORY: [u32; 2] = [0x0102_1994, 0x8584_58f6]; // tmpfs, ramfs
        rustix::fs::fstatfs(&self.inner).is_ok_and(|volume| IN_MEMORY.contains(&(volume.f_type as u32)))
    }

    /// Bypasses the page cache if the file is on a disk that allows it, and says whether it does.
    pub fn go_direct(&self) -> bool {
        let direct = attempt("bypass the cache for", &self.path, || {
            let on_disk = !self.is_in_memory();
            if on_disk {
                rustix::fs::fcntl_setfl(&self.inner, OFlags::DIRECT)?;
            }
            Ok(on_disk)
        });
        direct.unwrap_or(false)
    }

    /// Runs a transfer, again through the page cache if the file system took `O_DIRECT` and now balks at it.
    fn transfer<T>(&self, action: &'static str, mut operation: impl FnMut() -> io::Result<T>) -> IoResult<T> {
        match attempt(action, &self.path, &mut operation) {
            Err(failure) if matches!(failure.cause.raw_os_error(), Some(libc::EINVAL | libc::EFAULT)) => {
                attempt(action, &self.path, || {
                    rustix::fs::fcntl_setfl(&self.inner, OFlags::empty())?;
                    operation()
                })
            }
            other => other,
        }
    }

    /// Reads at least `needed` bytes, and may fill the rest of `into`.
    pub fn read(&self, into: &mut [u8], needed: usize, offset: u64) -> IoResult<()> {
        self.transfer("read", || {
            let mut done = 0;
            while done < needed {
                match self.inner.read_at(&mut into[done..], offset + done as u64) {
                    Ok(0) => return Err(io::Error::new(ErrorKind::UnexpectedEof, "it ends too soon")),
                    Ok(count) => done += count,
                    Err(error) if error.kind() == ErrorKind::Interrupted => {}
                    Err(error) => return Err(error),
                }
            }
            Ok(())
        })
    }

    pub fn write(&self, data: &[u8], offset: u64) -> IoResult<()> {
        self.transfer("write", || self.inner.write_all_at(data, offset))
    }

    /// Claims the file's blocks in one go, where the file system can.
    pub fn allocate(&self, bytes: u64) -> IoResult<()> {
        let outcome = attempt("make room for", &self.path, || {
            Ok(rustix::fs::fallocate(&self.inner, FallocateFlags::empty(), 0, bytes)?)
        });
        outcome
            .or_else(|failure| if failure.kind() == ErrorKind::StorageFull { Err(failure) } else { Ok(()) })
    }

    pub fn truncate(&self, bytes: u64) -> IoResult<()> {
        attempt("truncate", &self.path, || self.inner.set_len(bytes))
    }

    pub fn sync(&self) -> IoResult<()> {
        attempt("sync", &self.path, || self.inner.sync_data())
    }

    /// Takes an advisory lock, or gives `None` if someone holds one that conflicts.
    pub fn try_lock(self, kind: LockKind) -> IoResult<Option<Lock>> {
        let taken = attempt("lock", &self.path, || {
            match if kind == LockKind::Exclusive {
                self.inner.try_lock()
            } else {
                self.inner.try_lock_shared()
            } {
                Ok(()) => Ok(true),
                Err(TryLockError::WouldBlock) => Ok(false),
                Err(TryLockError::Error(error)) => Err(error),
            }
        })?;
        Ok(taken.then(|| Lock(self)))
    }
}

impl AsRawFd for File {
    fn as_raw_fd(&self) -> RawFd {
        self.inner.as_raw_fd()
    }
}

/// An advisory lock. The kernel drops it when the process dies.
#[derive(Debug)]
pub(crate) struct Lock(File);

impl Lock {
    /// Puts text at the start of the locked file.
    pub fn sign(&self, text: &str) -> IoResult<()> {
        attempt("sign", &self.0.path, || self.0.inner.write_all_at(text.as_bytes(), 0))
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        // Closing is not enough: a child between fork and exec has a copy of the descriptor.
        let _ = self.0.inner.unlock();
    }
}

/// Makes file operations fail, for this project's own tests.
#[cfg(any(test, feature = "testing"))]
pub mod faults {
    use std::io;
    use std::path::{Path, PathBuf};
    use std::sync::Arc;

    use parking_lot::RwLock;

    type Hook = Arc<dyn Fn(&str, &Path) -> io::Result<()> + Send + Sync>;

    static HOOKS: RwLock<Vec<(PathBuf, Hook)>> = RwLock::new(Vec::new());

    /// Removes its hook when dropped.
    #[must_use]
    pub struct Injected(Hook);

    /// Calls `hook` with the action and the path before each operation under `root`. Its error is the
    /// operation's.
    pub fn inject(
        root: &Path,
        hook: impl Fn(&str, &Path) -> io::Result<()> + Send + Sync + 'static,
    ) -> Injected {
        let hook: Hook = Arc::new(hook);
        HOOKS.write().push((root.to_owned(), hook.clone()));
        Injected(hook)
    }

    impl Drop for Injected {
        fn drop(&mut self) {
            HOOKS.write().retain(|(_, hook)| !Arc::ptr_eq(hook, &self.0));
        }
    }

    pub(super) fn check(action: &str, path: &Path) -> io::Result<()> {
        let hook = HOOKS.read().iter().find(|(root, _)| path.starts_with(root)).map(|(_, hook)| hook.clone());
        hook.map_or(Ok(()), |hook| hook(action, path))
    }
}
