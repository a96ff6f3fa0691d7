//! Finding NVIDIA's libraries and calling them.
//!
//! cudarc supplies the types, and every signature here is checked against its bindings at compile time. Its
//! wrappers are not called: they panic on a missing library or symbol, and return Rust enums, for which a
//! code from a newer driver is undefined behaviour.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use libloading::Library;

use super::{exit, homes};

/// cuSOLVER needs cuSPARSE, which needs nvJitLink. The bound ends a search among libraries that need each other.
const DEEPEST_DEPENDENCY: u32 = 4;

/// The outcome of one call into a library.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub(super) struct Status {
    pub code: i32,
    pub call: &'static str,
}

impl Status {
    /// The code of a function that the installed library does not have.
    pub const MISSING: i32 = -1;

    pub fn is_ok(self) -> bool {
        self.code == 0
    }

    pub fn ok(self) -> Result<(), Status> {
        if self.is_ok() { Ok(()) } else { Err(self) }
    }
}

/// Declares a table of a library's functions, all of which return a status. Those `in` a cudarc module must
/// match it.
macro_rules! functions {
    (
        $(#[$doc:meta])* struct $table:ident;
        $(in $sys:ident { $(fn $checked:ident($($a:ident: $a_type:ty),*);)+ })?
        $(unbound { $(fn $unbound:ident($($b:ident: $b_type:ty),*);)+ })?
    ) => {
        $($(const _: unsafe fn($($a_type),*) -> $sys::Code = $sys::$checked;)+)?
        functions! {
            @table $(#[$doc])* $table
            $($(fn $checked($($a: $a_type),*);)+)? $($(fn $unbound($($b: $b_type),*);)+)?
        }
    };
    (@table $(#[$doc:meta])* $table:ident $(fn $name:ident($($arg:ident: $type:ty),*);)+) => {
        $(#[$doc])*
        #[allow(non_snake_case)]
        pub(super) struct $table {
            $($name: Option<unsafe extern "C" fn($($type),*) -> i32>,)+
        }

        #[allow(non_snake_case, clippy::too_many_arguments)]
        impl $table {
            /// The table must not be used once the library is dropped.
            fn resolve(library: &libloading::Library) -> Self {
                // SAFETY: each symbol has the signature that it is declared with.
                unsafe { Self { $($name: library.get(stringify!($name)).ok().map(|symbol| *symbol),)+ } }
            }

            $(
                #[inline]
                pub(super) unsafe fn $name(&self, $($arg: $type),*) -> super::library::Status {
                    let code = match self.$name {
                        // SAFETY: the caller keeps the function's own contract.
                        Some(function) => unsafe { function($($arg),*) },
                        None => super::library::Status::MISSING,
                    };
                    super::library::Status { code, call: stringify!($name) }
                }
            )+
        }
    };
}

pub(super) use functions;

/// Why a library did not load.
pub(super) struct Unloadable {
    /// False if a file was found but is broken.
    pub absent: bool,
    pub reason: String,
}

/// Loads the first of `files` that the dynamic loader, or else a CUDA installation, has.
pub(super) fn load(files: &[String]) -> Result<Library, Unloadable> {
    let folders = homes::library_folders(&homes::configured());
    let mut broken = None;
    for folder in [PathBuf::new()].iter().chain(&folders) {
        for file in files {
            match open(&folder.join(file), &folders, DEEPEST_DEPENDENCY) {
                Ok(library) => return Ok(library),
                Err(cause) if missing_file(&cause) == Some(file) => {}
                Err(cause) => _ = broken.get_or_insert(format!("{file} does not load: {cause}")),
            }
        }
    }
    let absent = broken.is_none();
    let reason = broken.unwrap_or_else(|| format!("{} is not on the library path", files.join(" or ")));
    Err(Unloadable { absent, reason })
}

/// Loads one file. Some of NVIDIA's wheels do not tell the loader where the libraries that they need are, so
/// each one that it misses is loaded from `folders` first. The loader then knows it by its name.
fn open(file: &Path, folders: &[PathBuf], depth: u32) -> Result<Library, String> {
    let mut dependencies = HashMap::new();
    loop {
        // SAFETY: NVIDIA's libraries may be initialised on any thread.
        let cause = match unsafe { Library::new(file) } {
            Ok(library) => {
                exit::watch();
                return Ok(library);
            }
            Err(error) => std::error::Error::source(&error).map_or(error.to_string(), |it| it.to_string()),
        };
        let is_new = |name: &&str| depth > 0 && !file.ends_with(name) && !dependencies.contains_key(*name);
        let Some(name) = missing_file(&cause).filter(is_new) else { return Err(cause) };
        let mut places = folders.iter().map(|folder| folder.join(name));
        let Some(place) = places.find(|place| place.is_file()) else { return Err(cause) };
        dependencies.insert(name.to_owned(), open(&place, folders, depth - 1)?);
    }
}

/// The name of the file that the loader did not find, if that is its complaint, which is `FILE: WHAT: WHY`.
fn missing_file(cause: &str) -> Option<&str> {
    // A JVM sets the locale, so the words are not always English.
    let words = std::io::Error::from_raw_os_error(libc::ENOENT).to_string();
    let complaint = cause.strip_suffix(words.split(" (os error").next()?)?;
    complaint.rsplit('/').next()?.split(": ").next()
}

/// Loads a library for the life of the process.
pub(super) fn keep(files: &[String]) -> Result<&'static Library, Unloadable> {
    load(files).map(leak)
}

/// NVIDIA's libraries do not survive being unloaded once used.
pub(super) fn leak(library: Library) -> &'static Library {
    Box::leak(Box::new(library))
}
