//! Fault injection for this project's own tests: a wrapper round any back end. Not part of the API.

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

pub use crate::allocator::refuse_from;
use crate::backend::*;
use crate::error::{Bytes, Detail, Error, ErrorKind, Result};

/// Watches one runtime's driver calls and makes them fail. Methods go by their names in the `Driver` trait.
#[derive(Clone, Default)]
pub struct Faults(Arc<SharedFaults>);

#[derive(Default)]
struct SharedFaults {
    state: Mutex<State>,
    changed: Condvar,
    driver: OnceLock<Arc<dyn Driver>>,
}

#[derive(Default)]
struct State {
    calls: HashMap<&'static str, u64>,
    opened: BTreeSet<usize>,
    rules: Vec<Rule>,
    injected: u64,
    mapped: HashMap<usize, u64>,
    capacity: HashMap<usize, u64>,
    held: Vec<&'static str>,
    /// How many times over to make each copy, if more than once.
    copies: usize,
    released: bool,
    calls_while_released: Vec<&'static str>,
}

struct Rule {
    method: Option<&'static str>,
    /// The matching calls to let through first.
    skip: u64,
    repeats: bool,
    kind: ErrorKind,
}

impl Faults {
    /// Injects nothing until told to.
    pub fn new() -> Self {
        Self::default()
    }

    /// How many driver calls there have been, apart from those that only read a cached fact.
    pub fn calls(&self) -> u64 {
        self.0.state.lock().calls.values().sum()
    }

    /// How many calls there have been to one method, failed and held ones included.
    pub fn calls_to(&self, method: &str) -> u64 {
        self.0.state.lock().calls.get(method).copied().unwrap_or(0)
    }

    /// The devices that have ever been opened.
    pub fn opened_devices(&self) -> Vec<usize> {
        self.0.state.lock().opened.iter().copied().collect()
    }

    /// The memory that is mapped on a device now.
    pub fn mapped_bytes(&self, device: usize) -> u64 {
        self.0.state.lock().mapped.get(&device).copied().unwrap_or(0)
    }

    /// How many calls were made to fail.
    pub fn injected(&self) -> u64 {
        self.0.state.lock().injected
    }

    /// The calls that reached for a device while the process had given its GPUs up. Any is a bug.
    pub fn calls_while_released(&self) -> Vec<&'static str> {
        self.0.state.lock().calls_while_released.clone()
    }

    /// Fails the `n`th fallible call from now, counting from 1, once.
    pub fn fail_nth(&self, n: u64, kind: ErrorKind) {
        self.0.state.lock().rules.push(Rule { method: None, skip: n - 1, repeats: false, kind });
    }

    /// Fails the `n`th call to a method from now, counting from 1, once.
    pub fn fail_nth_call_to(&self, method: &'static str, n: u64, kind: ErrorKind) {
        self.0.state.lock().rules.push(Rule { method: Some(method), skip: n - 1, repeats: false, kind });
    }

    /// Fails every call to a method until [`heal`](Self::heal).
    pub fn fail(&self, method: &'static str, kind: ErrorKind) {
        self.0.state.lock().rules.push(Rule { method: Some(method), skip: 0, repeats: true, kind });
    }

    /// Makes every call to a method wait until [`heal`](Self::heal).
    pub fn hold(&self, method: &'static str) {
        self.0.state.lock().held.push(method);
    }

    /// Makes each copy this many times over, until [`heal`](Self::heal), so that a write which does not wait for it
    /// is sure to get in.
    pub fn repeat_copies(&self, times: usize) {
        self.0.state.lock().copies = times;
    }

    /// Leaves a device only this much more memory to map, until [`heal`](Self::heal).
    pub fn set_free_memory(&self, device: usize, bytes: u64) {
        let capacity = self.mapped_bytes(device) + bytes;
        self.0.state.lock().capacity.insert(device, capacity);
    }

    /// Withdraws every pending failure, hold and shortage. Poison stays.
    pub fn heal(&self) {
        let mut state = self.0.state.lock();
        state.rules.clear();
        state.held.clear();
        state.copies = 1;
        state.capacity.clear();
        self.0.changed.notify_all();
    }

    /// Poisons a device as a sticky error would, without harming the real card.
    pub fn poison(&self, device: usize) {
        self.0.driver.get().expect("the runtime is not open").poison().record(device, "an injected fault");
    }

    pub(crate) fn wrap(&self, inner: Arc<dyn Driver>) -> Arc<dyn Driver> {
        assert!(self.0.driver.set(Arc::clone(&inner)).is_ok(), "one Faults serves one runtime");
        Arc::new(Faulty { inner, faults: self.clone() })
    }
}

struct Faulty {
    inner: Arc<dyn Driver>,
    faults: Faults,
}

impl Faulty {
    fn state(&self) -> parking_lot::MutexGuard<'_, State> {
        self.faults.0.state.lock()
    }

    fn count(&self, method: &'static str) {
        const DEVICELESS: [&str; 4] =
            ["compile", "can_access_peer", "check_release_process", "reclaim_process"];
        let mut state = self.state();
        *state.calls.entry(method).or_default() += 1;
        if state.released && !DEVICELESS.contains(&method) {
            state.calls_while_released.push(method);
        }
        self.faults.0.changed.wait_while(&mut state, |state| state.held.contains(&method));
    }

    fn admit(&self, method: &'static str, device: usize) -> Result<()> {
        self.count(method);
        let mut state = self.state();
        let mut due = None;
        state.rules.retain_mut(|rule| {
            if rule.method.is_some_and(|name| name != method) {
                return true;
            }
            if rule.skip > 0 {
                rule.skip -= 1;
                return true;
            }
            due = Some(rule.kind);
            rule.repeats
        });
        let Some(kind) = due else { return Ok(()) };
        state.injected += 1;
        drop(state);
        let message = format!("an injected fault in {method}");
        Err(match kind {
            ErrorKind::Fatal => self.inner.poison().record(device, &message),
            ErrorKind::OutOfMemory => {
                Error::detailed(kind, message, Detail::Shortage { device, bytes: GRANULE })
            }
            _ => Error::new(kind, message),
        })
    }

    fn room(&self, device: usize) -> u64 {
        self.state().room(device)
    }
}

impl State {
    fn room(&self, device: usize) -> u64 {
        let mapped = self.mapped.get(&device).copied().unwrap_or(0);
        self.capacity.get(&device).map_or(u64::MAX, |capacity| capacity.saturating_sub(mapped))
    }
}

fn shortage(device: usize, bytes: u64) -> Error {
    let message = format!("device {device} has no room for {}", Bytes(bytes));
    Error::detailed(ErrorKind::OutOfMemory, message, Detail::Shortage { device, bytes })
}

/// Forwards methods. One that can fail names, after `on`, the device that a fatal fault poisons.
macro_rules! forward {
    ($(fn $method:ident($($name:ident: $type:ty),*) $(-> $result:ty, on $device:expr)?;)+) => {$(
        fn $method(&self, $($name: $type),*) $(-> Result<$result>)? {
            forward!(@enter self, $method $(, $device)?);
            self.inner.$method($($name),*)
        }
    )+};
    (@enter $self:ident, $method:ident) => { $self.count(stringify!($method)) };
    (@enter $self:ident, $method:ident, $device:expr) => { $self.admit(stringify!($method), $device)? };
}

impl Driver for Faulty {
    fn backend(&self) -> Backend {
        self.inner.backend()
    }

    fn devices(&self) -> &[DeviceInfo] {
        self.inner.devices()
    }

    fn versions(&self) -> &'static crate::backend::Versions {
        self.inner.versions()
    }

    fn poison(&self) -> &Poison {
        self.inner.poison()
    }

    fn open(&self, device: usize) -> Result<()> {
        self.admit("open", device)?;
        self.state().opened.insert(device);
        self.inner.open(device)
    }

    fn free_memory(&self, device: usize) -> Result<u64> {
        self.admit("free_memory", device)?;
        Ok(self.inner.free_memory(device)?.min(self.room(device)))
    }

    fn map(&self, device: usize, range: Span) -> Result<()> {
        self.admit("map", device)?;
        let mut state = self.state();
        if range.bytes > state.room(device) {
            return Err(shortage(device, range.bytes));
        }
        self.inner.map(device, range)?;
        *state.mapped.entry(device).or_default() += range.bytes;
        Ok(())
    }

    fn unmap(&self, device: usize, range: Span) -> Result<()> {
        self.admit("unmap", device)?;
        self.inner.unmap(device, range)?;
        *self.state().mapped.entry(device).or_default() -= range.bytes;
        Ok(())
    }

    fn release_process(&self) -> Result<()> {
        self.admit("release_process", 0)?;
        self.inner.release_process()?;
        self.state().released = true;
        Ok(())
    }

    fn reclaim_process(&self, extra: &[u64]) -> Result<()> {
        self.admit("reclaim_process", 0)?;
        if let Some(device) = (0..extra.len()).find(|&device| extra[device] > self.room(device)) {
            return Err(shortage(device, extra[device]));
        }
        self.inner.reclaim_process(extra)?;
        self.state().released = false;
        Ok(())
    }

    fn copy(&self, stream: RawStream, copy: Transfer) -> Result<()> {
        self.admit("copy", stream.device)?;
        let times = self.state().copies.max(1);
        (0..times).try_for_each(|_| self.inner.copy(stream, copy))
    }

    fn copy_many(&self, stream: RawStream, copies: &[Transfer]) -> Result<()> {
        self.admit("copy_many", stream.device)?;
        let times = self.state().copies.max(1);
        self.inner.copy_many(stream, &copies.repeat(times))
    }

    forward! {
        fn close(device: usize);
        fn trim_handles(device: usize) -> (), on device;
        fn synchronize_device(device: usize) -> (), on device;
        fn reserve(device: usize, hint: u64, bytes: u64) -> u64, on device;
        fn unreserve(device: usize, range: Span);
        fn remap(device: usize, from: Span, to: u64) -> (), on device;
        fn pin(device: usize, range: Span) -> (), on device;
        fn unpin(device: usize, range: Span);
        fn can_access_peer(from: usize, to: usize) -> bool, on from;
        fn set_peer_access(from: usize, to: usize, range: Span, enabled: bool) -> (), on to;
        fn context_peer_access(from: usize, to: usize) -> bool, on from;
        fn create_stream(device: usize, priority: StreamPriority) -> RawStream, on device;
        fn destroy_stream(stream: RawStream);
        fn synchronize_stream(stream: RawStream) -> (), on stream.device;
        fn is_idle(stream: RawStream) -> bool, on stream.device;
        fn create_event(device: usize, timed: bool) -> RawEvent, on device;
        fn destroy_event(event: RawEvent);
        fn record(event: RawEvent, stream: RawStream) -> (), on stream.device;
        fn wait(stream: RawStream, event: RawEvent) -> (), on stream.device;
        fn is_done(event: RawEvent) -> bool, on event.device;
        fn synchronize_event(event: RawEvent) -> (), on event.device;
        fn elapsed(start: RawEvent, end: RawEvent) -> Duration, on end.device;
        fn copy_rows(stream: RawStream, first: Transfer, rows: u64, from: u64, to: u64) -> (), on stream.device;
        fn zero(stream: RawStream, range: Span) -> (), on stream.device;
        fn fingerprint(stream: RawStream, groups: &[&[Span]]) -> Vec<u128>, on stream.device;
        fn with_context(device: usize, block: &mut dyn FnMut()) -> (), on device;
        fn check_release_process() -> (), on 0;
    }
}

impl Compute for Faulty {
    forward! {
        fn gemm_workspace(device: usize, gemm: &Gemm) -> u64, on device;
        fn gemm(stream: RawStream, gemm: &Gemm, workspace: Span) -> (), on stream.device;
        fn vector(stream: RawStream, op: VectorOp, dtype: crate::DType, x: u64, n: u64) -> (), on stream.device;
        fn map_floats(stream: RawStream, job: &MapFloats) -> (), on stream.device;
        fn capture(device: usize, enqueue: Enqueue<'_>) -> Option<RawGraph>, on device;
        fn launch_graph(stream: RawStream, graph: RawGraph) -> (), on stream.device;
        fn destroy_graph(device: usize, graph: RawGraph);
        fn rearrange(stream: RawStream, job: &Rearrange) -> (), on stream.device;
        fn solver_workspace(stream: RawStream, routine: &Routine) -> u64, on stream.device;
        fn solve(stream: RawStream, routine: &Routine, workspace: Span) -> (), on stream.device;
        fn compile(device: usize, name: &str, source: &str) -> KernelImage, on device;
        fn load_kernel(device: usize, image: &KernelImage, name: &str) -> RawKernel, on device;
        fn launch(stream: RawStream, kernel: RawKernel, shape: &Geometry, values: &[&[u8]]) -> (), on stream.device;
        fn lend_handle(stream: RawStream, library: Library) -> u64, on stream.device;
        fn return_handle(stream: RawStream, library: Library, handle: u64);
    }
}
