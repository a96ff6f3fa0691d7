//! Deleting what is no longer needed. Freeing gigabytes takes longer than writing them, so it has its own
//! threads.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::{Condvar, Mutex};

use super::directory::is_ours;
use super::fs::{self, IoResult, if_present};
use crate::error::Error;

/// Deletes a pending or retired generation: our files, then the directory if that empties it.
pub(super) fn remove(directory: &Path) {
    if let Err(failure) = try_to_remove(directory) {
        log::warn!("{}; the next checkpoint will try again", Error::from(failure));
    }
}

pub(super) fn try_to_remove(directory: &Path) -> IoResult<()> {
    if !if_present(fs::stat(directory))?.is_some_and(|entry| entry.is_dir()) {
        return Ok(());
    }
    let names = if_present(fs::list(directory))?.unwrap_or_default();
    names.iter().filter(|name| is_ours(name)).try_for_each(|name| fs::remove_file(&directory.join(name)))?;
    if names.iter().all(|name| is_ours(name)) { fs::remove_dir(directory) } else { Ok(()) }
}

/// The deletions in progress.
#[derive(Clone, Default)]
pub(crate) struct Sweeper(Arc<(Mutex<HashSet<PathBuf>>, Condvar)>);

impl Sweeper {
    pub(super) fn start(&self, directory: PathBuf) {
        self.0.0.lock().insert(directory.clone());
        let (sweeper, path) = (self.clone(), directory.clone());
        let thread = std::thread::Builder::new().name("ctxpool-sweep".into());
        if thread.spawn(move || sweeper.sweep(&path)).is_err() {
            self.sweep(&directory);
        }
    }

    fn sweep(&self, directory: &Path) {
        remove(directory);
        self.0.0.lock().remove(directory);
        self.0.1.notify_all();
    }

    pub(super) fn is_sweeping(&self, directory: &Path) -> bool {
        self.0.0.lock().contains(directory)
    }

    /// Waits for the deletions that have started.
    pub fn wait(&self) {
        let mut active = self.0.0.lock();
        let started = active.clone();
        self.0.1.wait_while(&mut active, |active| !active.is_disjoint(&started));
    }
}
