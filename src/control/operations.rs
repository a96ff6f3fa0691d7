//! Running a client's request on a thread of its own, and what happens when the client goes away.
//!
//! # Note: abandoned calls
//!
//! A disconnection, a cancellation, a deadline and the server's stop all drop the call's [`Call`]. An operation
//! that is waiting for its turn or for the cut then gives up, which lets held threads go on. Past the cut, a
//! checkpoint or restore runs to its end. So does a suspension, which is then undone: nobody knows to resume it.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};
use tokio::sync::oneshot;
use tonic::{Code, Status};

use super::proto::v1;
use super::root::Root;
use crate::checkpoint::{
    CheckpointOptions, CheckpointResult, Progress, Requester, RestoreOptions, RestoreResult, SuspendLevel,
    SuspendOptions,
};
use crate::error::{Error, ErrorKind, without_middle};
use crate::runtime::{Core, Health, Scope};
use crate::store::directory::nothing_committed;

/// The most operations that may be running or queued. Each has a thread.
const MAX_OPERATIONS: usize = 16;
/// Clients drop a status whose metadata, once percent-encoded, passes 8 KiB.
const MAX_REASON_BYTES: usize = 2000;
const PATIENCE: Duration = Duration::from_millis(5);

/// What the services share.
pub(super) struct Operations {
    runtime: Scope,
    pub root: Root,
    /// Oldest first.
    under_way: Mutex<Vec<Arc<Operation>>>,
    /// Held over a suspend or a resume, so that undoing one client's suspension cannot undo another's.
    parking: Mutex<()>,
    /// Status is gathered for one client at a time, which bounds its threads.
    pub reporting: Arc<tokio::sync::Mutex<()>>,
}

struct Operation {
    kind: &'static str,
    directory: String,
    started: Instant,
    progress: Mutex<v1::Progress>,
    abandoned: AtomicBool,
}

/// A client's hold on an operation. Dropping it abandons that.
pub(super) struct Call<T> {
    operation: Arc<Operation>,
    outcome: oneshot::Receiver<Result<T, Status>>,
}

impl<T> Call<T> {
    pub fn progress(&self) -> v1::Progress {
        *self.operation.progress.lock()
    }

    /// Dropping this future loses nothing.
    pub async fn outcome(&mut self) -> Result<T, Status> {
        (&mut self.outcome).await.unwrap_or_else(|_| Err(Status::internal("the operation's thread has died")))
    }
}

impl<T> Drop for Call<T> {
    fn drop(&mut self) {
        self.operation.abandoned.store(true, SeqCst);
    }
}

impl Operation {
    fn give_up(self: &Arc<Self>) -> impl Fn() -> bool + Send + Sync + 'static {
        let operation = self.clone();
        move || operation.abandoned.load(SeqCst)
    }

    fn listener(self: &Arc<Self>) -> impl Fn(Progress) + Send + Sync + 'static {
        let operation = self.clone();
        move |Progress { done_bytes, total_bytes }| {
            *operation.progress.lock() = v1::Progress { done_bytes, total_bytes };
        }
    }
}

impl Operations {
    pub fn new(runtime: Scope, root: Root) -> Self {
        let (under_way, parking, reporting) = Default::default();
        Operations { runtime, root, under_way, parking, reporting }
    }

    pub fn core(&self) -> &Core {
        self.runtime.core()
    }

    pub fn health(&self) -> Result<Health, Status> {
        self.runtime.check_open().map_err(|closed| Status::unavailable(closed.to_string()))?;
        Ok(self.core().health())
    }

    pub fn under_way(&self) -> Vec<v1::Operation> {
        let describe = |operation: &Arc<Operation>| v1::Operation {
            kind: operation.kind.into(),
            directory: operation.directory.clone(),
            elapsed_ms: operation.started.elapsed().as_millis() as u64,
            progress: Some(*operation.progress.lock()),
        };
        self.under_way.lock().iter().map(describe).collect()
    }

    pub fn checkpoint(
        self: &Arc<Self>,
        directory: String,
        scope: String,
        continuing: bool,
        mut options: CheckpointOptions,
    ) -> Result<Call<CheckpointResult>, Status> {
        options.requester = Requester::Operator { continuing };
        self.start("checkpoint", directory, move |this, operation| {
            let options = options.give_up_if(operation.give_up()).progress(operation.listener());
            let directory = this.root.resolve(&operation.directory)?;
            this.scope(&scope)?.checkpoint_with(directory, &options).map_err(status)
        })
    }

    pub fn restore(
        self: &Arc<Self>,
        directory: String,
        scope: String,
        mut options: RestoreOptions,
    ) -> Result<Call<RestoreResult>, Status> {
        options.from_outside = true;
        self.start("restore", directory, move |this, operation| {
            let options = options.give_up_if(operation.give_up()).progress(operation.listener());
            let directory = this.root.resolve(&operation.directory)?;
            let restored =
                this.scope(&scope)?.restore_if_present_with(&directory, &options).map_err(status)?;
            restored.ok_or_else(|| Status::not_found(nothing_committed(&directory).to_string()))
        })
    }

    pub fn suspend(
        self: &Arc<Self>,
        level: SuspendLevel,
        options: SuspendOptions,
    ) -> Result<Call<()>, Status> {
        self.start("suspend", String::new(), move |this, operation| {
            let (_parking, engine) = (this.park(operation)?, &this.core().engine);
            let was_running = engine.suspend_level().is_none();
            engine.suspend(level, &options.give_up_if(operation.give_up())).map_err(status)?;
            if was_running && operation.abandoned.load(SeqCst) {
                engine.resume().map_err(status)?;
                return Err(Status::cancelled("the suspension has been undone"));
            }
            Ok(())
        })
    }

    /// The outcome says whether the runtime was suspended.
    pub fn resume(self: &Arc<Self>) -> Result<Call<bool>, Status> {
        self.start("resume", String::new(), |this, operation| {
            let (_parking, engine) = (this.park(operation)?, &this.core().engine);
            let was_suspended = engine.suspend_level().is_some();
            engine.resume().map(|()| was_suspended).map_err(status)
        })
    }

    fn park(&self, operation: &Operation) -> Result<MutexGuard<'_, ()>, Status> {
        while !operation.abandoned.load(SeqCst) {
            if let Some(parking) = self.parking.try_lock_for(PATIENCE) {
                return Ok(parking);
            }
        }
        Err(Status::cancelled("given up while waiting for its turn; nothing has changed"))
    }

    /// A misspelt scope must not pass for an empty one.
    fn scope(&self, name: &str) -> Result<Scope, Status> {
        if name.is_empty() {
            return Ok(self.runtime.clone());
        }
        let scope = self.runtime.existing_scope(name).map_err(status)?;
        scope.ok_or_else(|| Status::invalid_argument(format!("the process has no scope named {name:?}")))
    }

    fn start<T: Send + 'static>(
        self: &Arc<Self>,
        kind: &'static str,
        directory: String,
        work: impl FnOnce(&Operations, &Arc<Operation>) -> Result<T, Status> + Send + 'static,
    ) -> Result<Call<T>, Status> {
        let (progress, abandoned) = Default::default();
        let operation = Arc::new(Operation { kind, directory, started: Instant::now(), progress, abandoned });
        let mut under_way = self.under_way.lock();
        // Restores queue up behind a suspension, and must not shut out the resume that they wait for.
        let is_resume = |kind: &str| kind == "resume";
        if under_way.iter().filter(|other| is_resume(other.kind) == is_resume(kind)).count() >= MAX_OPERATIONS
        {
            return Err(Status::resource_exhausted(format!(
                "{MAX_OPERATIONS} operations are running or queued already; try again when one has ended"
            )));
        }
        let (report, outcome) = oneshot::channel();
        let (this, own) = (self.clone(), operation.clone());
        spawn(move || {
            log::info!("a client asked to {kind} {}", own.directory.escape_debug());
            let outcome = catch_unwind(AssertUnwindSafe(|| work(&this, &own)));
            let outcome = outcome.unwrap_or_else(|panic| Err(status(Error::from_panic(&*panic))));
            this.under_way.lock().retain(|other| !Arc::ptr_eq(other, &own));
            if let Err(Err(failure)) = report.send(outcome.map_err(shortened)) {
                log::warn!("a {kind} whose client has gone did not succeed: {}", failure.message());
            }
        })?;
        under_way.push(operation.clone());
        Ok(Call { operation, outcome })
    }
}

pub(super) fn spawn(work: impl FnOnce() + Send + 'static) -> Result<(), Status> {
    let thread = std::thread::Builder::new().name("ctxpool-request".into()).spawn(work);
    thread.map(drop).map_err(|cause| Status::resource_exhausted(format!("cannot start a thread: {cause}")))
}

fn status(error: Error) -> Status {
    let code = match error.kind() {
        ErrorKind::InvalidArgument => Code::InvalidArgument,
        ErrorKind::InvalidState | ErrorKind::Unsupported | ErrorKind::Checkpoint => Code::FailedPrecondition,
        ErrorKind::OutOfMemory | ErrorKind::PoolTimeout => Code::ResourceExhausted,
        ErrorKind::Cancelled => Code::Cancelled,
        ErrorKind::Numerical
        | ErrorKind::Compile
        | ErrorKind::Driver
        | ErrorKind::Fatal
        | ErrorKind::Internal => Code::Internal,
    };
    Status::new(code, error.to_string())
}

fn shortened(status: Status) -> Status {
    let reason = status.message();
    if reason.len() <= MAX_REASON_BYTES {
        return status;
    }
    Status::new(status.code(), without_middle(reason, MAX_REASON_BYTES / 2))
}
