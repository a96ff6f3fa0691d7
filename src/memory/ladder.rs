//! What happens when memory runs out. The policy lives here, apart from the allocator, and runs with no lock
//! or pass held.
//!
//! The heap has already drained pending frees and given up empty pieces when it reports a shortage. Then:
//! wait for memory that a checkpoint borrowed; have the embedder collect garbage and call the application;
//! and only then fail. An embedded caller climbs the embedder's rungs itself, on its own thread.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use super::Heap;
use crate::error::{Detail, ErrorKind, Result};
use crate::gate::{Caller, would_block};

/// Device memory that a checkpoint has borrowed and will give back without anyone's help.
pub(crate) struct Loan {
    heap: Arc<Heap>,
    bytes: u64,
}

impl Drop for Loan {
    fn drop(&mut self) {
        self.heap.lent.fetch_sub(self.bytes, SeqCst);
        self.heap.shared.loans.fetch_sub(1, SeqCst);
        self.heap.shared.repaid.fetch_add(1, SeqCst);
        self.heap.shared.gate.embedder().gate_changed();
    }
}

impl Heap {
    /// Notes that `bytes` are about to be mapped outside the arenas. They count against the limit, and an
    /// allocation that runs short waits for the loan to be dropped.
    pub fn lend(self: &Arc<Self>, bytes: u64) -> Loan {
        self.shared.loans.fetch_add(1, SeqCst);
        self.lent.fetch_add(bytes, SeqCst);
        Loan { heap: self.clone(), bytes }
    }

    /// Runs `attempt` until it stops running short or nothing more can be freed. It must change nothing
    /// before it has its memory.
    #[inline]
    pub fn with_retry<T>(&self, mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
        let shared = &self.shared;
        let mut step = 0;
        loop {
            let repaid = shared.repaid.load(SeqCst);
            let error = match attempt() {
                Err(error) if error.kind() == ErrorKind::OutOfMemory => error,
                outcome => return outcome,
            };
            let Detail::Shortage { device, bytes } = error.detail() else { return Err(error) };
            let caller = Caller::current();
            // Partitions share a card, so a loan on any device may be what is in the way.
            if shared.loans.load(SeqCst) > 0 {
                if caller.embedded {
                    return Err(would_block());
                }
                std::thread::sleep(Duration::from_millis(1));
            } else if shared.repaid.load(SeqCst) != repaid {
                continue;
            } else if caller.embedded {
                return Err(error);
            } else {
                step = shared.gate.embedder().relieve(device, bytes, step).ok_or(error)?;
            }
        }
    }
}
