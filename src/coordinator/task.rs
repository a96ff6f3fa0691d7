//! Tasks as Rust programs use them, and the threads that run them.

use std::collections::HashMap;
use std::fmt;
use std::future::Future;
use std::pin::Pin;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, Weak};
use std::task::{self, Poll, Waker};
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use smallvec::SmallVec;

use super::graph::{BatchMember, TaskTerms, order};
use super::scheduler::{Assignment, Scheduler, TaskStep};
use super::{Coordinator, SpawnWorker};
use crate::compute::Launch;
use crate::context::Reading;
use crate::error::{Error, Result, catch_panic, ensure, err};
use crate::pool::Context;

type TaskBody<T> = Box<dyn FnOnce(&Context) -> Result<T> + Send>;

/// A function of a context, with a priority, a preferred device and dependencies.
///
/// It runs under a lease, and has finished when the work that it enqueued there has.
#[must_use]
pub struct Task<T> {
    body: TaskBody<T>,
    pub(crate) terms: TaskTerms,
    name: Option<String>,
    after_names: Vec<String>,
    after: Vec<Arc<TaskStatus>>,
}

/// A task that has been submitted. Await it, or [`wait`](TaskHandle::wait); dropping it stops nothing.
pub struct TaskHandle<T>(Arc<Submitted<T>>, Weak<Scheduler>);

/// How a task ended.
#[derive(Debug)]
#[non_exhaustive]
pub struct TaskResult<T> {
    /// The same as its handle's.
    pub id: u64,
    /// Where it ran. `None` if it never started.
    pub device: Option<usize>,
    /// By the device's clock, from its first call to the end of its work.
    pub device_time: Duration,
    /// The bytes of device buffers that its calls read or wrote, each counted once.
    pub memory_bytes: u64,
    /// What the body returned, or why the task failed.
    pub value: Result<T>,
}

/// What dependants need to know of a task. It refers to no other task, so a long chain is not kept alive by its last
/// handle.
struct TaskStatus {
    id: u64,
    /// The id of its coordinator's pool.
    home: u64,
    /// Once it has ended: nothing, or the error for its dependants.
    ended: OnceLock<Option<Error>>,
}

struct Submitted<T> {
    status: Arc<TaskStatus>,
    state: Mutex<State<T>>,
    done: Condvar,
}

struct State<T> {
    /// The body and the dependencies, until it starts or is given up.
    pending: Option<(TaskBody<T>, Vec<Arc<TaskStatus>>)>,
    settled: bool,
    result: Option<TaskResult<T>>,
    waker: Option<Waker>,
}

/// A task whatever its type.
pub(crate) trait Job: Send + Sync {
    fn carry_out(&self, scheduler: &Scheduler, step: TaskStep);
    /// Fails its future at once. If it is running, it runs on.
    fn abandon(&self, why: &Error);
}

impl<T> Task<T> {
    /// A task of priority 0 for any device. A panic in `body` fails the task.
    pub fn new(body: impl FnOnce(&Context) -> Result<T> + Send + 'static) -> Task<T> {
        Task {
            body: Box::new(body),
            terms: TaskTerms::default(),
            name: None,
            after_names: Vec::new(),
            after: Vec::new(),
        }
    }

    /// Of the tasks that are ready, the highest starts first.
    pub fn priority(mut self, priority: i32) -> Self {
        self.terms.priority = priority;
        self
    }

    /// Runs it on this device, unless that is poisoned.
    pub fn prefer_device(mut self, device: usize) -> Self {
        self.terms.device = Some(device);
        self
    }

    /// Starts it only once an earlier task has succeeded. If that one fails, so does this.
    pub fn after<U>(mut self, earlier: &TaskHandle<U>) -> Self {
        self.after.push(earlier.0.status.clone());
        self
    }

    /// What the other tasks of its batch call it.
    pub fn named(self, name: impl Into<String>) -> Self {
        Task { name: Some(name.into()), ..self }
    }

    /// [`after`](Task::after) for a task anywhere in the same batch.
    pub fn after_named(mut self, name: impl Into<String>) -> Self {
        self.after_names.push(name.into());
        self
    }
}

impl Task<()> {
    /// One kernel launch. It prefers the device of its buffers.
    pub fn launch(launch: Launch) -> Task<()> {
        let terms = TaskTerms {
            device: launch.buffers().next().map(|(buffer, _)| buffer.device()),
            ..TaskTerms::default()
        };
        Task { terms, ..Task::new(move |context| context.launch(&launch)) }
    }
}

impl Coordinator {
    /// Queues a task, which starts once its dependencies have succeeded and a device has room. Never waits.
    pub fn submit_task<T: Send + 'static>(&self, task: Task<T>) -> Result<TaskHandle<T>> {
        if !task.after_names.is_empty() {
            return self.submit_all([task]).map(|mut handles| handles.remove(0));
        }
        self.check(&task).and_then(|()| self.start(task))
    }

    /// Queues tasks that may name each other, and returns their handles in the same order. If they form a cycle
    /// or one has an unknown dependency, none is queued.
    pub fn submit_all<T: Send + 'static>(
        &self,
        tasks: impl IntoIterator<Item = Task<T>>,
    ) -> Result<Vec<TaskHandle<T>>> {
        let tasks: Vec<Task<T>> = tasks.into_iter().collect();
        tasks.iter().try_for_each(|task| self.check(task))?;
        let members = tasks.iter().map(|task| BatchMember {
            name: task.name.as_deref(),
            after: &task.after_names,
            priority: task.terms.priority,
        });
        let order = order(&members.collect::<Vec<_>>())?;
        let mut slots: Vec<_> = tasks.into_iter().map(|task| (Some(task), None)).collect();
        let mut named: HashMap<String, Arc<TaskStatus>> = HashMap::new();
        for at in order {
            let mut task = slots[at].0.take().expect("the order has each task once");
            task.after.extend(task.after_names.iter().map(|name| named[name].clone()));
            let (name, handle) = (task.name.take(), self.start(task)?);
            named.extend(name.map(|name| (name, handle.0.status.clone())));
            slots[at].1 = Some(handle);
        }
        Ok(slots.into_iter().filter_map(|(_, handle)| handle).collect())
    }

    /// [`submit_all`](Self::submit_all), then waits for every task. Those that failed say so in their results.
    pub fn execute_all<T: Send + 'static>(
        &self,
        tasks: impl IntoIterator<Item = Task<T>>,
    ) -> Result<Vec<TaskResult<T>>> {
        Ok(self.submit_all(tasks)?.into_iter().map(TaskHandle::wait).collect())
    }

    fn check<T>(&self, task: &Task<T>) -> Result<()> {
        for TaskStatus { id, home, .. } in task.after.iter().map(Arc::as_ref) {
            ensure!(
                *home == self.scheduler.pool.inner().id,
                InvalidArgument,
                "unknown dependency: task {id} belongs to another runtime"
            );
        }
        self.scheduler.check(&task.terms)
    }

    fn start<T: Send + 'static>(&self, task: Task<T>) -> Result<TaskHandle<T>> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        let Task { body, terms, after, .. } = task;
        let (id, home) = (NEXT_ID.fetch_add(1, Relaxed), self.scheduler.pool.inner().id);
        let state = State { pending: Some((body, after.clone())), settled: false, result: None, waker: None };
        let status = Arc::new(TaskStatus { id, home, ended: OnceLock::new() });
        let job = Arc::new(Submitted { status, state: Mutex::new(state), done: Condvar::new() });
        loop {
            let unfinished = after.iter().filter_map(|status| match status.ended.get() {
                None => Some(Some(status.id)),
                Some(failure) => failure.as_ref().map(|_| None),
            });
            let unfinished: Option<SmallVec<[u64; 4]>> = unfinished.collect();
            if self.scheduler.submit(id, terms.clone(), unfinished.as_deref(), Some(job.clone()))? {
                return Ok(TaskHandle(job, Arc::downgrade(&self.scheduler)));
            }
        }
    }

    /// Workers that are Rust threads.
    pub(crate) fn threads() -> SpawnWorker {
        Box::new(|scheduler| {
            let work = move || {
                scheduler.arrive();
                while let Some(Assignment { step, job: Some(job), .. }) = scheduler.next() {
                    job.carry_out(&scheduler, step);
                }
            };
            if let Err(cause) = std::thread::Builder::new().name("ctxpool-task".into()).spawn(work) {
                log::warn!("cannot start a thread for tasks, and will try again: {cause}");
            }
        })
    }
}

impl<T: Send> Job for Submitted<T> {
    fn carry_out(&self, scheduler: &Scheduler, step: TaskStep) {
        let (id, pending) = (self.status.id, self.state.lock().pending.take());
        let (mut device, mut reading, mut inherited) = (None, Reading::default(), None);
        let value = match step {
            TaskStep::Run(token) => {
                let context = Context::new(scheduler.pool.inner().clone(), token);
                device = Some(context.device().index());
                let value =
                    pending.ok_or_else(|| cancelled(id)).and_then(|(body, _)| catch_panic(|| body(&context)));
                let ended = scheduler.end(token).map(|measured| reading = measured);
                value.and_then(|value| ended.map(|()| value))
            }
            TaskStep::Skip(Some(error)) => Err(error),
            TaskStep::Skip(None) => {
                inherited = pending
                    .and_then(|(_, after)| after.iter().find_map(|status| status.ended.get()?.clone()));
                Err(inherited.clone().unwrap_or_else(|| cancelled(id)))
            }
        };
        let blame = |error| {
            err!(Cancelled, "this task did not run, because it depends on task {id}, which failed: {error}")
        };
        let _ = self.status.ended.set(inherited.or_else(|| value.as_ref().err().map(blame)));
        scheduler.finish(id, value.is_ok());
        self.settle(device, reading, value);
    }

    fn abandon(&self, why: &Error) {
        let pending = self.state.lock().pending.take();
        self.settle(None, Reading::default(), Err(why.clone()));
        drop(pending);
    }
}

fn cancelled(id: u64) -> Error {
    err!(Cancelled, "task {id} was cancelled")
}

impl<T> Submitted<T> {
    fn settle(&self, device: Option<usize>, reading: Reading, value: Result<T>) {
        let Reading { device_time, memory_bytes } = reading;
        let mut state = self.state.lock();
        if std::mem::replace(&mut state.settled, true) {
            return;
        }
        state.result = Some(TaskResult { id: self.status.id, device, device_time, memory_bytes, value });
        let waker = state.waker.take();
        drop(state);
        self.done.notify_all();
        waker.into_iter().for_each(Waker::wake);
    }
}

impl<T> TaskHandle<T> {
    /// Unique in the process.
    pub fn id(&self) -> u64 {
        self.0.status.id
    }

    /// Whether the task has ended, well or badly.
    pub fn is_done(&self) -> bool {
        self.0.state.lock().settled
    }

    /// Fails the task, and in their turn its dependants, unless it has started. Returns whether it did.
    pub fn cancel(&self) -> bool {
        let pending = self.0.state.lock().pending.take();
        if pending.is_some() {
            self.0.settle(None, Reading::default(), Err(cancelled(self.id())));
        }
        pending.is_some()
    }

    /// Blocks until the task has ended. A task's body may wait only for tasks that it submitted. A
    /// [`Checkpointable`](crate::checkpoint::Checkpointable) gets an error for one that has not started, and the
    /// task stays queued.
    pub fn wait(self) -> TaskResult<T> {
        if let Some(refusal) = self.refusal() {
            return refusal;
        }
        let mut state = self.0.state.lock();
        self.0.done.wait_while(&mut state, |state| !state.settled);
        self.take(&mut state)
    }

    fn take(&self, state: &mut State<T>) -> TaskResult<T> {
        let taken = || self.failure(err!(InvalidState, "this handle has already given its result"));
        state.result.take().unwrap_or_else(taken)
    }

    /// What the current caller gets in place of a wait that could never end.
    fn refusal(&self) -> Option<TaskResult<T>> {
        let error = self.1.upgrade()?.check_may_await(self.id()).err()?;
        (!self.is_done()).then(|| self.failure(error))
    }

    fn failure(&self, error: Error) -> TaskResult<T> {
        TaskResult {
            id: self.id(),
            device: None,
            device_time: Duration::ZERO,
            memory_bytes: 0,
            value: Err(error),
        }
    }
}

impl<T> Future for TaskHandle<T> {
    type Output = TaskResult<T>;

    fn poll(self: Pin<&mut Self>, context: &mut task::Context<'_>) -> Poll<TaskResult<T>> {
        if let Some(refusal) = self.refusal() {
            return Poll::Ready(refusal);
        }
        let mut state = self.0.state.lock();
        if state.settled {
            return Poll::Ready(self.take(&mut state));
        }
        state.waker = Some(context.waker().clone());
        Poll::Pending
    }
}

impl<T> fmt::Debug for Task<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Task").field("name", &self.name).field("terms", &self.terms).finish()
    }
}

impl<T> fmt::Debug for TaskHandle<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TaskHandle").field("id", &self.id()).field("done", &self.is_done()).finish()
    }
}
