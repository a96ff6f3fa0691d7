//! The command line's grammar and help.

use std::path::PathBuf;

use clap::{Arg, ArgAction, Command, value_parser};

use crate::control::Address;
use crate::runtime::values;

pub(super) const ADDRESS_VARIABLE: &str = "CTXPOOL_CONTROL_ADDRESS";

const EXIT_CODES: &str = "\
Exit codes:
  0  done
  1  the operation failed or was refused
  2  the arguments are wrong
  3  a check found a problem: damage, a poisoned device, or no usable GPU
  4  there is no such checkpoint
  5  the process cannot be reached
  6  --timeout passed";

pub(super) fn command() -> Command {
    let on_disk = |name, about| {
        let directory = directory("The checkpoint directory").value_parser(value_parser!(PathBuf));
        Command::new(name).about(about).args([directory, generation()])
    };
    let in_process = [
        directory("The checkpoint directory: absolute or relative to the server's root, and under it"),
        option("scope", "NAME", "Only this scope, rather than the whole runtime"),
        cut_timeout(),
    ];
    Command::new("ctxpool")
        .version(env!("CARGO_PKG_VERSION"))
        .about("Checks a machine or a checkpoint, and controls a running ctxpool process")
        .after_help(EXIT_CODES)
        .subcommand_required(true)
        .arg_required_else_help(true)
        .arg(flag("json", "Print one JSON object").global(true).display_order(100))
        .subcommands([
            Command::new("doctor").about("Check this machine's GPUs and libraries, and say what to fix"),
            on_disk("inspect", "Describe a checkpoint, from its manifest"),
            on_disk("verify", "Read all of a checkpoint and check it against its checksums"),
            on_disk("export", "Write a checkpoint's buffers as one safetensors file").arg(
                Arg::new("file")
                    .value_name("FILE")
                    .required(true)
                    .value_parser(value_parser!(PathBuf))
                    .help("The file to write, or to replace in one step"),
            ),
            remote("status", "Show a process's health, and who holds its contexts")
                .mut_arg("timeout", |timeout| timeout.default_value("10s")),
            remote("checkpoint", "Have a process write a checkpoint").args(&in_process).args([
                flag("keep", "Have retention spare this generation"),
                option(
                    "retain",
                    "COUNT",
                    "How many generations to leave [default: as the last checkpoint did]",
                )
                .value_parser(value_parser!(u32).range(1..)),
                flag("continuing", "Write only after a generation that the process wrote or restored")
                    .conflicts_with("overwrite"),
                flag("overwrite", "Write even if the process did not write or restore the newest generation"),
            ]),
            remote("restore", "Roll a process back to a checkpoint").args(&in_process).arg(generation()),
            remote("suspend", "Have a process give up its GPU memory, and wait for resume").args([
                option("level", "LEVEL", "Give up ctxpool's buffers, or the whole GPU")
                    .value_parser(["memory", "full"])
                    .ignore_case(true)
                    .default_value("memory"),
                flag("resume-on-demand", "Have the first call that needs a device resume the process"),
                cut_timeout(),
            ]),
            remote("resume", "End a suspension"),
        ])
}

fn remote(name: &'static str, about: &'static str) -> Command {
    let address = option("address", "ADDRESS", "The process's control server: unix:PATH or 127.0.0.1:PORT")
        .short('a')
        .env(ADDRESS_VARIABLE)
        .required(true)
        .value_parser(|text: &str| values::tidy(text).parse::<Address>());
    Command::new(name).about(about).args([address, time("timeout", "Give up after this long, such as 90s")])
}

fn directory(help: &'static str) -> Arg {
    Arg::new("directory").value_name("DIRECTORY").required(true).help(help)
}

fn generation() -> Arg {
    option("generation", "NUMBER", "This generation, rather than the newest").value_parser(value_parser!(u64))
}

fn cut_timeout() -> Arg {
    time("cut-timeout", "How long to wait for open leases [default: the process's cutTimeout]")
}

fn time(name: &'static str, help: &'static str) -> Arg {
    let parse = |text: &str| values::duration(text).map_err(|expected| format!("it must be {expected}"));
    option(name, "TIME", help).value_parser(parse)
}

fn option(name: &'static str, value: &'static str, help: &'static str) -> Arg {
    Arg::new(name).long(name).value_name(value).help(help)
}

fn flag(name: &'static str, help: &'static str) -> Arg {
    Arg::new(name).long(name).action(ArgAction::SetTrue).help(help)
}
