//! One run's blocks, from its beginning to its end. See the note in [`super`].

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::thread::ThreadId;

use super::block::{Block, HostBytes};
use super::overdraft::BlockOwner;
use super::{Inner, State};
use crate::backend::CAPTURES;
use crate::error::{Bytes, Error, ErrorKind, Result};
use crate::memory::{RawBlock, block_size};

thread_local! {
    static THREAD: ThreadId = std::thread::current().id();
}

#[derive(Clone, Copy)]
pub(crate) enum Purpose {
    Load { expected_bytes: u64 },
    Run,
}

pub(super) struct Run {
    /// Its place among the runs that have begun on the device.
    id: u64,
    thread: ThreadId,
    pub purpose: Purpose,
    /// Whether another run on the device was under way when it began.
    began_crowded: bool,
    /// What its thread has freed, by size.
    spares: BTreeMap<u64, Vec<Block>>,
    /// Other freed blocks that its work may be using.
    held: Vec<BlockOwner>,
    requests: u64,
    /// The bytes that it has taken from the heap.
    taken: u64,
    pub report: RunReport,
}

/// How a run went.
#[derive(Default)]
pub(crate) struct RunReport {
    pub peak_bytes: u64,
    pub refusal: Option<RunRefusal>,
}

pub(crate) struct RunRefusal {
    pub error: Error,
    /// What the run would have had, with the block that was refused.
    pub needed_bytes: u64,
    /// The room that there will be once other runs, loans and evictable regions are out of the way, or 0 if none was in
    /// the way.
    pub awaitable_bytes: u64,
}

/// An allocation, as its run knows it.
#[derive(Clone, Copy)]
struct BlockRequest {
    run: u64,
    purpose: Purpose,
    by_own_thread: bool,
    bytes: u64,
}

#[cfg(feature = "testing")]
static REFUSED_FROM: std::sync::atomic::AtomicU64 = std::sync::atomic::AtomicU64::new(0);

/// Has every run in the process refused from its nth allocation on, counting from 1. 0 ends that.
#[cfg(feature = "testing")]
pub fn refuse_from(nth: u64) {
    REFUSED_FROM.store(nth, SeqCst);
}

impl State {
    fn run(&mut self, id: u64) -> Option<&mut Run> {
        self.runs.iter_mut().find(|run| run.id == id)
    }

    /// A worker thread's request counts towards a run that may not be its own, and so may have ended.
    fn run_or_oldest(&mut self, id: u64) -> Option<&mut Run> {
        let at = self.runs.iter().position(|run| run.id == id);
        self.runs.get_mut(at.unwrap_or(0))
    }

    pub(super) fn own_run(&mut self) -> Option<&mut Run> {
        let thread = THREAD.with(|it| *it);
        self.runs.iter_mut().rfind(|run| run.thread == thread)
    }
}

impl Run {
    /// A run takes a freed block of up to twice the size. A load takes only an exact fit, since it keeps its blocks for
    /// as long as the model lives.
    fn take_spare(&mut self, bytes: u64) -> Option<Block> {
        let most = if matches!(self.purpose, Purpose::Run) { bytes.saturating_mul(2) } else { bytes };
        self.spares.range_mut(bytes..=most).find_map(|(_, same_size)| same_size.pop())
    }
}

impl Inner {
    pub(super) fn during_run<T>(
        &self,
        purpose: Purpose,
        call: impl FnOnce() -> Result<T>,
    ) -> Result<(Result<T>, RunReport)> {
        let figures = &self.heap.runs;
        let (ended, id) = (figures.ended.load(SeqCst), figures.begun.fetch_add(1, SeqCst));
        self.state.lock().runs.push(Run {
            id,
            thread: THREAD.with(|it| *it),
            purpose,
            began_crowded: ended != id,
            spares: BTreeMap::new(),
            held: Vec::new(),
            requests: 0,
            taken: 0,
            report: RunReport::default(),
        });
        // A library that opens a model may synchronize the whole device, which would break a graph that is being
        // captured.
        let no_capture = if let Purpose::Load { .. } = purpose { Some(CAPTURES.read()) } else { None };
        let outcome = catch_unwind(AssertUnwindSafe(call));
        drop(no_capture);
        // A library that fails halfway may leave work running.
        let drained = if matches!(outcome, Ok(Ok(_))) { Ok(()) } else { self.drain() };
        let report = self.end_run(id);
        let outcome = outcome.unwrap_or_else(|panic| resume_unwind(panic));
        drained.map(|()| (outcome, report))
    }

    fn drain(&self) -> Result<()> {
        self.heap.driver().synchronize_device(self.heap.index)
    }

    fn end_run(&self, id: u64) -> RunReport {
        let mut state = self.state.lock();
        let at = state.runs.iter().position(|run| run.id == id).expect("a run is listed until it ends");
        let Run { spares, held, taken, report, .. } = state.runs.remove(at);
        if self.is_on_host() {
            let results = state.blocks.extract_if(|_, block| block.run == id && block.host.is_some());
            results.filter_map(|(_, block)| block.host).for_each(|host| _ = host.detach());
        }
        drop(state);
        drop((spares, held));
        self.heap.runs.bytes.fetch_sub(taken, SeqCst);
        self.heap.runs.ended.fetch_add(1, SeqCst);
        self.heap.shared.requests.room_may_have_grown();
        report
    }

    /// `None` is a refusal. A thread that has no run is one of the library's workers, or is calling outside a run.
    pub(super) fn allocate(&self, bytes: u64) -> Option<u64> {
        // No device has that much, and rounding it up must not overflow.
        let bytes = block_size(bytes.min(1 << 62));
        let mut state = self.state.lock();
        let by_own_thread = state.own_run().is_some();
        let run = if by_own_thread { state.own_run()? } else { state.runs.first_mut()? };
        let request = BlockRequest { run: run.id, purpose: run.purpose, by_own_thread, bytes };
        run.requests += 1;
        #[cfg(feature = "testing")]
        if (1..=run.requests).contains(&REFUSED_FROM.load(SeqCst)) {
            drop(state);
            return self.refuse(request, self.heap.no_room(bytes));
        }
        let is_first = run.requests == 1;
        if by_own_thread && let Some(block) = run.take_spare(bytes) {
            let address = block.address();
            state.blocks.insert(address, block);
            return Some(address);
        }
        drop(state);
        match self.take(request, is_first) {
            Ok(mut block) => {
                let (address, mut state) = (block.address(), self.state.lock());
                let run = state.run_or_oldest(request.run)?;
                block.run = run.id;
                run.taken += bytes;
                run.report.peak_bytes = run.report.peak_bytes.max(run.taken);
                self.heap.runs.bytes.fetch_add(bytes, SeqCst);
                state.blocks.insert(address, block);
                Some(address)
            }
            // A library's worker threads may have nobody to catch a refusal.
            Err(_) if !by_own_thread && self.is_on_host() => {
                HostBytes::new(bytes).ok().map(HostBytes::detach)
            }
            Err(error) => self.refuse(request, error),
        }
    }

    fn take(&self, request: BlockRequest, is_first: bool) -> Result<Block> {
        let BlockRequest { run, purpose, by_own_thread, bytes } = request;
        let region = self.region.as_ref().filter(|_| matches!(purpose, Purpose::Load { .. }));
        if let (Some(region), Purpose::Load { expected_bytes: expected @ 1.. }, true) =
            (region, purpose, is_first)
        {
            self.heap.map_ahead(region.id, expected)?;
        }
        let attempt = || RawBlock::take(&self.heap, bytes, region, &self.scope_bytes);
        let mut raw = if by_own_thread { self.heap.with_native_retry(attempt) } else { attempt() };
        let is_short = raw.as_ref().is_err_and(|error| error.kind() == ErrorKind::OutOfMemory);
        if by_own_thread && is_short && self.drop_spares(run)? {
            raw = self.heap.with_native_retry(attempt);
        }
        let is_scratch_on_host = raw.is_ok() && matches!(purpose, Purpose::Run) && self.is_on_host();
        let host = is_scratch_on_host.then(|| HostBytes::new(bytes)).transpose()?;
        Ok(Block { raw: raw?, host, run, by_own_thread })
    }

    /// Gives a run's spares to the heap, where they can make a block of any size. Returns whether it had any.
    fn drop_spares(&self, run: u64) -> Result<bool> {
        let spares =
            self.state.lock().run(run).map(|run| std::mem::take(&mut run.spares)).unwrap_or_default();
        let bytes: u64 = spares.values().flatten().map(Block::bytes).sum();
        if bytes > 0 {
            self.drain()?;
            self.state.lock().run(run).into_iter().for_each(|run| run.taken -= bytes);
            self.heap.runs.bytes.fetch_sub(bytes, SeqCst);
        }
        Ok(bytes > 0)
    }

    #[cold]
    fn refuse(&self, request: BlockRequest, error: Error) -> Option<u64> {
        let (now, later) = self.heap.room_now_and_later(self.region.as_ref()).unwrap_or_default();
        let (figures, mut state) = (&self.heap.runs, self.state.lock());
        let run = state.run_or_oldest(request.run)?;
        let is_crowded = run.began_crowded || figures.begun.load(SeqCst) != run.id + 1 || later > 0;
        let awaitable_bytes = if is_crowded { now + later + figures.bytes.load(SeqCst) } else { 0 };
        let error = error
            .during(format_args!("a library's call was refused memory, with {} taken", Bytes(run.taken)));
        run.report.refusal =
            Some(RunRefusal { error, needed_bytes: run.taken + request.bytes, awaitable_bytes });
        None
    }

    /// Returns false if the library has no such block from this allocator.
    pub(super) fn free(&self, address: u64) -> bool {
        let mut state = self.state.lock();
        let memory = match state.blocks.remove(&address) {
            Some(block) => match state.own_run().filter(|run| block.by_own_thread && block.run == run.id) {
                Some(run) => {
                    run.spares.entry(block.bytes()).or_default().push(block);
                    return true;
                }
                None => Some(Arc::new(block) as BlockOwner),
            },
            None => state.overdrafts.remove(&address),
        };
        let Some(memory) = memory else { return false };
        state.runs.iter_mut().for_each(|run| run.held.push(memory.clone()));
        true
    }
}
