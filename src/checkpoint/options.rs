//! The rarer choices of a checkpoint, a restore, a load and a suspension.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::Progress;
use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::store::fs::Access;
use crate::store::model::floats::Conversion;

/// How many generations a directory keeps, unless told otherwise.
pub(super) const RETAINED: usize = 2;

/// What every operation that takes the cut can be told.
#[derive(Clone, Default)]
pub(crate) struct OperationControl {
    pub timeout: Option<Duration>,
    pub progress: Option<Arc<dyn Fn(Progress) + Send + Sync>>,
    give_up: Option<Arc<dyn Fn() -> bool + Send + Sync>>,
    /// Set for the final checkpoint, which alone gives up in the middle of writing.
    pub deadline: Option<Instant>,
    /// How much of `timeout` this operation has used.
    waited: Arc<Mutex<Duration>>,
}

impl OperationControl {
    /// A copy for one operation, with all of its timeout before it.
    pub fn afresh(&self) -> OperationControl {
        OperationControl { waited: Arc::default(), ..self.clone() }
    }

    /// Runs one of the operation's waits, giving it the moment at which its timeout, if it has one, runs out.
    pub fn waiting<T>(&self, wait: impl FnOnce(Option<Instant>) -> T) -> T {
        let (began, waited) = (Instant::now(), *self.waited.lock());
        let outcome =
            wait(self.timeout.and_then(|timeout| began.checked_add(timeout.saturating_sub(waited))));
        *self.waited.lock() += began.elapsed();
        outcome
    }

    /// Asked while the operation waits.
    pub fn check_waiting(&self) -> Result<()> {
        let given_up = self.give_up.as_ref().is_some_and(|give_up| give_up());
        ensure!(!given_up, Cancelled, "given up while waiting for the cut; nothing has changed");
        self.check_deadline()
    }

    pub fn also_give_up_if(&mut self, condition: impl Fn() -> bool + Send + Sync + 'static) {
        let other = self.give_up.take();
        self.give_up = Some(Arc::new(move || condition() || other.as_ref().is_some_and(|other| other())));
    }

    pub fn check_deadline(&self) -> Result<()> {
        ensure!(
            self.deadline.is_none_or(|deadline| Instant::now() < deadline),
            Checkpoint,
            "the final checkpoint missed its deadline; the generation before it stands"
        );
        Ok(())
    }
}

impl fmt::Debug for OperationControl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Control").field("timeout", &self.timeout).finish_non_exhaustive()
    }
}

macro_rules! waiting_options {
    () => {
        /// The defaults.
        pub fn new() -> Self {
            Self::default()
        }

        /// How long to wait in all: for earlier operations, open leases and queued work. By default only the wait
        /// for leases ends, after the runtime's cut timeout.
        pub fn timeout(mut self, timeout: Duration) -> Self {
            self.control.timeout = Some(timeout);
            self
        }

        /// Asked often until the cut is had. If it says yes, the call fails as
        /// [`Cancelled`](crate::ErrorKind::Cancelled) with nothing changed.
        pub fn give_up_if(mut self, condition: impl Fn() -> bool + Send + Sync + 'static) -> Self {
            self.control.give_up = Some(Arc::new(condition));
            self
        }
    };
}

macro_rules! progress_option {
    () => {
        /// Told of the bytes moved, from one thread at a time. It holds up the transfer, so it should be quick
        /// and leave the device alone.
        pub fn progress(mut self, listener: impl Fn(Progress) + Send + Sync + 'static) -> Self {
            self.control.progress = Some(Arc::new(listener));
            self
        }
    };
}

/// Who asked for a checkpoint. Only the program knows that the moment is a good one, so the others are refused
/// where it may still be starting, or already closing its buffers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Requester {
    Program,
    /// Through the control server. With `continuing`, it must follow a generation that the scope wrote or
    /// restored from.
    #[cfg_attr(not(feature = "grpc"), allow(dead_code))]
    Operator {
        continuing: bool,
    },
    /// A periodic checkpoint. While it `can_wait`, it is put off if a buffer, state or inner scope has just been
    /// closed, because the program may be closing the rest, and half a scope must not be saved.
    Timer {
        can_wait: bool,
    },
    /// The end of the process.
    Termination,
}

/// How to write a checkpoint.
#[derive(Clone, Debug)]
pub struct CheckpointOptions {
    pub(crate) control: OperationControl,
    pub(crate) overwrite: bool,
    /// With `None`, a final checkpoint or one from outside goes on as the directory's newest generation did.
    pub(crate) retain: Option<usize>,
    pub(crate) requester: Requester,
    pub(crate) keep: bool,
    pub(crate) incremental: bool,
    pub(crate) compress: bool,
    pub(crate) owner_only: Option<bool>,
    pub(crate) device_limit: u64,
    pub(crate) pinned_limit: Option<u64>,
}

impl Default for CheckpointOptions {
    fn default() -> Self {
        CheckpointOptions {
            control: OperationControl::default(),
            overwrite: false,
            retain: None,
            requester: Requester::Program,
            keep: false,
            incremental: true,
            compress: false,
            owner_only: None,
            device_limit: u64::MAX,
            pinned_limit: None,
        }
    }
}

impl CheckpointOptions {
    waiting_options!();
    progress_option!();

    /// Writes even if the directory's newest generation is one that this scope neither wrote nor restored from.
    pub fn overwrite(self, overwrite: bool) -> Self {
        Self { overwrite, ..self }
    }

    /// How many of the newest generations to leave, this one included. At least 1. By default 2, or for a
    /// final checkpoint as many as the directory's last one left.
    pub fn retain(self, generations: usize) -> Self {
        Self { retain: Some(generations), ..self }
    }

    /// Marks the new generation so that retention spares it.
    pub fn keep(self, keep: bool) -> Self {
        Self { keep, ..self }
    }

    /// Whether unchanged shards are linked to the previous generation's, as by default, or written afresh so
    /// that the new generation shares no bytes with older ones.
    pub fn incremental(self, incremental: bool) -> Self {
        Self { incremental, ..self }
    }

    /// Compresses the shards, with no loss. They are then no longer plain safetensors files, and the generation is in
    /// format 2.
    pub fn compress(self, compress: bool) -> Self {
        Self { compress, ..self }
    }

    /// Whether only their owner can read the files, as by default, or whoever the umask allows. By default an export
    /// that replaces a file keeps its permissions.
    pub fn owner_only(self, owner_only: bool) -> Self {
        Self { owner_only: Some(owner_only), ..self }
    }

    /// The most spare memory that the snapshot may borrow on each device. By default, all that is spare.
    pub fn device_snapshot_limit(self, bytes: u64) -> Self {
        Self { device_limit: bytes, ..self }
    }

    /// The most pinned host memory that the snapshot may use. By default what has been reserved, or a quarter
    /// of the memory available.
    pub fn pinned_snapshot_limit(self, bytes: u64) -> Self {
        Self { pinned_limit: Some(bytes), ..self }
    }

    pub(super) fn afresh(&self) -> Self {
        Self { control: self.control.afresh(), ..self.clone() }
    }

    pub(crate) fn access(&self) -> Access {
        if self.owner_only != Some(false) { Access::Owner } else { Access::Umask }
    }

    pub(crate) fn validate(&self) -> Result<()> {
        ensure!(self.retain != Some(0), InvalidArgument, "at least 1 generation must be retained, not 0");
        Ok(())
    }
}

/// What to restore, and where.
#[derive(Clone, Debug, Default)]
pub struct RestoreOptions {
    pub(crate) control: OperationControl,
    pub(crate) generation: Option<u64>,
    pub(crate) devices: BTreeMap<usize, usize>,
    pub(crate) staging_limit: Option<u64>,
    /// An operator asked for it, who may not know that the directory holds only one scope.
    pub(crate) from_outside: bool,
}

impl RestoreOptions {
    waiting_options!();
    progress_option!();

    /// Restores this generation rather than the newest.
    pub fn generation(self, number: u64) -> Self {
        Self { generation: Some(number), ..self }
    }

    /// Makes the buffers that were saved from device `saved` on device `device`. Those that exist stay put.
    pub fn map_device(mut self, saved: usize, device: usize) -> Self {
        self.devices.insert(saved, device);
        self
    }

    /// The most spare memory to borrow on each device while the data is verified. What does not fit is read
    /// twice. By default, all that is spare.
    pub fn staging_limit(self, bytes: u64) -> Self {
        Self { staging_limit: Some(bytes), ..self }
    }
}

/// Which of a model's tensors to load, and as what.
#[derive(Clone, Debug, Default)]
pub struct LoadOptions {
    pub(crate) control: OperationControl,
    pub(crate) tensors: Option<Vec<String>>,
    pub(crate) floats: Option<DType>,
}

impl LoadOptions {
    waiting_options!();
    progress_option!();

    /// Loads only these: each a tensor's name, or the start of names followed by `*`. One that matches nothing
    /// fails the load.
    pub fn tensors(self, patterns: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { tensors: Some(patterns.into_iter().map(Into::into).collect()), ..self }
    }

    /// Converts every `F32`, `F16` and `BF16` tensor to this one of those types, rounding to the nearest. A finite
    /// value that would become infinite fails the load.
    pub fn floats_as(self, dtype: DType) -> Self {
        Self { floats: Some(dtype), ..self }
    }

    pub(super) fn validate(&self) -> Result<()> {
        let is_empty = self.tensors.as_ref().is_some_and(Vec::is_empty);
        ensure!(!is_empty, InvalidArgument, "the list of tensors to load is empty");
        if let Some(dtype) = self.floats {
            let is_known = Conversion::TYPES.contains(&dtype);
            ensure!(is_known, InvalidArgument, "a load converts to F32, F16 or BF16, not {dtype}");
        }
        Ok(())
    }
}

/// How much of the GPU a suspension gives up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum SuspendLevel {
    /// This runtime's buffers move to pinned host memory, and keep their addresses.
    Memory,
    /// As `Memory`; then the driver moves the rest of the process off its GPUs, other libraries' memory too.
    Full,
}

/// How to suspend.
#[derive(Clone, Debug, Default)]
pub struct SuspendOptions {
    pub(crate) control: OperationControl,
    pub(crate) resume_on_demand: bool,
}

impl SuspendOptions {
    waiting_options!();

    /// Has the first caller who needs a device resume the runtime, rather than wait for someone else to.
    pub fn resume_on_demand(self, resume_on_demand: bool) -> Self {
        Self { resume_on_demand, ..self }
    }
}
