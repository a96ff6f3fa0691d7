//! The one trait between ctxpool and a device, and the choice of its implementation.

pub(crate) mod cgroup;
#[allow(unsafe_code)]
mod cuda;
mod fingerprint;
#[allow(unsafe_code)]
mod host;
mod maths;
mod poison;
#[cfg(test)]
#[allow(unsafe_code)]
mod tests;
mod types;

#[cfg(feature = "cli")]
pub(crate) use cuda::{find_cuda_home, nvrtc_version};
pub(crate) use fingerprint::HostFingerprint;
pub use maths::Activation;
pub(crate) use maths::*;
pub(crate) use poison::Poison;
pub(crate) use types::*;
pub use types::{Backend, StreamPriority};

use std::sync::Arc;

use crate::error::{Result, ensure};

/// Chooses a back end and selects its devices. Opens none of them.
pub(crate) fn open(selection: &Selection) -> Result<Arc<dyn Driver>> {
    if selection.backend != Backend::Host {
        match cuda::find(selection)? {
            cuda::Found::Driver(driver) => return Ok(driver),
            cuda::Found::Nothing(why) => {
                ensure!(
                    selection.backend == Backend::Auto,
                    Unsupported,
                    "the CUDA back end was asked for, but {why}. Choose AUTO or HOST to run without a GPU"
                );
                log::info!("using the host back end, because {why}");
            }
        }
    }
    Ok(Arc::new(host::Host::new(selection)?))
}

/// Everything that ctxpool asks of a device.
///
/// # Contract
///
/// - Devices are numbered from 0 over the selected ones. A call that names a device, or a stream or event
///   of one, needs that device to be open, unless it says otherwise.
/// - Any thread may make any call, and finds its own CUDA context as it was afterwards.
/// - Addresses are unified: one number names device memory or pinned host memory. The `memory` module
///   vouches that every range it passes is mapped, and stays so until the work on it has finished.
/// - Only the copies take pinned memory. Every other range is device memory, since not every card's kernels can
///   use a host address.
/// - Calls that take a stream enqueue and return. Slices and descriptions are consumed before they return.
/// - A sticky error is recorded in [`Driver::poison`] before it is returned. From then on fallible calls on
///   that card fail with it, and the others do no harm.
/// - Running out of device memory, inside a library too, is `ErrorKind::OutOfMemory`.
pub(crate) trait Driver: Compute + Send + Sync + 'static {
    /// `Cuda` or `Host`.
    fn backend(&self) -> Backend;
    /// The selected devices. Opens none.
    fn devices(&self) -> &[DeviceInfo];
    /// The versions of the NVIDIA software that this process can load. Opens no device. The first call
    /// loads the libraries, which can take a second; later ones only read what it found.
    fn versions(&self) -> &'static Versions {
        cuda::versions(&[])
    }
    /// Which devices have failed for good.
    fn poison(&self) -> &Poison;
    /// Opens a device. Does nothing if it is open.
    fn open(&self, device: usize) -> Result<()>;
    /// Destroys a device's library handles and lets go of it. Its streams and memory are already gone.
    fn close(&self, device: usize);
    /// Destroys all but one of each kind of idle library handle.
    fn trim_handles(&self, _device: usize) -> Result<()> {
        Ok(())
    }
    /// The memory that could be mapped now.
    fn free_memory(&self, device: usize) -> Result<u64>;
    /// Waits for all work on the device, that of other libraries too.
    fn synchronize_device(&self, device: usize) -> Result<()>;

    /// Reserves addresses, at `hint` if that is not 0 and is free. Both are multiples of [`GRANULE`].
    fn reserve(&self, device: usize, hint: u64, bytes: u64) -> Result<u64>;
    /// Gives up a whole reservation, of which nothing is mapped.
    fn unreserve(&self, device: usize, range: Span);
    /// Backs whole granules of a reservation with memory, whose content is undefined.
    fn map(&self, device: usize, range: Span) -> Result<()>;
    /// Frees exactly what one `map` call backed. No work on it is in flight.
    fn unmap(&self, device: usize, range: Span) -> Result<()>;
    /// Moves what one `map` call backed to the address `to`, with its content undefined. No work on it is
    /// in flight. After a failure nothing is mapped at `to`, and `from` may be mapped or not.
    fn remap(&self, device: usize, from: Span, to: u64) -> Result<()> {
        self.unmap(device, from).and_then(|()| self.map(device, Span { address: to, ..from }))
    }
    /// Page-locks whole pages of host memory for every device. `device` is any open one.
    fn pin(&self, device: usize, range: Span) -> Result<()>;
    /// Undoes one `pin` call.
    fn unpin(&self, device: usize, range: Span);

    /// Whether `from` could reach the memory of `to`. Opens neither. Devices of one card always can.
    fn can_access_peer(&self, from: usize, to: usize) -> Result<bool>;
    /// Grants or revokes the access of `from` to exactly what one `map` call backed on `to`.
    fn set_peer_access(&self, from: usize, to: usize, range: Span, enabled: bool) -> Result<()>;
    /// Whether some library has let the CUDA context of `from` reach what `cuMemAlloc` gives on `to`.
    /// Changes no access, and needs neither device to be open.
    fn context_peer_access(&self, from: usize, to: usize) -> Result<bool>;

    /// Makes a stream that does not synchronise with CUDA's default stream.
    fn create_stream(&self, device: usize, priority: StreamPriority) -> Result<RawStream>;
    /// Destroys a stream that is idle, or whose device is poisoned.
    fn destroy_stream(&self, stream: RawStream);
    /// Waits for everything enqueued so far.
    fn synchronize_stream(&self, stream: RawStream) -> Result<()>;
    /// Whether everything enqueued so far has finished.
    fn is_idle(&self, stream: RawStream) -> Result<bool>;
    /// Makes an event. Only a `timed` one works with `elapsed`.
    fn create_event(&self, device: usize, timed: bool) -> Result<RawEvent>;
    /// Destroys an event. Waits that are already enqueued still hold.
    fn destroy_event(&self, event: RawEvent);
    /// Makes the event stand for the work now on the stream, which is on the event's device.
    fn record(&self, event: RawEvent, stream: RawStream) -> Result<()>;
    /// Orders the stream's later work after what the event, of any device, stands for now.
    fn wait(&self, stream: RawStream, event: RawEvent) -> Result<()>;
    /// Whether the event's work has finished. One that was never recorded has.
    fn is_done(&self, event: RawEvent) -> Result<bool>;
    /// Waits for the event's work.
    fn synchronize_event(&self, event: RawEvent) -> Result<()>;
    /// The device time between two finished, timed events.
    fn elapsed(&self, start: RawEvent, end: RawEvent) -> Result<std::time::Duration>;

    /// Copies between ranges that do not overlap, each pinned or reachable from the stream's device.
    fn copy(&self, stream: RawStream, copy: Transfer) -> Result<()>;
    /// Copies `rows` runs of `first.bytes`, stepping by a pitch in bytes on each side.
    fn copy_rows(
        &self,
        stream: RawStream,
        first: Transfer,
        rows: u64,
        from_pitch: u64,
        to_pitch: u64,
    ) -> Result<()>;
    /// Does many small copies, of any alignment, for about the price of one.
    fn copy_many(&self, stream: RawStream, copies: &[Transfer]) -> Result<()>;
    /// Fills device memory with zeros.
    fn zero(&self, stream: RawStream, range: Span) -> Result<()>;
    /// Fingerprints each group of ranges as the stream's earlier work leaves them, and waits for the answer.
    ///
    /// Every range starts on a multiple of 16. The answer depends on the bytes, their order and the ranges'
    /// lengths, never on their addresses or on the back end.
    fn fingerprint(&self, stream: RawStream, groups: &[&[Span]]) -> Result<Vec<u128>>;

    /// Runs `block` with the device's CUDA context current on this thread.
    fn with_context(&self, device: usize, block: &mut dyn FnMut()) -> Result<()>;

    /// Says why `release_process` cannot work here, if so. Changes nothing and opens no device.
    fn check_release_process(&self) -> Result<()>;
    /// Has the driver move all of this process's GPU state to host memory. Until `reclaim_process`
    /// succeeds, the only calls allowed are those that need no open device.
    fn release_process(&self) -> Result<()>;
    /// Undoes `release_process`. If a GPU lacks room for that state plus `extra[device]` bytes, fails with
    /// `OutOfMemory` before it asks the driver, and can be tried again.
    fn reclaim_process(&self, extra: &[u64]) -> Result<()>;
}
