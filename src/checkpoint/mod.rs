//! Saving, parking and bringing back a scope's state.
//!
//! Checkpoints are taken and restored through a [`Scope`](crate::Scope). The functions here work on a
//! checkpoint directory alone, with no device and no runtime.

mod copier;
mod engine;
mod export;
mod history;
mod layout;
mod loader;
mod locks;
mod options;
mod parallel;
mod parked;
mod restore;
mod results;
mod save;
mod schedule;
mod snapshot;
mod states;
mod stats;
mod store;
mod suspend;
mod temp;
mod termination;

pub(crate) use engine::Engine;
pub use options::{CheckpointOptions, RestoreOptions, SuspendLevel, SuspendOptions, VerifyOptions};
pub use results::{CheckpointResult, PendingCheckpoint, Progress, RestoreResult, SnapshotTier};
pub use schedule::PeriodicCheckpoints;
pub use states::Checkpointable;
pub use stats::CheckpointStats;
#[cfg(feature = "cli")]
pub(crate) use store::description;
#[cfg(feature = "testing")]
#[doc(hidden)]
pub use store::description::inspect;
#[cfg(feature = "grpc")]
pub(crate) use store::directory::MANIFEST;
pub(crate) use store::directory::nothing_committed;
#[cfg(feature = "testing")]
#[doc(hidden)]
pub use store::fs::faults;
pub use store::inspect::{Generation, generations, keep};
pub use store::verify::{Damage, Verification, verify, verify_with};
pub use termination::ArmedCheckpoint;
