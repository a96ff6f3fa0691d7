//! Capturing work as a graph, on a stream that nobody else can record an event on.

use std::cell::Cell;
use std::ptr::null_mut;

use parking_lot::Mutex;

use super::Cuda;
use super::api::sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
use crate::backend::{CAPTURES, Driver, Enqueue, RawGraph, RawStream, StreamPriority};
use crate::error::Result;

thread_local! {
    static IS_CAPTURING: Cell<bool> = const { Cell::new(false) };
}

/// A pooled handle's workspace must not get into a graph, nor a wait for its last stream.
pub(super) fn is_capturing() -> bool {
    IS_CAPTURING.get()
}

/// Ends the capture's hold on the thread, and its stream, even after a panic.
struct Capture<'a>(&'a Cuda, RawStream);

impl Drop for Capture<'_> {
    fn drop(&mut self) {
        IS_CAPTURING.set(false);
        self.0.destroy_stream(self.1);
    }
}

pub(super) fn capture(cuda: &Cuda, device: usize, enqueue: Enqueue<'_>) -> Result<Option<RawGraph>> {
    // Waiting is quicker than launching call by call meanwhile, since those launches starve the capture of the driver.
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    let _turn = ONE_AT_A_TIME.lock();
    let Some(_alone) = CAPTURES.try_write() else { return Ok(None) };
    let (cu, capture) =
        (cuda.bind(device)?, Capture(cuda, cuda.create_stream(device, StreamPriority::Normal)?));
    let (stream, mut graph, mut runnable) = (capture.1.cu(), null_mut(), null_mut());
    IS_CAPTURING.set(true);
    // SAFETY: the stream and the graph are this call's own. The relaxed mode forbids other threads nothing.
    unsafe {
        cu.check(cu.cuStreamBeginCapture_v2(stream, CU_STREAM_CAPTURE_MODE_RELAXED))?;
        let (enqueued, ended) = (enqueue(capture.1), cu.check(cu.cuStreamEndCapture(stream, &mut graph)));
        let made = enqueued
            .and(ended)
            .and_then(|()| cu.check(cu.cuGraphInstantiateWithFlags(&mut runnable, graph, 0)));
        if !graph.is_null() {
            let _ = cu.cuGraphDestroy(graph);
        }
        made.map(|()| Some(RawGraph(runnable as u64)))
    }
}
