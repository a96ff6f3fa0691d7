//! Refusing a library that does not survive an exception.
//!
//! ONNX Runtime's CUDA convolutions note an input's shape, allocate their output, and only then plan for that shape. An
//! exception between the two leaves a session that uses the wrong plan, or none. Such a library is instead *overdrawn*:
//! it gets its block from outside the limit, and is told to stop after the operator that it is in.

use std::any::Any;
use std::sync::Arc;

use super::block::HostBytes;
use super::{Inner, Purpose};
use crate::memory::RawBlock;

/// Whatever owns a block's memory.
pub(super) type BlockOwner = Arc<dyn Any + Send + Sync>;

pub(crate) enum Allotment {
    Given(u64),
    /// The run has been refused, and has to stop and fail as soon as it can.
    Overdrawn(u64),
    /// The library gets an exception. Either this is a load, whose half-made session is thrown away, or no memory can
    /// be had anywhere.
    Refused,
}

impl Inner {
    pub(super) fn allocate_or_overdraw(&self, bytes: u64) -> Allotment {
        let own = self.state.lock().own_run().map(|run| (run.purpose, run.report.refusal.is_some()));
        let was_refused = matches!(own, Some((Purpose::Run, true)));
        if !was_refused && let Some(address) = self.allocate(bytes) {
            return Allotment::Given(address);
        }
        // A block that can never fit may throw safely: that shape fails every time, so its missing plan is never used.
        let may_overdraw = matches!(own, Some((Purpose::Run, _))) && bytes <= self.heap.capacity();
        if may_overdraw && let Some(address) = self.overdraw(bytes) {
            return Allotment::Overdrawn(address);
        }
        Allotment::Refused
    }

    /// From the device if the card and `mappedLimit` allow, or else from host memory that the device can reach.
    fn overdraw(&self, bytes: u64) -> Option<u64> {
        if self.is_on_host() {
            return HostBytes::new(bytes).ok().map(HostBytes::detach);
        }
        let (span, memory): (_, BlockOwner) = match RawBlock::take_uncounted(&self.heap, bytes) {
            Ok(block) => (block.span(), Arc::new(block)),
            Err(_) => {
                let pinned = self.heap.shared.host.allocate_staging(self.heap.index, bytes).ok()?;
                (pinned.span(), Arc::new(pinned))
            }
        };
        self.state.lock().overdrafts.insert(span.address, memory);
        Some(span.address)
    }
}
