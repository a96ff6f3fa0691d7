//! A scope's memory for another library, such as ONNX Runtime, through C functions.
//!
//! # Note: runs
//!
//! The gate cannot see the library's work, so it allocates only during a *run*: one call on a context, which keeps the
//! scope on the device and ends when that work has finished.
//!
//! A library frees a block while its work on it is still queued, on a stream that we do not know. So a block that a
//! run's own thread has taken and freed goes only to that thread again, until the run ends. Any other is kept until
//! all the runs that were under way at its free have ended.
//!
//! What a load leaves allocated is in the scope's region, and moves with it. Other runs take from the anonymous
//! arena, so that an idle model holds no scratch and none is ever copied.

#[allow(unsafe_code)]
mod block;
#[allow(unsafe_code)]
mod ffi;
mod overdraft;
mod run;

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use parking_lot::Mutex;

use block::Block;
pub use ffi::AllocatorFunctions;
#[cfg(feature = "jvm")]
pub(crate) use ffi::{allocate_or_overdraw, free, throw_bad_alloc};
#[cfg(feature = "jvm")]
pub(crate) use overdraft::Allotment;
use run::Run;
#[cfg(feature = "testing")]
pub use run::refuse_from;
pub(crate) use run::{Purpose, RunReport};

use crate::backend::{Backend, StreamPriority};
use crate::error::{Error, Result, ensure};
use crate::gate::{Touch, fresh_id};
use crate::memory::{Buffer, Heap, Region, Use};
use crate::pool::Context;
use crate::stream::Stream;

/// Lends one scope's memory on one device to another library, through [`AllocatorFunctions`].
///
/// The blocks count in the scope's size and against the limits. They have no names, so they are in no checkpoint.
/// Dropping this frees those that are left.
pub struct ScopeAllocator(Arc<Inner>);

struct Inner {
    id: u64,
    heap: Arc<Heap>,
    region: Option<Arc<Region>>,
    scope_bytes: Arc<AtomicU64>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The blocks that the library has, by address.
    blocks: HashMap<u64, Block>,
    overdrafts: HashMap<u64, overdraft::BlockOwner>,
    runs: Vec<Run>,
    stream: Option<Arc<Stream>>,
}

impl ScopeAllocator {
    pub(crate) fn new(heap: &Arc<Heap>, region: Option<Arc<Region>>, scope_bytes: Arc<AtomicU64>) -> Self {
        let (id, heap, state) = (fresh_id(), heap.clone(), Mutex::default());
        let inner = Arc::new(Inner { id, heap, region, scope_bytes, state });
        ffi::register(&inner);
        ScopeAllocator(inner)
    }

    /// The functions to hand to the library, which are the same for every allocator.
    pub fn functions() -> &'static AllocatorFunctions {
        &ffi::FUNCTIONS
    }

    /// The first argument of each of the functions.
    pub fn id(&self) -> u64 {
        self.0.id
    }

    /// Runs `call`, in which the library loads a model. What it leaves allocated is evicted and woken with the scope.
    /// See [`run`](Self::run).
    pub fn load<T>(&self, ctx: &Context, call: impl FnOnce() -> Result<T>) -> Result<T> {
        self.enter(ctx, Purpose::Load { expected_bytes: 0 }, &[], call).and_then(RunReport::explain)
    }

    /// Runs `call`, in which the library may allocate, once the earlier work on the declared buffers has finished. The
    /// scope is on the device meanwhile. If `call` succeeds, the library's own work must have finished.
    ///
    /// An allocation that runs short evicts idle scopes, or is refused. If `call` then fails, the refusal is the error.
    pub fn run<T>(
        &self,
        ctx: &Context,
        reads: &[&Buffer],
        writes: &[&Buffer],
        call: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let uses: Vec<Use> =
            reads.iter().map(|it| it.read()).chain(writes.iter().map(|it| it.write())).collect();
        self.enter(ctx, Purpose::Run, &uses, call).and_then(RunReport::explain)
    }

    /// Fails only if `call` has not run, or the device has failed.
    pub(crate) fn enter<T>(
        &self,
        ctx: &Context,
        purpose: Purpose,
        uses: &[Use<'_>],
        call: impl FnOnce() -> Result<T>,
    ) -> Result<(Result<T>, RunReport)> {
        let Inner { heap, region, .. } = &*self.0;
        ensure!(
            Arc::ptr_eq(ctx.device().heap(), heap),
            InvalidArgument,
            "the allocator is for device {} of its runtime, and this context is not",
            heap.index
        );
        let (mut call, mut ended) = (Some(call), None);
        ctx.call(|work| {
            let _pins = Region::pin_all(region.iter())?;
            work.lend(uses, |stream| {
                if !uses.is_empty() {
                    heap.driver().synchronize_stream(stream)?;
                }
                heap.driver().with_context(heap.index, &mut || {
                    ended = call.take().map(|call| self.0.during_run(purpose, call));
                })
            })
        })?;
        ended.expect("a call that succeeded ran its block")
    }

    /// The most that a run can reserve.
    pub(crate) fn most_for_a_run(&self) -> u64 {
        self.0.heap.most_for_a_run(self.0.region.as_ref())
    }

    /// During a run on a partition: a stream that the library must use, since its own would run on the whole card.
    /// `None` on any other device.
    pub(crate) fn partition_stream(&self) -> Result<Option<u64>> {
        let (heap, mut state) = (&self.0.heap, self.0.state.lock());
        if heap.info().is_partition && state.stream.is_none() {
            state.stream = Some(heap.create_stream(StreamPriority::default())?);
        }
        Ok(state.stream.as_ref().map(|stream| stream.raw().handle))
    }

    /// Runs the library's teardown when the driver may be called. On the host back end a destructor may read its
    /// blocks, so there the scope is woken first.
    pub(crate) fn tear_down(&self, teardown: &mut dyn FnMut()) -> Result<()> {
        let Inner { heap, region, .. } = &*self.0;
        heap.with_retry(|| {
            let _pass = heap.shared.gate.enter(heap.index, Touch::Driver)?;
            let _pins = Region::pin_all(region.iter().filter(|_| self.0.is_on_host()))?;
            teardown();
            Ok(())
        })
    }
}

impl Inner {
    fn is_on_host(&self) -> bool {
        self.heap.driver().backend() == Backend::Host
    }
}

impl Drop for ScopeAllocator {
    fn drop(&mut self) {
        let Inner { id, heap, state, .. } = &*self.0;
        ffi::unregister(*id);
        let State { blocks, stream, .. } = std::mem::take(&mut *state.lock());
        drop(blocks);
        stream.into_iter().for_each(|stream| heap.streams.retire(stream));
        heap.shared.requests.room_may_have_grown();
    }
}

impl fmt::Debug for ScopeAllocator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ScopeAllocator(device {}, {} bytes)", self.0.heap.index, self.0.scope_bytes.load(SeqCst))
    }
}

impl RunReport {
    fn explain<T>((outcome, report): (Result<T>, RunReport)) -> Result<T> {
        let cause = |error: Error| report.refusal.map_or(error, |refusal| refusal.error);
        outcome.map_err(cause).map_err(|error| Error::new(error.kind(), error.to_string()))
    }
}
