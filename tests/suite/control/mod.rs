//! Health, the control server and the `ctxpool` command, which is also these tests' client.

mod command;
mod health;
mod listening;
mod operations;

use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use ctxpool::testing::Faults;
use ctxpool::{Backend, ControlServer, Runtime};
use serde_json::Value;
use tempfile::TempDir;

/// The command that Cargo built beside this test, or else the one on the PATH. It inherits no address. It has keys
/// and an endpoint on loopback, since without them a URL would send it to a cloud's metadata service.
pub fn ctxpool(arguments: &[&str]) -> Command {
    let built = std::env::current_exe().unwrap().parent().unwrap().with_file_name("ctxpool");
    let mut command = Command::new(if built.is_file() { built } else { "ctxpool".into() });
    command.args(arguments).env_remove("CTXPOOL_CONTROL_ADDRESS");
    command.env("AWS_ENDPOINT_URL", "http://127.0.0.1:1");
    command.envs([("AWS_ACCESS_KEY_ID", "none"), ("AWS_SECRET_ACCESS_KEY", "none")]);
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

#[derive(Debug)]
struct Ended {
    code: i32,
    out: String,
    err: String,
}

fn wait(child: Child) -> Ended {
    let output = child.wait_with_output().unwrap();
    let [out, err] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    Ended { code: output.status.code().unwrap(), out, err }
}

fn run(arguments: &[&str]) -> Ended {
    wait(ctxpool(arguments).spawn().unwrap())
}

impl Ended {
    /// It exited with `code`, and said all of `texts` on one stream or the other.
    #[track_caller]
    fn expect(&self, code: i32, texts: &[&str]) {
        assert_eq!(self.code, code, "{self:?}");
        for text in texts {
            assert!(self.out.contains(text) || self.err.contains(text), "no {text:?} in {self:?}");
        }
    }

    #[track_caller]
    fn json(&self, code: i32) -> Value {
        self.expect(code, &[]);
        serde_json::from_str(&self.out).unwrap()
    }
}

#[track_caller]
fn eventually(mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(20);
    while !condition() {
        assert!(Instant::now() < deadline, "it never happened");
        std::thread::sleep(Duration::from_millis(2));
    }
}

/// A runtime that serves on a socket in a temporary folder, and whose cuts never time out.
struct Served {
    server: ControlServer,
    gpu: Runtime,
    faults: Faults,
    folder: TempDir,
}

impl Served {
    fn on(backend: Backend) -> Served {
        let (faults, folder) = (Faults::new(), tempfile::tempdir().unwrap());
        let gpu = Runtime::builder().backend(backend).faults(&faults).set("cutTimeout", "1h").open().unwrap();
        let server = gpu.serve(&format!("unix:{}/s", folder.path().display()), folder.path().join("root"));
        Served { server: server.unwrap(), gpu, faults, folder }
    }

    fn directory(&self, name: &str) -> PathBuf {
        self.folder.path().join("root").join(name)
    }

    fn start(&self, arguments: &[&str]) -> Child {
        ctxpool(arguments).args(["--address", self.server.address()]).spawn().unwrap()
    }

    fn run(&self, arguments: &[&str]) -> Ended {
        wait(self.start(arguments))
    }

    fn status(&self) -> Value {
        self.run(&["status", "--json"]).json(0)
    }

    #[track_caller]
    fn await_operations(&self, count: usize) {
        eventually(|| self.status()["operations"].as_array().unwrap().len() == count);
    }
}

impl Drop for Served {
    fn drop(&mut self) {
        // A failed test must not leave a call held, which closing would wait for.
        self.faults.heal();
    }
}
