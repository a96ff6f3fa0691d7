//! Each library's version, read from the library itself.

use std::ffi::c_int;

use libloading::Library;

use super::toolkit::{PerToolkit, Toolkit};
use super::{api, exit, library};
use crate::backend::{Version, Versions};

pub(super) fn versions(toolkit: Toolkit) -> &'static Versions {
    static VERSIONS: PerToolkit<Versions> = PerToolkit::new();
    let of_toolkit = |stem, ask| read(stem, || toolkit.load(stem), ask);
    let other = |stem, majors: &[u32], ask| {
        let files: Vec<_> = majors.iter().map(|major| format!("lib{stem}.so.{major}")).collect();
        read(stem, || library::load(&files).map_err(|unloadable| unloadable.reason), ask)
    };
    VERSIONS.get_or_init(toolkit, || Versions {
        driver: match api::get() {
            Ok(api) if api.version > 0 => Ok(api.version),
            Ok(_) => Err("libcuda.so.1 does not tell its version".into()),
            Err(unloadable) => Err(unloadable.reason.clone()),
        },
        runtime: of_toolkit("cudart", |library| written(library, "cudaRuntimeGetVersion")),
        // The weights are those of CUBLAS_VERSION and CUSOLVER_VERSION. The calls that return them need a handle.
        cublas: of_toolkit("cublas", |library| properties(library, "cublasGetProperty", 10_000)),
        cusolver: of_toolkit("cusolver", |library| properties(library, "cusolverGetProperty", 1000)),
        cudnn: other("cudnn", &[9, 8], |library| {
            // SAFETY: this is the function's signature, and it only returns a number.
            unsafe { Some(library.get::<unsafe extern "C" fn() -> usize>("cudnnGetVersion").ok()?() as u32) }
        }),
        nccl: other("nccl", &[2], |library| written(library, "ncclGetVersion")),
    })
}

/// NVRTC's version, as 1000 × major + 10 × minor.
#[cfg(feature = "cli")]
pub(super) fn nvrtc(toolkit: Toolkit) -> Version {
    let ask = |library: &Library| {
        type Ask = unsafe extern "C" fn(*mut c_int, *mut c_int) -> c_int;
        let (mut major, mut minor) = (0, 0);
        // SAFETY: this is the function's signature, and it only writes the numbers.
        let status = unsafe { library.get::<Ask>("nvrtcVersion").ok()?(&mut major, &mut minor) };
        (status == 0).then_some((1000 * major + 10 * minor) as u32)
    };
    read("nvrtc", || toolkit.load("nvrtc"), ask)
}

/// Unloads the library afterwards, so that a framework can still bring its own copy.
fn read(
    stem: &str,
    load: impl FnOnce() -> Result<Library, String>,
    ask: fn(&Library) -> Option<u32>,
) -> Version {
    let _in_flight = exit::enter().map_err(|exiting| exiting.to_string())?;
    ask(&load()?).ok_or_else(|| format!("lib{stem}.so does not tell its version"))
}

fn written(library: &Library, name: &str) -> Option<u32> {
    let mut version = 0;
    // SAFETY: this is the signature of both functions that are named, and they only write the number.
    let status =
        unsafe { library.get::<unsafe extern "C" fn(*mut c_int) -> c_int>(name).ok()?(&mut version) };
    (status == 0).then_some(version as u32)
}

fn properties(library: &Library, name: &str, major_weight: u32) -> Option<u32> {
    // SAFETY: this is the signature of both functions that are named.
    let get = unsafe { library.get::<unsafe extern "C" fn(c_int, *mut c_int) -> c_int>(name).ok()? };
    let weigh = |(property, weight)| {
        let mut value = 0;
        // SAFETY: the properties are the major, minor and patch numbers, and the call only writes one.
        (unsafe { get(property, &mut value) } == 0).then_some(value as u32 * weight)
    };
    (0..).zip([major_weight, 100, 1]).map(weigh).sum()
}
