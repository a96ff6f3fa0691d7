//! Replacing an exported file in one step.

use std::path::Path;
use std::time::Duration;

use super::directory::{MANIFEST, is_shard_name};
use super::fs::{self, Access, File, Lock, LockKind};
use super::local_path::check_is_local;
use crate::error::{Result, ensure, err};

/// Has `write` make a durable draft beside `path`, which then takes its place. After a failure `path` is as it was.
pub(crate) fn replace(
    path: &Path,
    folder_access: Access,
    keeps_permissions: bool,
    write: impl FnOnce(&Path) -> Result<()>,
) -> Result<()> {
    let (folder, name) = path
        .parent()
        .zip(path.file_name())
        .ok_or_else(|| err!(InvalidArgument, "{path:?} does not name a file"))?;
    let folder = if folder.as_os_str().is_empty() { Path::new(".") } else { folder };
    let is_dir = fs::is_dir(path).unwrap_or(false);
    ensure!(!is_dir, InvalidArgument, "{} is a directory; name the file to write", path.display());
    let is_shard = name.to_str().is_some_and(is_shard_name) && fs::stat(&folder.join(MANIFEST)).is_ok();
    ensure!(!is_shard, InvalidArgument, "{} is part of a checkpoint; name another file", path.display());
    check_is_local(folder)?;
    fs::create_dirs(folder, folder_access)?;

    let stem = format!(".ctxpool-export-{:08x}-", crc_fast::crc32_iscsi(name.as_encoded_bytes()));
    let _exporting = clear_drafts(folder, &stem);
    let draft = folder.join(format!("{stem}{:016x}", rand::random::<u64>()));
    let outcome = write(&draft).and_then(|()| {
        if keeps_permissions {
            fs::copy_permissions(path, &draft)?;
        }
        Ok(fs::rename(&draft, path)?)
    });
    outcome.inspect_err(|_| _ = fs::remove_file(&draft))?;
    Ok(fs::sync_dir(folder)?)
}

/// Removes what killed exports to one path have left, as far as it can. Exports share a lock on their folder,
/// which this returns, so drafts are known to be dead only when nobody holds it.
fn clear_drafts(folder: &Path, stem: &str) -> Option<Lock> {
    let lock = |kind| File::open_dir(folder).and_then(|folder| folder.try_lock(kind)).ok();
    if let Some(_alone) = lock(LockKind::Exclusive)? {
        let names = fs::list(folder).unwrap_or_default();
        names.iter().filter(|it| it.starts_with(stem)).for_each(|it| _ = fs::remove_file(&folder.join(it)));
    }
    for _ in 0..200 {
        match lock(LockKind::Shared)? {
            None => std::thread::sleep(Duration::from_millis(5)),
            shared => return shared,
        }
    }
    None
}
