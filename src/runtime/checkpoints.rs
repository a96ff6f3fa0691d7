//! Checkpoints, restores and suspension, as a scope and a runtime offer them.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use super::{Runtime, Scope};
use crate::checkpoint::{
    ArmedCheckpoint, CheckpointOptions, CheckpointResult, CheckpointStats, Checkpointable, Engine,
    LoadOptions, PendingCheckpoint, PeriodicCheckpoints, RestoreOptions, RestoreResult, SuspendLevel,
    SuspendOptions,
};
use crate::error::Result;
use crate::memory::{Buffer, Overwriter};
use crate::store::directory::nothing_committed;

impl Scope {
    pub(crate) fn engine(&self) -> Result<&Arc<Engine>> {
        self.check_open().map(|()| &self.core().engine)
    }

    /// Saves this scope's named buffers and registered state as a new generation of `directory`, and returns
    /// once that is durable. Other threads go on while the snapshot is copied, though a write to a buffer waits for
    /// that buffer's copy.
    ///
    /// ```
    /// use ctxpool::{DType, Runtime};
    /// # let temporary = tempfile::tempdir().unwrap();
    /// # let directory = temporary.path();
    ///
    /// let gpu = Runtime::open()?;
    /// let weights = gpu.allocate("weights", 0, DType::F32, &[64, 64])?;
    /// gpu.restore_if_present(directory)?; // The same code starts fresh or carries on.
    /// gpu.checkpoint(directory)?;
    /// # Ok::<(), ctxpool::Error>(())
    /// ```
    pub fn checkpoint(&self, directory: impl AsRef<Path>) -> Result<CheckpointResult> {
        self.checkpoint_with(directory, &CheckpointOptions::new())
    }

    /// [`checkpoint`](Self::checkpoint) with options.
    pub fn checkpoint_with(
        &self,
        directory: impl AsRef<Path>,
        options: &CheckpointOptions,
    ) -> Result<CheckpointResult> {
        self.engine()?.checkpoint(self.prefix(), directory.as_ref(), options)
    }

    /// As [`checkpoint`](Self::checkpoint), but returns as soon as its moment is fixed. If this scope's
    /// previous checkpoint is still being written, waits for that first.
    pub fn checkpoint_async(&self, directory: impl AsRef<Path>) -> Result<PendingCheckpoint> {
        self.checkpoint_async_with(directory, &CheckpointOptions::new())
    }

    /// [`checkpoint_async`](Self::checkpoint_async) with options.
    pub fn checkpoint_async_with(
        &self,
        directory: impl AsRef<Path>,
        options: &CheckpointOptions,
    ) -> Result<PendingCheckpoint> {
        self.engine()?.checkpoint_async(self.prefix(), directory.as_ref(), options)
    }

    /// Takes a checkpoint `period` from now, and again that long after each one ends. A directory that would be
    /// refused is refused now, so restore first.
    pub fn checkpoint_every(
        &self,
        directory: impl AsRef<Path>,
        period: Duration,
        options: &CheckpointOptions,
    ) -> Result<PeriodicCheckpoints> {
        self.engine()?.checkpoint_every(self.prefix(), directory.as_ref(), period, options)
    }

    /// Takes this scope's last checkpoint, giving up after `limit`. Later ones are refused, and closing waits
    /// for this one. It is for a program that handles its own termination.
    pub fn final_checkpoint(
        &self,
        directory: impl AsRef<Path>,
        limit: Duration,
        options: &CheckpointOptions,
    ) -> Result<CheckpointResult> {
        self.engine()?.final_checkpoint(self.prefix(), directory.as_ref(), limit, options)
    }

    /// Handles SIGTERM from now on: takes a [final checkpoint](Self::final_checkpoint), then ends the process as
    /// the signal would have. A directory that would be refused is refused now, so restore first.
    pub fn checkpoint_on_sigterm(
        &self,
        directory: impl AsRef<Path>,
        limit: Duration,
        options: &CheckpointOptions,
    ) -> Result<ArmedCheckpoint> {
        let engine = self.engine()?;
        let armed = engine.arm_final(self.prefix(), directory.as_ref(), limit, options)?;
        engine.watch_for_sigterm().map(|()| armed)
    }

    /// Brings back the newest generation of `directory`. Missing buffers are made, those of the same name are
    /// overwritten in place, and others are left alone. Nothing changes until every byte has been verified.
    pub fn restore(&self, directory: impl AsRef<Path>) -> Result<RestoreResult> {
        self.restore_with(directory, &RestoreOptions::new())
    }

    /// [`restore`](Self::restore) with options.
    pub fn restore_with(
        &self,
        directory: impl AsRef<Path>,
        options: &RestoreOptions,
    ) -> Result<RestoreResult> {
        let directory = directory.as_ref();
        self.restore_if_present_with(directory, options)?.ok_or_else(|| nothing_committed(directory))
    }

    /// As [`restore`](Self::restore), but `None` if nothing was ever committed there. Damage is still an error.
    pub fn restore_if_present(&self, directory: impl AsRef<Path>) -> Result<Option<RestoreResult>> {
        self.restore_if_present_with(directory, &RestoreOptions::new())
    }

    /// [`restore_if_present`](Self::restore_if_present) with options.
    pub fn restore_if_present_with(
        &self,
        directory: impl AsRef<Path>,
        options: &RestoreOptions,
    ) -> Result<Option<RestoreResult>> {
        self.engine()?.restore(self.prefix(), directory.as_ref(), options)
    }

    /// Whether its checkpoints and exports are refused, because a step, restore or load stopped halfway in it, or in a
    /// scope around or inside it.
    pub fn is_torn(&self) -> Result<bool> {
        Ok(self.engine()?.torn().check_whole(self.prefix()).is_err())
    }

    /// Makes it [torn](Self::is_torn), as a failed step does. For work that has no lease to abort, such as a task's.
    pub fn mark_torn(&self) -> Result<()> {
        self.engine().map(|engine| engine.torn().mark(self.prefix(), Overwriter::Step))
    }

    /// Vouches for its state and that of the scopes inside it. They stay [torn](Self::is_torn) if a scope around it is.
    pub fn mark_whole(&self) -> Result<()> {
        self.engine().map(|engine| engine.torn().clear_under(self.prefix()))
    }

    /// Has `state` saved and restored with this scope. If a restore has already brought state of this name, it
    /// is delivered before this returns.
    pub fn register(&self, name: &str, state: Arc<dyn Checkpointable>) -> Result<()> {
        self.engine()?.register(&self.full_name(name)?, state)
    }

    /// Leaves the state of this name out of later checkpoints, and says whether there was any. Waits for a
    /// final checkpoint that is due.
    pub fn unregister(&self, name: &str) -> Result<bool> {
        Ok(self.engine()?.unregister(&self.full_name(name)?))
    }

    /// Reads a safetensors file, or a sharded model by its index or its folder, into named buffers: all of it or
    /// none. Missing buffers are made on `device`, and those of the same name are overwritten in place.
    pub fn load(&self, path: impl AsRef<Path>, device: usize) -> Result<BTreeMap<String, Buffer>> {
        self.load_with(path, device, &LoadOptions::new())
    }

    /// [`load`](Self::load) with options.
    pub fn load_with(
        &self,
        path: impl AsRef<Path>,
        device: usize,
        options: &LoadOptions,
    ) -> Result<BTreeMap<String, Buffer>> {
        self.engine()?.load(self.prefix(), path.as_ref(), device, options)
    }

    /// Writes this scope's named buffers, each whole and all from one moment, as one safetensors file.
    pub fn export(&self, file: impl AsRef<Path>) -> Result<()> {
        self.export_with(file, &CheckpointOptions::new())
    }

    /// [`export`](Self::export) with options. Those about generations have no effect.
    pub fn export_with(&self, file: impl AsRef<Path>, options: &CheckpointOptions) -> Result<()> {
        self.engine()?.export(self.prefix(), file.as_ref(), options)
    }
}

impl Runtime {
    /// Waits for open leases, then gives up the devices' memory. Callers wait until [`resume`](Self::resume),
    /// after which every buffer, address, context and kernel is as it was.
    pub fn suspend(&self, level: SuspendLevel) -> Result<()> {
        self.suspend_with(level, &SuspendOptions::new())
    }

    /// [`suspend`](Self::suspend) with options.
    pub fn suspend_with(&self, level: SuspendLevel, options: &SuspendOptions) -> Result<()> {
        self.engine()?.suspend(level, options)
    }

    /// Ends a suspension, if there is one. If the memory has been taken meanwhile, fails as
    /// [`OutOfMemory`](crate::ErrorKind::OutOfMemory), stays suspended and can be tried again.
    pub fn resume(&self) -> Result<()> {
        self.engine()?.resume()
    }

    /// Totals of the checkpoints so far. Never waits.
    pub fn checkpoint_stats(&self) -> CheckpointStats {
        self.core().engine.counters.get()
    }

    /// How far the runtime is suspended, if it is. Never waits.
    pub fn suspend_level(&self) -> Option<SuspendLevel> {
        self.core().engine.suspend_level()
    }

    /// Pins host memory now for later snapshots and suspensions, which otherwise pin it when they first need it.
    /// Either way it is kept for the next time. 0 gives it up.
    pub fn reserve_pinned(&self, bytes: u64) -> Result<()> {
        self.engine()?.reserve_pinned(bytes)
    }
}
