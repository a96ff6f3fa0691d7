//! Finding CUDA's libraries, and what `doctor` says when they are not found.

use std::process::Command;

use ctxpool::ErrorKind::{Compile, Unsupported};
use ctxpool::KernelSource;
use serde_json::Value;

use super::*;

const SITE: &str = "env/lib/python3.12/site-packages";

fn compile(rig: &Rig) -> ctxpool::Result<()> {
    let source = "#include <stand_in.h>\nextern \"C\" __global__ void k() {}";
    rig.gpu.load_kernel("k", KernelSource::Cuda(source.into())).map(drop)
}

fn use_every_library() {
    let rig = Rig::new(cuda());
    rig.multiply(0).and_then(|()| compile(&rig)).unwrap();
    assert_eq!(rig.gpu.health().cusolver.reason, None);
}

fn installed(major: u32, libraries: &str, headers: &str) -> Machine {
    Machine::with_cards(&[80]).toolkit(major, libraries).write(&format!("{headers}/stand_in.h"), "")
}

fn pip_12() -> Machine {
    installed(12, &format!("{SITE}/nvidia/*/lib"), &format!("{SITE}/nvidia/cuda_runtime/include"))
}

fn pip_13() -> Machine {
    installed(13, &format!("{SITE}/nvidia/cu13/lib"), &format!("{SITE}/nvidia/cu13/include"))
}

fn conda() -> Machine {
    let target = if cfg!(target_arch = "aarch64") { "sbsa" } else { "x86_64" };
    installed(13, "env/lib", &format!("env/targets/{target}-linux/include"))
}

#[test]
fn cuda_home_may_be_a_toolkit_a_conda_environment_or_pips_wheels() {
    let machines = || {
        [
            ("a toolkit", installed(13, "cuda/lib64", "cuda/include").point("CUDA_HOME", "cuda")),
            ("CUDA_PATH", installed(12, "cuda/lib64", "cuda/include").point("CUDA_PATH", "cuda")),
            ("conda", conda().point("CUDA_HOME", "env")),
            ("cu13", pip_13().point("CUDA_HOME", &format!("{SITE}/nvidia/cu13"))),
            ("nvidia", pip_12().point("CUDA_HOME", &format!("{SITE}/nvidia"))),
            ("one wheel", pip_12().point("CUDA_HOME", &format!("{SITE}/nvidia/cuda_runtime/"))),
            ("site-packages", pip_13().point("CUDA_HOME", SITE)),
            ("a virtual environment", pip_12().point("CUDA_HOME", "env")),
        ]
    };
    on_each(machines, |_| use_every_library());
}

#[test]
fn a_missing_library_is_named_and_the_rest_works() {
    let without =
        |file: &str| installed(13, "cuda/lib", "cuda/include").point("CUDA_HOME", "cuda").remove(file);
    let machines = || {
        [
            ("all", Machine::with_cards(&[80])),
            ("builtins", without("cuda/lib/libnvrtc-builtins.so.13.1")),
            ("cuSPARSE", without("cuda/lib/libcusparse.so.12")),
        ]
    };
    on_each(machines, |missing| {
        let rig = Rig::new(cuda());
        match missing {
            "all" => {
                assert_fails(
                    rig.multiply(0),
                    Unsupported,
                    "libcublasLt.so.13 or libcublasLt.so.12 is not on",
                );
                assert_fails(compile(&rig), Unsupported, "`ctxpool doctor`");
                assert_eq!(rig.gpu.checkpoint("state").unwrap().buffers, 2);
            }
            "builtins" => assert_fails(compile(&rig), Compile, "libnvrtc-builtins.so.13.1"),
            _ => {
                let reason = rig.gpu.health().cusolver.reason.unwrap();
                let (_, cause) = reason.split_once("libcusolver.so.12 does not load: ").expect(&reason);
                assert!(cause.contains("libcusparse.so.12"), "{reason}");
                rig.multiply(0).unwrap();
            }
        }
    });
}

#[test]
fn a_card_below_7_5_gets_cuda_12_and_a_newer_one_beside_it_cuda_13() {
    let thirteen = || Machine::with_cards(&[70, 75]).toolkit(13, "lib").write("cuda/include/stand_in.h", "");
    let machines =
        || [("both", thirteen().toolkit(12, "cuda/lib64").point("CUDA_HOME", "cuda")), ("13", thirteen())];
    on_each(machines, |installed| {
        let (both, newer) = (Rig::new(cuda()), Rig::new(cuda().devices(&[1])));
        both.multiply(1).unwrap();
        assert_eq!(newer.gpu.health().cublas.number, 130_101);
        for outcome in [both.multiply(0), compile(&Rig::new(cuda().devices(&[0])))] {
            match installed {
                "both" => outcome.unwrap(),
                _ => assert_fails(outcome, Unsupported, ".so.12 is not on the library path (CUDA 13 dropped"),
            }
        }
        assert_eq!(both.gpu.health().cublas.number, if installed == "both" { 120_101 } else { 0 });
    });
}

/// Its exit code and what it printed.
fn doctor(machine: &Machine, arguments: &[&str]) -> (i32, String) {
    // A bundle has the command on the `PATH`, which the machine replaces.
    let beside = std::env::current_exe().unwrap().parent().unwrap().with_file_name("ctxpool");
    let path = std::env::var_os("PATH").unwrap_or_default();
    let elsewhere = std::env::split_paths(&path).map(|folder| folder.join("ctxpool"));
    let program = [beside].into_iter().chain(elsewhere).find(|file| file.is_file()).unwrap();
    let output = machine.confine(Command::new(program)).arg("doctor").args(arguments).output().unwrap();
    (output.status.code().unwrap(), String::from_utf8(output.stdout).unwrap())
}

/// The findings that mention a library.
fn findings(machine: &Machine, library: &str) -> Vec<Value> {
    let report: Value = serde_json::from_str(&doctor(machine, &["--json"]).1).unwrap();
    let all = report["findings"].as_array().unwrap().iter();
    all.filter(|finding| finding["problem"].as_str().unwrap().contains(library)).cloned().collect()
}

#[test]
fn the_line_that_the_doctor_prints_makes_an_install_by_pip_or_conda_work() {
    if child_part().is_some() {
        return use_every_library();
    }
    let with_python = |machine: Machine| {
        let script = format!("#!/bin/sh\necho /usr; echo; echo '{}'\n", machine.path(SITE).display());
        machine.write("bin/python3", script)
    };
    // The active environment of the last has only a release that its driver cannot run.
    let too_new = with_python(pip_12()).driver(12_040).toolkit(13, "new/lib").point("CONDA_PREFIX", "new");
    let quoted = installed(13, "it's mine/lib", "it's mine/include").point("VIRTUAL_ENV", "it's mine");
    for machine in [with_python(pip_13()), conda().point("CONDA_PREFIX", "env"), quoted, too_new] {
        let (code, page) = doctor(&machine, &[]);
        assert!(code == 3 && page.contains("Problem: libcublas.so."), "{page}");
        let line = page.lines().find(|line| line.contains("export CUDA_HOME=")).expect(&page);
        let home =
            Command::new("sh").args(["-c", &format!("{line}; printf %s \"$CUDA_HOME\"")]).output().unwrap();
        let machine = machine.set("CUDA_HOME", String::from_utf8(home.stdout).unwrap());
        machine.run("");
        let (code, page) = doctor(&machine, &[]);
        assert!(code == 0 && !page.contains("CUDA_HOME") && !page.contains("libnvrtc"), "{page}");
    }
}

#[test]
fn the_doctor_tries_the_compiler() {
    let machine = conda().point("CUDA_HOME", "env");
    let (_, page) = doctor(&machine, &[]);
    assert!(page.lines().any(|line| line.split_whitespace().eq(["nvrtc", "CUDA", "13.1"])), "{page}");
    let machine = machine.remove("env/lib/libnvrtc-builtins.so.13.1");
    assert_eq!(findings(&machine, "failed to open libnvrtc-builtins").len(), 1);
    let machine = machine.remove("env/lib/libnvrtc.so.13");
    assert_eq!(findings(&machine, "libnvrtc.so.13 or libnvrtc.so.12")[0]["required"], false);
}
