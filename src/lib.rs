//! Pooled CUDA contexts, shared library handles and GPU checkpoints.
//!
//! Start from a [`Runtime`]. Its [`Device`]s allocate [`Buffer`]s, its [`Pool`]s lend the [`Context`]s that work on
//! them, and each [`Scope`] of it is checkpointed and restored on its own. With no GPU, all of it runs on the CPU.

#![deny(unsafe_code)]
// Some hooks serve the JVM alone. The linters run with every feature, and so still find dead code.
#![cfg_attr(not(feature = "jvm"), allow(dead_code))]

mod dtype;
mod error;
mod parallel;
mod prefix;
mod sync;

// Each module imports only from those listed before it. The blank lines keep rustfmt from sorting them.
mod backend;

mod gate;

mod stream;

mod memory;

mod context;

mod compute;

mod store;

mod residency;

mod pool;

mod allocator;

pub mod checkpoint;

mod coordinator;

mod runtime;

#[cfg(feature = "grpc")]
mod control;

#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod command;

#[cfg(feature = "jvm")]
#[allow(unsafe_code)]
mod jvm;

#[cfg(feature = "testing")]
#[doc(hidden)]
pub mod testing;

pub use allocator::{AllocatorFunctions, ScopeAllocator};
pub use backend::{Activation, Backend, StreamPriority};
pub use compute::{Blas, GemmOptions, Interop, Kernel, KernelSource, Launch, Recorder, Recording, Solver};
#[cfg(feature = "grpc")]
pub use control::ControlServer;
pub use coordinator::{
    Coordinator, DeviceStats, Distribution, LoadBalancing, Splitter, Task, TaskHandle, TaskResult,
};
pub use dtype::{DType, Element};
pub use error::{Error, ErrorKind, Result};
pub use memory::{
    Buffer, Device, MemoryStats, PeerAccess, PinnedBuffer, Residency, ResidencyStats, RetainedMemory,
};
pub use pool::{Acquire, AcquireOptions, Affinity, Context, Lease, Owner, Pool, PoolOptions, PoolStats};
pub use runtime::{Builder, DeviceHealth, DeviceState, Health, LibraryVersion, Runtime, Scope, ScopeOptions};
pub use stream::Completion;

/// The manual's Rust examples, as doc tests.
#[cfg(doctest)]
mod manual {
    #[doc = include_str!("../docs/installing.md")]
    struct Installing;

    #[doc = include_str!("../docs/pools.md")]
    struct Pools;
}
