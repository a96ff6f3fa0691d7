//! Measures what is done on a context: its time on the device, and the memory that it uses.
//!
//! The clock starts with the first call, so work that never reaches the device costs no driver call.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::DeviceContext;
use crate::backend::Span;
use crate::error::Result;
use crate::gate::Touch;
use crate::stream::{Event, Stream, nap};

#[derive(Default)]
pub(super) struct Profiler {
    armed: AtomicBool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    start: Option<Event>,
    /// The ranges that calls have used: the furthest end for each start.
    used: BTreeMap<u64, u64>,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Reading {
    pub device_time: Duration,
    pub memory_bytes: u64,
}

impl Profiler {
    #[inline]
    pub fn start(&self, stream: &Arc<Stream>) -> Result<()> {
        if self.armed.load(SeqCst) {
            let mut state = self.state.lock();
            if state.start.is_none() {
                state.start = Some(stream.timed_event()?);
            }
        }
        Ok(())
    }

    #[inline]
    pub fn note(&self, span: Span) {
        if self.armed.load(SeqCst) {
            let mut state = self.state.lock();
            let end = state.used.entry(span.address).or_default();
            *end = span.end().max(*end);
        }
    }
}

impl DeviceContext {
    /// Starts measuring, for the one who holds this context.
    pub fn start_profile(&self) {
        *self.profiler.state.lock() = State::default();
        self.profiler.armed.store(true, SeqCst);
    }

    /// Stops measuring, and waits for the work that was measured.
    pub fn finish_profile(&self) -> Result<Reading> {
        self.profiler.armed.store(false, SeqCst);
        let State { start, used } = std::mem::take(&mut *self.profiler.state.lock());
        let (Some(start), [Some(compute), copy]) = (start, self.streams.lock().clone()) else {
            return Ok(Reading::default());
        };
        let (memory_bytes, _) = used.into_iter().fold((0, 0), |(bytes, covered), (from, to)| {
            (bytes + to.saturating_sub(from.max(covered)), to.max(covered))
        });
        let heap = self.device().heap();
        let enter = || heap.shared.gate.enter(heap.index, Touch::Driver);
        let end = enter().and_then(|_pass| {
            copy.iter().try_for_each(|copy| compute.wait_for(&copy.mark()))?;
            compute.timed_event()
        })?;
        let began = Instant::now();
        loop {
            let pass = enter()?;
            if end.poll()? {
                return Ok(Reading { device_time: end.since(&start)?, memory_bytes });
            }
            drop(pass);
            nap(began.elapsed());
        }
    }
}
