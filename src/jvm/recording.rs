//! `NativeRecording`: recorders and recordings. Their products and launches go through [`super::compute`].

use std::collections::HashMap;
use std::sync::Arc;

use super::buffer::BUFFERS;
use super::convert::{Shape, device_index};
use super::handles::{Table, input_by_handle};
use super::pool::context;
use super::runtime::Hosted;
use crate::compute::{Recorder, Recording};
use crate::dtype::DType;
use crate::error::Result;
use crate::memory::Buffer;

struct Recorded {
    recording: Recording,
    /// Its buffers by the handles that they had, which still serve in bindings after a close.
    buffers: HashMap<i64, Buffer>,
}

pub(super) static RECORDERS: Table<Arc<Recorder>> = Table::new("the recorder");
static RECORDINGS: Table<Arc<Recorded>> = Table::new("the recording");

input_by_handle!(Arc<Recorder>, RECORDERS);
input_by_handle!(Arc<Recorded>, RECORDINGS);

natives! { NativeRecording;
    plain fn begin(hosted: Arc<Hosted>, device: i32) -> u64 {
        Ok(RECORDERS.insert(Arc::new(Recorder::new(hosted.runtime.device(device_index(device)?)?.clone()))))
    }

    gated fn copy(recorder: Arc<Recorder>, from: Buffer, to: Buffer) {
        recorder.copy(&from, &to)
    }

    gated fn zero(recorder: Arc<Recorder>, buffer: Buffer) {
        recorder.zero(&buffer)
    }

    gated fn temporary(recorder: Arc<Recorder>, dtype: DType, shape: Shape) -> u64 {
        Ok(BUFFERS.insert(recorder.temporary(dtype, &shape.0)?))
    }

    /// Gives up the recorder.
    plain fn finish(handle: u64, used: Vec<i64>) -> u64 {
        let recording = RECORDERS.get(handle)?.finish()?;
        RECORDERS.remove(handle);
        let buffers = used.into_iter().filter_map(|it| Some((it, BUFFERS.get(it as u64).ok()?))).collect();
        Ok(RECORDINGS.insert(Arc::new(Recorded { recording, buffers })))
    }

    /// `bindings` are pairs of a recorded buffer and the one that takes its place.
    gated fn run(pool: u64, token: u64, recorded: Arc<Recorded>, bindings: Vec<i64>) {
        let find = |handle: &i64| BUFFERS.get(*handle as u64).or_else(|closed| recorded.buffers.get(handle).cloned().ok_or(closed));
        let buffers = bindings.iter().map(find).collect::<Result<Vec<_>>>()?;
        let pairs: Vec<_> = buffers.as_chunks().0.iter().map(|[recorded, given]| (recorded, given)).collect();
        context(pool, token)?.run_with(&recorded.recording, &pairs)
    }

    plain fn forget(handle: u64) {
        RECORDINGS.remove(handle);
        Ok(())
    }
}
