//! Saving, parking and bringing back a scope's state.
//!
//! Checkpoints are taken and restored through a [`Scope`](crate::Scope). The functions here work on a
//! checkpoint directory alone, with no device and no runtime.

mod admission;
mod engine;
mod export;
mod filling;
mod history;
mod idle;
mod layout;
mod load;
mod loader;
mod locks;
mod options;
mod overlap;
mod quiesce;
mod restore;
mod results;
mod save;
mod schedule;
mod snapshot;
mod states;
mod stats;
mod suspend;
mod termination;
mod timetable;

pub use crate::store::Progress;
#[cfg(all(feature = "testing", feature = "object-stores"))]
#[doc(hidden)]
pub use crate::store::bucket::client::configure_bucket;

#[cfg(feature = "testing")]
#[doc(hidden)]
pub use crate::store::description::inspect;

#[cfg(feature = "testing")]
#[doc(hidden)]
pub use crate::store::fs::faults;
pub use crate::store::inspect::{Generation, generations, keep};
pub use crate::store::verify::{Damage, Verification, VerifyOptions, verify, verify_with};
pub(crate) use engine::Engine;
#[cfg(feature = "grpc")]
pub(crate) use options::Requester;
pub use options::{CheckpointOptions, LoadOptions, RestoreOptions, SuspendLevel, SuspendOptions};
pub use results::{CheckpointResult, PendingCheckpoint, RestoreResult, SnapshotTier};
pub use schedule::PeriodicCheckpoints;
pub use states::Checkpointable;
pub use stats::CheckpointStats;
pub use termination::ArmedCheckpoint;
