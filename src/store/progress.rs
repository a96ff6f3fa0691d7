//! What a long transfer tells its listener.

use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::error::Error;

/// How far a transfer has got.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Progress {
    /// The bytes moved so far.
    pub done_bytes: u64,
    /// The bytes to move. Linked shards are left out, and what is read twice counts twice.
    pub total_bytes: u64,
}

impl Progress {
    /// A listener that fails does not fail the transfer.
    pub(crate) fn tell(self, listener: &dyn Fn(Progress)) {
        if let Err(panic) = catch_unwind(AssertUnwindSafe(|| listener(self))) {
            log::warn!("a progress listener failed: {}", Error::from_panic(&*panic));
        }
    }
}
