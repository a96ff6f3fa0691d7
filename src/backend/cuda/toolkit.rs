//! Which CUDA release's libraries serve a card.
//!
//! CUDA 13 dropped the cards below compute capability 7.5, which its driver still runs. The two releases'
//! files have different names, so a process with both kinds of card can load both.

use std::sync::OnceLock;

use libloading::Library;

use super::library::{self, Unloadable};
use crate::backend::DeviceInfo;
use crate::error::{Result, err};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Toolkit {
    /// The newest that is installed and that the driver serves.
    Newest,
    Cuda12,
}

impl Toolkit {
    pub fn for_capability(capability: (u32, u32)) -> Toolkit {
        if capability < (7, 5) { Toolkit::Cuda12 } else { Toolkit::Newest }
    }

    /// The one that serves all of these GPUs.
    pub fn for_devices(devices: &[DeviceInfo]) -> Toolkit {
        let oldest = devices.iter().map(|device| device.compute_capability).min();
        oldest.map_or(Toolkit::Newest, Toolkit::for_capability)
    }

    /// Why CUDA 13 will not do, if it will not.
    fn objection_to_13(self) -> Option<&'static str> {
        if self == Toolkit::Cuda12 {
            return Some("CUDA 13 dropped GPUs below compute capability 7.5");
        }
        super::api::get().is_ok_and(|api| api.version < 13_000).then_some("CUDA 13 needs driver 580")
    }

    /// The names that a library's file may have, newest first.
    pub fn files(self, stem: &str) -> Vec<String> {
        let newest = if self.objection_to_13().is_some() { 12 } else { 13 };
        // cuSOLVER's own major number is one behind CUDA's.
        let behind = u32::from(stem == "cusolver");
        (12..=newest).rev().map(|major| format!("lib{stem}.so.{}", major - behind)).collect()
    }

    /// Loads a library until it is dropped, or says why it cannot be.
    pub fn load(self, stem: &str) -> Result<Library, String> {
        library::load(&self.files(stem)).map_err(|Unloadable { absent, reason }| {
            match self.objection_to_13().filter(|_| absent) {
                Some(objection) => format!("{reason} ({objection})"),
                None => reason,
            }
        })
    }

    /// Loads a library for the life of the process.
    pub fn keep(self, stem: &str) -> Result<&'static Library> {
        self.load(stem).map(library::leak).map_err(|reason| {
            err!(
                Unsupported,
                "{reason}. Set CUDA_HOME to the absolute path of a CUDA toolkit, or of a conda or Python \
                 environment that has NVIDIA's libraries; `ctxpool doctor` looks for one"
            )
        })
    }

    /// The installation on this machine that has the most of the libraries that ctxpool calls, among those that
    /// have `wanted`.
    #[cfg(feature = "cli")]
    pub fn find_home(self, wanted: &str) -> Option<std::path::PathBuf> {
        let score = |home: std::path::PathBuf| {
            let folders = super::homes::library_folders(std::slice::from_ref(&home));
            let has = |stem: &str| {
                self.files(stem).iter().any(|file| folders.iter().any(|folder| folder.join(file).is_file()))
            };
            has(wanted).then(|| (["cublas", "cusolver", "nvrtc"].map(has), home))
        };
        // Of equals, the last is taken.
        let homes = super::homes::unconfigured().into_iter().rev().filter_map(score);
        homes.max_by_key(|(libraries, _)| *libraries).map(|(_, home)| home)
    }
}

/// A value for each toolkit, made on first use.
pub(super) struct PerToolkit<T>([OnceLock<T>; 2]);

impl<T> PerToolkit<T> {
    pub const fn new() -> Self {
        Self([OnceLock::new(), OnceLock::new()])
    }

    pub fn get_or_init(&self, toolkit: Toolkit, make: impl FnOnce() -> T) -> &T {
        self.0[toolkit as usize].get_or_init(make)
    }
}
