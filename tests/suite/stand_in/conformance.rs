//! The suite's own GPU tests, where they need nothing that the stand-in lacks: kernels, solvers or slow work.

use std::process::Command;

use super::Machine;

const MODULES: &[&str] = &[
    "checkpoint::cut",
    "checkpoint::damage",
    "checkpoint::format",
    "checkpoint::models",
    "checkpoint::restoring",
    "checkpoint::saving",
    "checkpoint::scopes::allocators",
    "checkpoint::scopes::limits",
    "checkpoint::scopes::saving",
    "checkpoint::scopes::spill",
    "checkpoint::suspend",
    "control::health",
    "control::operations",
    "devices::distribution",
    "model",
];

#[test]
fn the_gpu_tests_of_checkpoints_and_scopes_pass_under_wsl2() {
    let machine = Machine::with_cards(&[90]).toolkit(13, "lib").set("STAND_IN_WSL", 1);
    let mut suite = machine.confine(Command::new(std::env::current_exe().unwrap()));
    // Some of the tests run the command, which a bundle has on the `PATH`.
    suite.env("PATH", std::env::var_os("PATH").unwrap_or_default()).current_dir(".");
    suite.arg("--ignored").args(MODULES.iter().map(|module| format!("{module}::cuda::")));
    let output = suite.output().unwrap();
    let [out, errors] = [&output.stdout, &output.stderr].map(|text| String::from_utf8_lossy(text));
    assert!(output.status.success(), "{out}{errors}");
    for module in MODULES {
        assert!(out.contains(&format!("test {module}::cuda::")), "{module} has no GPU tests:\n{out}");
    }
}
