//! Pooled CUDA contexts, shared library handles and GPU checkpoints.
//!
//! ctxpool shares GPUs between a program's threads, keeps more models ready than fit on the device, saves device memory
//! so that a killed job can carry on, and gives the GPU back when it is idle. It is no tensor library. With no GPU it
//! runs on the CPU, except for [`Kernel`]s.
//!
//! ```
//! use ctxpool::{DType, Owner, Runtime};
//! # let temporary = tempfile::tempdir().unwrap();
//! # let directory = temporary.path();
//!
//! let gpu = Runtime::open()?;
//! let pool = gpu.limited_pool(8, 8)?;
//! let weights = gpu.allocate("weights", 0, DType::F32, &[2, 2])?;
//!
//! let ctx = pool.acquire(&Owner::this_thread())?;
//! ctx.upload(&weights, &[1.0f32, 2.0, 3.0, 4.0])?;
//! drop(ctx);
//!
//! gpu.checkpoint(directory)?;
//! # Ok::<(), ctxpool::Error>(())
//! ```
//!
//! # The API by task
//!
//! A [`Runtime`] is also the root [`Scope`], so it has all of that type's methods.
//!
//! | To | Start from | See also |
//! |---|---|---|
//! | Open the devices | [`Runtime::open`], [`Runtime::builder`] | [`Device`], [`Backend`] |
//! | Share a GPU between threads | [`Runtime::limited_pool`], [`Pool::acquire`] | [`Lease`], [`Owner`], [`PoolOptions`] |
//! | Hold data on a device | [`Scope::allocate`], [`Context::upload`] | [`Buffer`], [`PinnedBuffer`], [`DType`] |
//! | Load or write safetensors | [`Scope::load`], [`Scope::export`] | [`checkpoint::LoadOptions`] |
//! | Compute | [`Context::blas`], [`Context::solver`], [`Runtime::load_kernel`] | [`Launch`], [`Completion`] |
//! | Repeat a sequence of calls cheaply | [`Runtime::record`], [`Context::run`] | [`Recording`] |
//! | Serve more models than fit | [`ScopeOptions::evictable`], [`AcquireOptions::scope`] | [`Residency`] |
//! | Survive preemption | [`Scope::checkpoint`], [`Scope::restore_if_present`] | [`Scope::checkpoint_on_sigterm`], [`checkpoint`] |
//! | Give the GPU back when idle | [`Builder::suspend_when_idle`], [`Runtime::suspend`] | [`checkpoint::SuspendLevel`] |
//! | Use several GPUs | [`Runtime::coordinator`] | [`Task`], [`Splitter`], [`PeerAccess`] |
//! | Work with another CUDA library | [`Context::interop`], [`Scope::allocator`] | [`Buffer::retain`] |
//! | Watch a running process | [`Runtime::health`], [`Pool::stats`] | `Runtime::serve`, with the feature `grpc` |
//! | Handle a failure | [`Error::kind`] | [`ErrorKind`] |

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
