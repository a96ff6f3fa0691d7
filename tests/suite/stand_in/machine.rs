//! Builds the stand-in's libraries from `c/`, and lays them out as a machine has them.

use std::collections::HashMap;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use parking_lot::Mutex;
use tempfile::TempDir;

use crate::alone;

/// The sources travel inside the test's executable, which also runs where there is no clone.
macro_rules! sources {
    ($($file:literal),+) => { [$(($file, include_str!(concat!("c/", $file)))),+] };
}

static BUILD: LazyLock<TempDir> = LazyLock::new(|| {
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).or_else(|_| tempfile::tempdir()).unwrap();
    let driver = sources!("driver.h", "contexts.c", "memory.c", "kernels.c", "process.c");
    let others = sources!("cublas.c", "cusolver.c", "nvml.c", "nvrtc.c", "hide.c");
    for (file, text) in driver.into_iter().chain(others).chain([("empty.c", "")]) {
        fs::write(folder.path().join(file), text).unwrap();
    }
    folder
});

/// Compiles a library, once in a process.
fn library(name: &str, arguments: &str) -> PathBuf {
    static BUILT: LazyLock<Mutex<HashMap<String, PathBuf>>> = LazyLock::new(Mutex::default);
    let (mut built, line) = (BUILT.lock(), format!("-Wl,-soname,{name} {arguments}"));
    let output = BUILD.path().join(built.len().to_string());
    let compile = |line: &String| {
        let mut cc = Command::new("cc");
        cc.current_dir(BUILD.path()).args([
            "-O1",
            "-shared",
            "-fPIC",
            "-pthread",
            "-Wl,--no-as-needed",
            "-o",
        ]);
        let done = cc.arg(&output).args(line.split(' ')).output().expect("the stand-in driver needs cc");
        assert!(done.status.success(), "{}", String::from_utf8_lossy(&done.stderr));
        output
    };
    built.entry(line).or_insert_with_key(compile).clone()
}

/// An argument that links to a library which has been built.
fn link(library: &Path) -> &str {
    library.file_name().unwrap().to_str().unwrap()
}

fn driver(version: u32) -> PathBuf {
    library("libcuda.so.1", &format!("-DVERSION={version} contexts.c memory.c kernels.c process.c"))
}

/// Driver 580.
const NEWEST: u32 = 13_000;

/// A folder that stands for a machine's files. Its `lib` is the library path, and its `bin` the `PATH`.
pub struct Machine {
    root: TempDir,
    variables: Vec<(&'static str, String)>,
}

impl Machine {
    /// The newest driver, and cards of these compute capabilities, such as 86 for 8.6.
    pub fn with_cards(capabilities: &[u32]) -> Machine {
        let cards: Vec<_> = capabilities.iter().map(u32::to_string).collect();
        let machine = Machine { root: tempfile::tempdir().unwrap(), variables: Vec::new() };
        machine.set("STAND_IN_CARDS", cards.join(" ")).driver(NEWEST)
    }

    /// `version` is the newest CUDA that it serves, such as 12040 for 12.4.
    pub fn driver(self, version: u32) -> Machine {
        self.install("lib/libcuda.so.1", &driver(version))
    }

    pub fn set(mut self, variable: &'static str, value: impl ToString) -> Machine {
        self.variables.push((variable, value.to_string()));
        self
    }

    /// Sets a variable to a folder of this machine.
    pub fn point(self, variable: &'static str, folder: &str) -> Machine {
        let folder = self.path(folder);
        self.set(variable, folder.display())
    }

    pub fn path(&self, file: &str) -> PathBuf {
        self.root.path().join(file)
    }

    pub fn write(self, file: &str, content: impl AsRef<[u8]>) -> Machine {
        let file = self.path(file);
        fs::create_dir_all(file.parent().unwrap()).unwrap();
        fs::write(&file, content).unwrap();
        fs::set_permissions(&file, fs::Permissions::from_mode(0o755)).unwrap();
        self
    }

    pub fn remove(self, file: &str) -> Machine {
        fs::remove_file(self.path(file)).unwrap();
        self
    }

    fn install(self, file: &str, library: &Path) -> Machine {
        self.write(file, fs::read(library).unwrap())
    }

    /// NVML, and an `nvidia-smi` that prints the file `listing` of the working directory.
    pub fn utilities(self) -> Machine {
        let nvml = library("libnvidia-ml.so.1", &format!("nvml.c {}", link(&driver(NEWEST))));
        let script = "#!/bin/sh\nwhile read -r line; do echo \"$line\"; done <listing\n";
        self.install("lib/libnvidia-ml.so.1", &nvml).write("bin/nvidia-smi", script)
    }

    /// The libraries of CUDA `major`. In `folder`, `*` stands for the name of each one's package.
    pub fn toolkit(mut self, major: u32, folder: &str) -> Machine {
        let (driver, sparse) = (driver(NEWEST), library("libcusparse.so.12", "empty.c"));
        let blas = format!("cublas.c {}", link(&driver));
        for (package, file, sources) in [
            ("cublas", format!("libcublasLt.so.{major}"), &*blas),
            ("cublas", format!("libcublas.so.{major}"), &blas),
            ("cusolver", format!("libcusolver.so.{}", major - 1), &format!("cusolver.c {}", link(&sparse))),
            ("cusparse", "libcusparse.so.12".into(), "empty.c"),
            ("cuda_nvrtc", format!("libnvrtc.so.{major}"), "nvrtc.c -ldl"),
            ("cuda_nvrtc", format!("libnvrtc-builtins.so.{major}.1"), "empty.c"),
        ] {
            let built = library(&file, &format!("-DMAJOR={major} {sources}"));
            self = self.install(&format!("{}/{file}", folder.replace('*', package)), &built);
        }
        self
    }

    /// Makes a program see this machine, and nothing of the real one's CUDA.
    pub fn confine(&self, mut command: Command) -> Command {
        let own: Vec<_> =
            command.get_envs().map(|(name, it)| (name.to_owned(), it.unwrap().to_owned())).collect();
        command.env_clear().current_dir(self.root.path()).env("STAND_IN_ROOT", self.root.path());
        command.env("LD_LIBRARY_PATH", self.path("lib")).env("PATH", self.path("bin"));
        command.env("LD_AUDIT", library("hide.so", "hide.c")).envs(self.variables.iter().cloned()).envs(own);
        command
    }

    /// The calling test, in a process of its own on this machine.
    pub fn child(&self, part: impl std::fmt::Display) -> Command {
        self.confine(alone::child(std::thread::current().name().unwrap(), part))
    }

    #[track_caller]
    pub fn run(&self, part: impl std::fmt::Display) {
        alone::run(self.child(part));
    }
}
