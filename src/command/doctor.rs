//! `doctor`: what a runtime would find on this machine, and what to do about what it would miss.
//!
//! It talks to the back end directly. That opens no device, so it takes no memory from a job that is running.

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::Arc;

use serde::Serialize;
use serde_json::json;

use super::text::{self, Page, cells};
use super::{Exit, Outcome, Report};
use crate::backend::{self, Backend, Driver, Selection};
use crate::error::Bytes;
use crate::runtime::{GivenSetting, LIBRARIES, LibraryVersion, Settings};

const NO_GPU: &str = "Check that nvidia-smi lists a GPU, with driver 525 or later. Start a container with \
    --gpus all, or request nvidia.com/gpu. To work on the CPU instead, set CTXPOOL_BACKEND=host";
const NO_FULL_SUSPEND: &str = "Use driver 570 or later, and give a container the `utility` driver capability, \
    which brings nvidia-smi. The memory level works without them";
const NO_PEER_ACCESS: &str = "Copies between them go through host memory. `nvidia-smi topo -m` shows how they \
    are linked; choose GPUs that share NVLink or a PCIe switch";
const FRAMEWORKS_ONLY: &str =
    "ctxpool does not use it. If a framework does, add its folder to LD_LIBRARY_PATH";
const INSTALLED: &str = "This machine has it: run this line before starting a program that uses ctxpool";
/// CUDA 12's libraries serve every driver and card that ctxpool does.
const NOT_INSTALLED: &str = "Run `pip install nvidia-cublas-cu12 nvidia-cusolver-cu12 nvidia-cuda-nvrtc-cu12` or \
    `conda install -c conda-forge cuda-version=12 libcublas libcusolver cuda-nvrtc`, or activate the environment \
    that has them, and then `ctxpool doctor` again";

/// Something that is missing.
#[derive(Serialize)]
struct Finding {
    /// Whether ctxpool's main work fails without it.
    required: bool,
    problem: String,
    advice: String,
    /// A line for the shell that mends it.
    command: Option<String>,
}

impl Finding {
    fn note(problem: String, advice: &str) -> Finding {
        Finding { required: false, problem, advice: advice.into(), command: None }
    }
}

pub(super) fn run() -> Outcome {
    // An operator's shell has the address for the other subcommands, and no root to go with it.
    let given = GivenSetting::environment().filter(|given| given.key != super::arguments::ADDRESS_VARIABLE);
    let settings = Settings::resolve(&given.collect::<Vec<_>>());
    let selection = settings.map_err(|error| Exit::Usage.because(error))?.selection;
    let mut findings = Vec::new();
    let driver = open(selection, &mut findings)?;
    let on_gpu = driver.backend() == Backend::Cuda;

    let versions = LibraryVersion::all(driver.versions());
    let gpus = if on_gpu { driver.devices() } else { &[] };
    let nvrtc = backend::nvrtc_version(gpus);
    let nvrtc = LibraryVersion { number: *nvrtc.as_ref().unwrap_or(&0), reason: nvrtc.err() };
    let libraries = || LIBRARIES.into_iter().zip(&versions).chain([("nvrtc", &nvrtc)]);
    let indices = 0..driver.devices().len();
    let reach = |from| indices.clone().map(|to| driver.can_access_peer(from, to)).collect();
    let peers = indices.clone().map(reach).collect::<crate::Result<Vec<Vec<bool>>>>()?;
    let obstacle = driver.check_release_process().err().map(|error| error.to_string());
    if on_gpu {
        let missing = |name, problem| missing(name, problem, || backend::find_cuda_home(gpus, name));
        findings.extend(libraries().filter_map(|(name, version)| missing(name, version.reason.clone()?)));
        if nvrtc.reason.is_none()
            && let Err(error) = check_compiler(&*driver)
        {
            findings.extend(missing(
                "nvrtc",
                format!("NVRTC does not work: {}", error.to_string().replace('\n', " ")),
            ));
        }
    }
    findings.extend(obstacle.clone().map(|problem| Finding::note(problem, NO_FULL_SUSPEND)));
    if peers.iter().flatten().any(|reaches| !reaches) {
        findings.push(Finding::note("some devices cannot reach each other's memory".into(), NO_PEER_ACCESS));
    }

    let (version, backend) = (env!("CARGO_PKG_VERSION"), driver.backend().name());
    let mut text = Page::of(&format!("ctxpool {version}, with the {backend} back end"));
    text.line(match (on_gpu, &obstacle) {
        (false, _) => "Full suspend: there is no GPU to give up",
        (true, None) => "Full suspend: possible",
        (true, Some(_)) => "Full suspend: not possible",
    });
    let devices = describe_devices(&*driver, &peers, &mut text);
    text.table(
        &["LIBRARY", "VERSION", "NOTE"],
        libraries().map(|(name, it)| {
            // NVRTC numbers its releases as the runtime does.
            let release = text::release(if name == "nvrtc" { "runtime" } else { name }, it.number);
            cells![name, release, it.reason.as_deref().unwrap_or("")]
        }),
    );
    for Finding { required, problem, advice, command } in &findings {
        text.line("");
        text.line(&format!("{}: {problem}", if *required { "Problem" } else { "Note" }));
        text.line(&format!("  {advice}."));
        if let Some(command) = command {
            text.line(&format!("    {command}"));
        }
    }

    let healthy = !findings.iter().any(|finding| finding.required);
    let library = |(name, it): (&str, &LibraryVersion)| json!({"name": name, "version": it.number, "reason": it.reason.as_deref().unwrap_or("")});
    let json = json!({
        "version": version,
        "backend": backend,
        "healthy": healthy,
        "devices": devices,
        "libraries": libraries().map(library).collect::<Vec<_>>(),
        "peer_access": peers,
        "full_suspend": on_gpu && obstacle.is_none(),
        "findings": findings,
    });
    Ok(Report { text, json, exit: Exit::healthy_if(healthy) })
}

/// CUDA unless the host was chosen. Where that fails, the reason is a finding and the host stands in.
fn open(selection: Selection, findings: &mut Vec<Finding>) -> Outcome<Arc<dyn Driver>> {
    if selection.backend == Backend::Host {
        return backend::open(&selection).map_err(|error| Exit::Usage.because(error));
    }
    backend::open(&Selection { backend: Backend::Cuda, ..selection }).or_else(|error| {
        if error.kind() == crate::ErrorKind::InvalidArgument {
            return Err(Exit::Usage.because(error));
        }
        let message = error.to_string();
        let cause = message.split_once(" was asked for, but ").map_or(&*message, |(_, cause)| cause);
        let problem = cause.split_once(". Choose ").map_or(cause, |(cause, _)| cause).into();
        findings.push(Finding { required: true, problem, advice: NO_GPU.into(), command: None });
        Ok(backend::open(&Selection { backend: Backend::Host, ..Selection::default() })?)
    })
}

/// Adds the devices and the peer-access matrix to the page, and returns the devices as JSON.
fn describe_devices(driver: &dyn Driver, peers: &[Vec<bool>], page: &mut Page) -> Vec<serde_json::Value> {
    let devices = || driver.devices().iter().enumerate();
    let capability = |(major, minor)| if major == 0 { "-".into() } else { format!("{major}.{minor}") };
    page.table(
        &["DEVICE", "ORDINAL", "NAME", "MEMORY", "CAPABILITY"],
        devices().map(|(index, it)| {
            cells![index, it.ordinal, it.name, Bytes(it.total_memory), capability(it.compute_capability)]
        }),
    );
    let mut headings = cells!["PEER ACCESS"];
    headings.extend((0..peers.len()).map(|to| format!("TO {to}")));
    page.table(
        &headings,
        peers.iter().enumerate().map(|(from, reaches)| {
            let answers = reaches.iter().map(|&reaches| if reaches { "yes" } else { "no" }.to_owned());
            std::iter::once(format!("from {from}")).chain(answers).collect()
        }),
    );
    let describe = |(index, it): (usize, &backend::DeviceInfo)| {
        json!({
            "index": index,
            "ordinal": it.ordinal,
            "name": it.name,
            "total_bytes": it.total_memory,
            "compute_capability": it.compute_capability,
        })
    };
    devices().map(describe).collect()
}

/// Compiles a kernel for each kind of GPU, which also needs NVRTC's builtins.
fn check_compiler(driver: &dyn Driver) -> crate::Result<()> {
    let mut tried = HashSet::new();
    for (index, device) in driver.devices().iter().enumerate() {
        if tried.insert(device.compute_capability) {
            driver.compile(index, "probe", r#"extern "C" __global__ void probe() {}"#)?;
        }
    }
    Ok(())
}

/// What to do about a library that does not work, on a machine with a GPU. `find_home` looks for a copy of it.
fn missing(library: &str, problem: String, find_home: impl FnOnce() -> Option<PathBuf>) -> Option<Finding> {
    let (required, purpose) = match library {
        "cublas" => (true, "Matrix products and BLAS need it"),
        "cusolver" => (false, "Only the solvers need it"),
        "nvrtc" => (false, "Only kernels in CUDA C++ need it"),
        "runtime" | "cudnn" | "nccl" => return Some(Finding::note(problem, FRAMEWORKS_ONLY)),
        _ => return None,
    };
    // The home that is already set has been tried.
    let home = find_home().filter(|home| std::env::var_os("CUDA_HOME").is_none_or(|set| set != *home));
    let command =
        home.map(|home| format!("export CUDA_HOME='{}'", home.to_string_lossy().replace('\'', r"'\''")));
    let advice = format!("{purpose}. {}", if command.is_some() { INSTALLED } else { NOT_INSTALLED });
    Some(Finding { required, problem, advice, command })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_library_but_the_driver_has_advice_and_only_cublas_is_required() {
        let findings =
            LIBRARIES.map(|library| missing(library, "absent".into(), || None).map(|it| it.required));
        assert_eq!(findings, [None, Some(false), Some(true), Some(false), Some(false), Some(false)]);
    }

    #[test]
    fn a_library_that_is_nowhere_comes_with_the_way_to_install_it() {
        let finding = missing("nvrtc", "absent".into(), || None).unwrap();
        assert!(finding.command.is_none() && finding.advice.contains("nvidia-cuda-nvrtc-cu12"));
    }
}
