//! Checkpoints as files. Nothing here knows of a device. `docs/checkpoint-format.md` describes the format.
//!
//! # Note: the commit in a folder
//!
//! A generation is built in a hidden directory. Every file in it is synced, then the directory itself; one
//! rename gives it its number, and the parent is synced. So a numbered directory is always whole, and whatever
//! a crash leaves has a hidden name that the next save clears. An old generation goes the same way round:
//! it is renamed out of sight first, and deleted at leisure.

#[cfg(feature = "object-stores")]
pub(crate) mod bucket;
pub(crate) mod claim;
mod compressed;
pub(crate) mod contract;
#[cfg(any(feature = "cli", feature = "testing"))]
pub(crate) mod description;
pub(crate) mod directory;
pub(crate) mod draft;
#[cfg(feature = "cli")]
pub(crate) mod export;
mod folder;
mod frame;
pub(crate) mod fs;
mod in_place;
pub(crate) mod inspect;
#[allow(unsafe_code)]
pub(crate) mod io;
pub(crate) mod local_path;
pub(crate) mod manifest;
pub(crate) mod metadata;
pub(crate) mod model;
mod progress;
pub(crate) mod retention;
pub(crate) mod safetensors;
pub(crate) mod shard;
pub(crate) mod sweep;
#[allow(unsafe_code)]
mod tmpfs;
pub(crate) mod url;
pub(crate) mod verify;
mod writer;

pub use progress::Progress;

#[cfg(test)]
mod tests;
