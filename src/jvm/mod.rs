//! The JNI entry points: convert, call, convert back. Each file serves one package-private Java class.
//!
//! Java holds generation-checked handles, never pointers. It does its own waiting: a call that the gate holds
//! throws `Blocked`, a waiter gets a ticket, and [`events`] tells a Java daemon thread when to try again.

#[macro_use]
mod bridge;
mod allocator;
mod buffer;
mod checkpoints;
mod compute;
mod context;
mod control;
mod convert;
mod coordinator;
mod embedder;
mod env;
mod events;
#[cfg(feature = "testing")]
mod faults;
mod handles;
mod onnxruntime;
mod pool;
mod recording;
mod residency;
mod runtime;
mod spark;
