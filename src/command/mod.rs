//! The `ctxpool` command. It is part of the library so that it can use the crate's internals, and is no part of
//! the API.
//!
//! A subcommand prints nothing itself. It returns a `Report`, as text and as JSON, so that both forms are
//! escaped in one place and give the same exit code.

mod arguments;
mod doctor;
mod files;
mod remote;
mod status;
mod text;

use std::io::Write;
use std::process::ExitCode;

use serde_json::{Value, json};

/// The exit codes, which scripts rely on. `arguments::EXIT_CODES` describes them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Exit {
    Done = 0,
    Failed = 1,
    Usage = 2,
    Unhealthy = 3,
    NoCheckpoint = 4,
    Unreachable = 5,
    TimedOut = 6,
}

struct Report {
    text: text::Page,
    json: Value,
    exit: Exit,
}

struct Failure {
    message: String,
    exit: Exit,
}

type Outcome<T = Report> = Result<T, Failure>;

impl Exit {
    fn because(self, message: impl ToString) -> Failure {
        Failure { message: message.to_string(), exit: self }
    }

    fn healthy_if(healthy: bool) -> Exit {
        if healthy { Exit::Done } else { Exit::Unhealthy }
    }
}

impl From<crate::Error> for Failure {
    fn from(error: crate::Error) -> Failure {
        Exit::Failed.because(error)
    }
}

/// Runs the command that this process's arguments name.
pub fn main() -> ExitCode {
    let matches = arguments::command().try_get_matches().unwrap_or_else(|error| {
        if error.use_stderr() && std::env::args_os().any(|argument| argument == "--json") {
            let json = failure_json(error.to_string().trim_end(), Exit::Usage);
            let _ = std::io::stdout().write_all(text::json(&json).as_bytes());
        }
        error.exit()
    });
    let (name, arguments) = matches.subcommand().expect("clap requires one");
    let outcome = match name {
        "doctor" => doctor::run(),
        "inspect" => files::inspect(arguments),
        "verify" => files::verify(arguments),
        "export" => files::export(arguments),
        _ => remote::run(name, arguments),
    };
    let Report { text, json, mut exit } = outcome.unwrap_or_else(|Failure { message, exit }| {
        complain(&message);
        Report { text: text::Page::default(), json: failure_json(&message, exit), exit }
    });
    let output = if arguments.get_flag("json") { text::json(&json) } else { text.into_string() };
    // A reader such as `head` may have left, which changes nothing about the outcome.
    if let Err(cause) = std::io::stdout().write_all(output.as_bytes())
        && cause.kind() != std::io::ErrorKind::BrokenPipe
    {
        complain(&format!("cannot write the output: {cause}"));
        exit = Exit::Failed;
    }
    ExitCode::from(exit as u8)
}

fn failure_json(message: &str, exit: Exit) -> Value {
    json!({"error": message, "exit_code": exit as u8})
}

fn complain(message: &str) {
    let _ = writeln!(std::io::stderr(), "ctxpool: {}", text::printable(message));
}
