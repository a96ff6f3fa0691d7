//! `NativeCheckpoints`: checkpoint, restore, suspend, load and export.
//!
//! These calls are long, so Java makes them on a worker thread while its caller parks. The worker passes its
//! `Operation` and the caller's id, and acts for that caller at the gate. Results cross as lists of text.

use std::ffi::CStr;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant, SystemTime};

use jni::sys::jvalue;
use parking_lot::Mutex;

use super::buffer::BUFFERS;
use super::convert::{Input, device_index};
use super::env::{Env, Global, Object};
use super::events::{Event, post};
use super::handles::{Table, input_by_handle};
use super::runtime::Hosted;
use crate::checkpoint::{
    self, ArmedCheckpoint, CheckpointOptions, CheckpointResult, Checkpointable, LoadOptions,
    PendingCheckpoint, PeriodicCheckpoints, Progress, RestoreOptions, SuspendLevel, SuspendOptions,
};
use crate::error::{Error, ErrorKind, Result, ensure, err};
use crate::gate::{Caller, Gate};
use crate::runtime::Scope;

/// Attaching a thread to the JVM is too slow to do for every piece.
const PROGRESS_INTERVAL: Duration = Duration::from_millis(50);

static PENDING: Table<PendingCheckpoint> = Table::new("the checkpoint");
static PERIODIC: Table<PeriodicCheckpoints> = Table::new("the runtime");
static ARMED: Table<ArmedCheckpoint> = Table::new("the runtime");

input_by_handle!(PeriodicCheckpoints, PERIODIC);

/// A `Callbacks` object, which any thread can call.
struct Callbacks {
    object: Global,
    gate: Weak<Gate>,
}

impl Callbacks {
    fn new(env: Env, object: Object, scope: &Scope) -> Result<Callbacks> {
        Ok(Callbacks { object: env.global(object)?, gate: Arc::downgrade(&scope.core().gate) })
    }

    /// Calls a method whose answer is a zero and its result, or a one and the text of what it caught.
    fn call(
        &self,
        method: &CStr,
        signature: &CStr,
        argument: impl FnOnce(Env) -> Result<Object>,
    ) -> Result<Vec<u8>> {
        Env::attached(|env| {
            // The gate knows callbacks by caller. Calls that the Java code makes come under its Java thread's id, so
            // that id is marked as a callback too.
            let thread = Vec::<i64>::from_java(env, env.call(self.object.get(), c"thread", c"()[J", &[])?)?;
            let _callback = self
                .gate
                .upgrade()
                .and_then(|gate| Some(gate.callback(thread[0] as u64, gate.callback_scope()?)));
            let arguments: [jvalue; 1] = [argument(env)?.value()];
            let mut answer =
                Vec::<u8>::from_java(env, env.call(self.object.get(), method, signature, &arguments)?)?;
            match answer.remove(0) {
                0 => Ok(answer),
                _ => Err(Error::new(ErrorKind::Checkpoint, String::from_utf8_lossy(&answer))),
            }
        })
    }

    fn listener(self) -> impl Fn(Progress) + Send + Sync {
        let last = Mutex::new(None::<Instant>);
        move |Progress { done_bytes, total_bytes }| {
            let mut last = last.lock();
            if done_bytes == total_bytes || last.is_none_or(|last| last.elapsed() >= PROGRESS_INTERVAL) {
                let counts = |env: Env| env.new_array(&[done_bytes as i64, total_bytes as i64]);
                if let Err(error) = self.call(c"progress", c"([J)[B", counts) {
                    log::warn!("a progress listener failed: {error}");
                }
                *last = Some(Instant::now());
            }
        }
    }
}

impl Checkpointable for Callbacks {
    fn save(&self) -> Result<Vec<u8>> {
        self.call(c"save", c"()[B", |_| Ok(Object::NULL))
    }

    fn restore(&self, state: &[u8]) -> Result<()> {
        self.call(c"restore", c"([B)[B", |env| env.new_array(state)).map(drop)
    }
}

/// Runs `work` on a worker under the id of the Java thread that is parked for it. The worker may block, so it does not
/// count as embedded.
fn acting_for<T>(caller: u64, work: impl FnOnce() -> T) -> T {
    Caller { id: caller, embedded: false }.run(work)
}

/// Runs a close without waiting for final checkpoints, because the Java thread has waited for them in Java.
pub(super) fn having_waited<T>(close: impl FnOnce() -> T) -> T {
    Caller { embedded: true, ..Caller::current() }.run(close)
}

/// Asks an `Operation` whether its caller has been interrupted.
fn interrupted(env: Env, operation: Object) -> Result<impl Fn() -> bool + Send + Sync + use<>> {
    let operation = env.global(operation)?;
    let ask = move |env: Env| env.call(operation.get(), c"givenUp", c"()Ljava/lang/Object;", &[]);
    Ok(move || Env::attached(|env| Ok(!ask(env)?.is_null())).unwrap_or(false))
}

/// From `CheckpointOptions.numbers`. `progress` and `operation` may be null.
fn save_options(
    env: Env,
    scope: &Scope,
    numbers: Vec<i64>,
    progress: Object,
    operation: Object,
) -> Result<CheckpointOptions> {
    let [timeout, retain, keep, incremental, compress, overwrite, owner_only, device_limit, pinned_limit] =
        numbers[..]
    else {
        return Err(err!(Internal, "{} numbers are not checkpoint options", numbers.len()));
    };
    let mut options = CheckpointOptions::new()
        .keep(keep != 0)
        .incremental(incremental != 0)
        .compress(compress != 0)
        .overwrite(overwrite != 0)
        .device_snapshot_limit(device_limit as u64);
    options.owner_only = (owner_only >= 0).then_some(owner_only != 0);
    options.retain = usize::try_from(retain).ok();
    options.pinned_limit = u64::try_from(pinned_limit).ok();
    options.control.timeout = Input::from_java(env, timeout)?;
    if !progress.is_null() {
        options = options.progress(Callbacks::new(env, progress, scope)?.listener());
    }
    if !operation.is_null() {
        options = options.give_up_if(interrupted(env, operation)?);
    }
    Ok(options)
}

fn texts(numbers: &[u64]) -> impl Iterator<Item = String> {
    numbers.iter().map(u64::to_string)
}

/// For the constructor of `CheckpointResult`.
fn describe(saved: &CheckpointResult) -> Vec<String> {
    let [stall, elapsed] = [saved.stall, saved.elapsed].map(|time| time.as_nanos() as u64);
    let CheckpointResult { generation, buffers, bytes, bytes_written, tier, .. } = *saved;
    let numbers = [generation, buffers as u64, bytes, bytes_written, tier as u64, stall, elapsed];
    texts(&numbers).chain([saved.path.to_string_lossy().into_owned()]).collect()
}

/// Has Java hear of every checkpoint, whoever asked for it.
pub(super) fn report_checkpoints(root: &Scope) {
    root.core().engine.observe(|saved| post(Event::Checkpointed(describe(saved).join("\0"))));
}

natives! { NativeCheckpoints;
    plain fn checkpoint[env](caller: u64, operation: Object, scope: Scope, directory: String, numbers: Vec<i64>, progress: Object) -> Vec<String> {
        let options = save_options(env, &scope, numbers, progress, operation)?;
        Ok(describe(&acting_for(caller, || scope.checkpoint_with(directory, &options))?))
    }

    /// Returns a handle that `awaitCheckpoint` gives up.
    plain fn checkpointAsync[env](caller: u64, operation: Object, scope: Scope, directory: String, numbers: Vec<i64>, progress: Object) -> u64 {
        let options = save_options(env, &scope, numbers, progress, operation)?;
        Ok(PENDING.insert(acting_for(caller, || scope.checkpoint_async_with(directory, &options))?))
    }

    plain fn awaitCheckpoint(handle: u64) -> Vec<String> {
        let pending = PENDING.remove(handle).ok_or_else(|| err!(Internal, "the checkpoint was awaited twice"))?;
        Ok(describe(&pending.wait()?))
    }

    plain fn checkpointEvery[env](caller: u64, scope: Scope, directory: String, period: Option<Duration>, numbers: Vec<i64>, progress: Object) -> u64 {
        let options = save_options(env, &scope, numbers, progress, Object::NULL)?;
        let period = period.unwrap_or_default();
        Ok(PERIODIC.insert(acting_for(caller, || scope.checkpoint_every(directory, period, &options))?))
    }

    plain fn latest(periodic: PeriodicCheckpoints) -> Option<Vec<String>> {
        Ok(periodic.latest().transpose()?.as_ref().map(describe))
    }

    plain fn stop(caller: u64, handle: u64) {
        PERIODIC.get(handle).iter().for_each(|periodic| acting_for(caller, || periodic.stop()));
        Ok(())
    }

    plain fn forgetPeriodic(handle: u64) {
        PERIODIC.remove(handle);
        Ok(())
    }

    plain fn armFinal[env](caller: u64, scope: Scope, directory: String, limit: Option<Duration>, numbers: Vec<i64>, progress: Object) -> u64 {
        let options = save_options(env, &scope, numbers, progress, Object::NULL)?;
        let (engine, limit) = (scope.engine()?, limit.unwrap_or_default());
        Ok(ARMED.insert(acting_for(caller, || engine.arm_final(scope.prefix(), directory.as_ref(), limit, &options))?))
    }

    /// Gives up the handle, and with `disarm` the checkpoint too.
    plain fn forgetFinal(handle: u64, disarm: bool) {
        if let Some(armed) = ARMED.remove(handle) && disarm { having_waited(|| armed.disarm()) }
        Ok(())
    }

    /// Takes the final checkpoints that are armed, waits for them, and returns their failures.
    plain fn terminate(caller: u64, runtime: u64) -> Vec<String> {
        let Ok(hosted) = super::runtime::RUNTIMES.get(runtime) else { return Ok(Vec::new()) };
        let engine = &hosted.runtime.core().engine;
        engine.terminate("");
        Ok(acting_for(caller, || engine.await_finals("")).iter().map(Error::to_string).collect())
    }

    /// Starts the final checkpoints, waits a while for the asynchronous ones, and returns the losses among those.
    plain fn awaitWrites(runtime: u64) -> Vec<String> {
        let Ok(hosted) = super::runtime::RUNTIMES.get(runtime) else { return Ok(Vec::new()) };
        let engine = &hosted.runtime.core().engine;
        engine.terminate("");
        Ok(engine.await_writes().iter().map(Error::to_string).collect())
    }

    /// `numbers` are the timeout, the generation and the staging limit, each negative for none, then pairs of
    /// devices. The answer is null only if there is no checkpoint and none is `required`.
    plain fn restore[env](caller: u64, operation: Object, scope: Scope, directory: String, numbers: Vec<i64>, progress: Object, required: bool) -> Option<Vec<String>> {
        let mut options = RestoreOptions::new().give_up_if(interrupted(env, operation)?);
        options.control.timeout = Input::from_java(env, numbers[0])?;
        [options.generation, options.staging_limit] = [1, 2].map(|at| u64::try_from(numbers[at]).ok());
        options.devices.extend(numbers[3..].chunks_exact(2).map(|pair| (pair[0] as usize, pair[1] as usize)));
        if !progress.is_null() {
            options = options.progress(Callbacks::new(env, progress, &scope)?.listener());
        }
        let restored = acting_for(caller, || match required {
            true => scope.restore_with(directory, &options).map(Some),
            false => scope.restore_if_present_with(directory, &options),
        })?;
        Ok(restored.map(|restored| {
            let [copy, replay] = [restored.copy_time, restored.replay_time].map(|time| time.as_nanos() as u64);
            let numbers = [restored.generation, restored.buffers as u64, restored.bytes, copy, replay];
            texts(&numbers).chain(restored.relocated).collect()
        }))
    }

    plain fn register[env](caller: u64, scope: Scope, name: String, state: Object) {
        let state = Arc::new(Callbacks::new(env, state, &scope)?);
        acting_for(caller, || scope.register(&name, state))
    }

    plain fn isTorn(scope: Scope) -> bool {
        scope.is_torn()
    }

    plain fn markTorn(scope: Scope) {
        scope.mark_torn()
    }

    plain fn markWhole(scope: Scope) {
        scope.mark_whole()
    }

    plain fn unregister(scope: Scope, name: String) -> bool {
        having_waited(|| scope.unregister(&name))
    }

    /// No `tensors` means all of them. `numbers` are the timeout and the type's ordinal, each negative for none.
    plain fn load[env](caller: u64, operation: Object, scope: Scope, path: String, device: i32, tensors: Vec<String>, numbers: Vec<i64>, progress: Object) -> Vec<i64> {
        let (mut options, device) = (LoadOptions::new().give_up_if(interrupted(env, operation)?), device_index(device)?);
        options.control.timeout = Input::from_java(env, numbers[0])?;
        options.floats = (numbers[1] >= 0).then(|| Input::from_java(env, numbers[1] as i32)).transpose()?;
        options.tensors = Some(tensors).filter(|tensors| !tensors.is_empty());
        if !progress.is_null() {
            options = options.progress(Callbacks::new(env, progress, &scope)?.listener());
        }
        let loaded = acting_for(caller, || scope.load_with(path, device, &options))?;
        Ok(loaded.into_values().map(|buffer| BUFFERS.insert(buffer) as i64).collect())
    }

    plain fn export[env](caller: u64, operation: Object, scope: Scope, file: String, numbers: Vec<i64>, progress: Object) {
        let options = save_options(env, &scope, numbers, progress, operation)?;
        acting_for(caller, || scope.export_with(file, &options))
    }

    plain fn suspend[env](caller: u64, operation: Object, hosted: Arc<Hosted>, full: bool, timeout: Option<Duration>, on_demand: bool) {
        let mut options = SuspendOptions::new().resume_on_demand(on_demand).give_up_if(interrupted(env, operation)?);
        options.control.timeout = timeout;
        let level = if full { SuspendLevel::Full } else { SuspendLevel::Memory };
        acting_for(caller, || hosted.runtime.suspend_with(level, &options))
    }

    plain fn resume(caller: u64, hosted: Arc<Hosted>) {
        acting_for(caller, || hosted.runtime.resume())
    }

    /// The figures, for the constructor of `CheckpointStats`.
    plain fn stats(hosted: Arc<Hosted>) -> Vec<i64> {
        let stats = hosted.runtime.checkpoint_stats();
        let last = stats.last_commit.and_then(|at| at.duration_since(SystemTime::UNIX_EPOCH).ok());
        let counts = [stats.committed, stats.failed, stats.bytes_written].map(|count| count as i64);
        let times = [stats.stall, stats.elapsed, last.unwrap_or_default()].map(|time| time.as_nanos() as i64);
        Ok([counts, times].concat())
    }

    /// The ordinal of the level, or -1.
    plain fn suspendLevel(hosted: Arc<Hosted>) -> i32 {
        Ok(hosted.runtime.suspend_level().map_or(-1, |level| level as i32))
    }

    gated fn reservePinned(hosted: Arc<Hosted>, bytes: i64) {
        hosted.runtime.reserve_pinned(super::convert::count("a size", bytes)?)
    }

    /// Seven texts for each, for the constructor of `Generation`.
    plain fn generations(directory: String) -> Vec<String> {
        let mut all = Vec::new();
        for found in checkpoint::generations(directory)? {
            let created = found.created.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_millis();
            let created = created.min(i64::MAX as u128) as u64;
            all.extend(texts(&[found.number, created, found.buffers as u64, found.bytes, found.kept.into()]));
            all.extend([found.path.to_string_lossy().into_owned(), found.problem.unwrap_or_default()]);
        }
        Ok(all)
    }

    plain fn keep(directory: String, generation: i64, kept: bool) {
        checkpoint::keep(directory, super::convert::count("a generation", generation)?, kept)
    }

    /// A negative generation is the newest.
    plain fn verify(directory: String, generation: i64) {
        let options = checkpoint::VerifyOptions { generation: u64::try_from(generation).ok(), progress: None };
        let damage = checkpoint::verify_with(directory, &options)?.damage;
        let problems: Vec<String> = damage.into_iter().map(|damage| damage.problem).collect();
        ensure!(problems.is_empty(), Checkpoint, "{}", problems.join("; "));
        Ok(())
    }
}
