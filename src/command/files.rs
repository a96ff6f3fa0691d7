//! `inspect`, `verify` and `export`, which need nothing but the checkpoint's files.

use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;

use clap::ArgMatches;
use serde_json::{Value, json};

use super::text::{self, Bar, Page, cells};
use super::{Exit, Outcome, Report};
use crate::checkpoint::{self, Generation, VerifyOptions};
use crate::error::{Bytes, Detail};
use crate::store::description::{self, Inspection};
use crate::store::directory::nothing_committed;
use crate::store::export::{self, Unexported};

/// The directory and the generation that were named. With none named, the newest may change meanwhile.
fn named(arguments: &ArgMatches) -> (&Path, Option<u64>) {
    let directory = arguments.get_one::<PathBuf>("directory").expect("clap requires it");
    (directory, arguments.get_one("generation").copied())
}

/// Tells a checkpoint that is missing or damaged from any other failure.
fn classify(error: crate::Error, directory: &Path, wanted: Option<u64>) -> super::Failure {
    let Ok(generations) = checkpoint::generations(directory) else { return error.into() };
    match generations.iter().rfind(|generation| wanted.is_none_or(|wanted| wanted == generation.number)) {
        None if generations.is_empty() => Exit::NoCheckpoint.because(nothing_committed(directory)),
        None => Exit::NoCheckpoint.because(error),
        Some(Generation { problem: Some(_), .. }) => Exit::Unhealthy.because(error),
        Some(_) => error.into(),
    }
}

pub(super) fn inspect(arguments: &ArgMatches) -> Outcome {
    let (directory, wanted) = named(arguments);
    let inspection =
        description::inspect(directory, wanted).map_err(|error| classify(error, directory, wanted))?;
    let generations = checkpoint::generations(directory)?;
    let mut json = json!(inspection);
    json["generation"] = to_json(&inspection.generation);
    json["generations"] = generations.iter().map(to_json).collect();
    Ok(Report { text: describe(&inspection, &generations), json, exit: Exit::Done })
}

fn to_json(generation: &Generation) -> Value {
    let Generation { number, path, created, buffers, bytes, kept, problem } = generation;
    json!({
        "number": number,
        "path": path.to_string_lossy(),
        "created_unix_ms": created.duration_since(UNIX_EPOCH).unwrap_or_default().as_millis() as u64,
        "buffers": buffers,
        "bytes": bytes,
        "kept": kept,
        "problem": problem,
    })
}

fn describe(inspection: &Inspection, generations: &[Generation]) -> Page {
    let Inspection { generation, ctxpool_version, backend, format_version, scope, .. } = inspection;
    let mut page = Page::of(&format!(
        "Generation {}: {} in {}, at {}",
        generation.number,
        text::contents(generation.buffers as u64, generation.bytes),
        text::count(inspection.shards.len() as u64, "shard"),
        generation.path.display()
    ));
    let what = if scope.is_empty() { "the whole runtime".into() } else { format!("scope \"{scope}\"") };
    page.line(&format!(
        "Taken of {what} by ctxpool {ctxpool_version} on the {backend} back end, in format {format_version}"
    ));
    page.table(
        &["GENERATION", "TAKEN", "BUFFERS", "SIZE", "NOTE"],
        generations.iter().map(|it| match &it.problem {
            Some(problem) => cells![it.number, "?", "?", "?", problem],
            None => {
                let note = if it.kept { "kept" } else { "" };
                cells![it.number, text::utc(it.created), it.buffers, Bytes(it.bytes), note]
            }
        }),
    );
    page.table(
        &["DEVICE", "NAME", "MEMORY"],
        inspection
            .devices
            .iter()
            .enumerate()
            .map(|(index, it)| cells![index, it.name, Bytes(it.total_memory)]),
    );
    page.table(
        &["BUFFER", "TYPE", "SHAPE", "SIZE", "DEVICE"],
        (inspection.buffers.iter())
            .map(|it| cells![it.name, it.dtype, format!("{:?}", it.shape), Bytes(it.bytes), it.device]),
    );
    page.table(&["STATE", "SIZE"], inspection.state.iter().map(|(name, &bytes)| cells![name, Bytes(bytes)]));
    page.table(&["KERNEL"], inspection.kernels.iter().map(|name| cells![name]));
    page
}

pub(super) fn verify(arguments: &ArgMatches) -> Outcome {
    let (directory, wanted) = named(arguments);
    let bar = Bar::new("verifying");
    let options = VerifyOptions { generation: wanted, ..VerifyOptions::new() };
    let found = checkpoint::verify_with(
        directory,
        &options.progress(move |it| bar.show(it.done_bytes, it.total_bytes)),
    )
    .map_err(|error| classify(error, directory, wanted))?;
    let whole = found.damage.is_empty();
    let mut text = Page::of(&format!(
        "Generation {} is {}: checked {} in {}, in {}",
        found.generation,
        if whole { "whole" } else { "DAMAGED" },
        Bytes(found.bytes),
        text::count(found.files as u64, "file"),
        text::millis(found.elapsed.as_secs_f64() * 1000.0)
    ));
    text.table(&["FILE", "PROBLEM"], found.damage.iter().map(|damage| cells![damage.file, damage.problem]));
    let damage = found.damage.iter().map(|it| json!({ "file": it.file, "problem": it.problem }));
    let json = json!({
        "generation": found.generation,
        "whole": whole,
        "files": found.files,
        "bytes": found.bytes,
        "elapsed_seconds": found.elapsed.as_secs_f64(),
        "damage": damage.collect::<Value>(),
    });
    Ok(Report { text, json, exit: Exit::healthy_if(whole) })
}

pub(super) fn export(arguments: &ArgMatches) -> Outcome {
    let (directory, wanted) = named(arguments);
    let (file, bar) =
        (arguments.get_one::<PathBuf>("file").expect("clap requires it"), Bar::new("exporting"));
    let exported = export::export(directory, wanted, file, &|it| bar.show(it.done_bytes, it.total_bytes));
    let Generation { number, buffers, bytes, .. } = exported.map_err(|failure| match failure {
        Unexported::Damaged(error) if error.detail() == Detail::Unserved => error.into(),
        Unexported::Damaged(error) => Exit::Unhealthy.because(error),
        Unexported::Other(error) => classify(error, directory, wanted),
    })?;
    let contents = text::contents(buffers as u64, bytes);
    let text = Page::of(&format!("Wrote generation {number} to {}: {contents}", file.display()));
    let json =
        json!({ "generation": number, "file": file.to_string_lossy(), "buffers": buffers, "bytes": bytes });
    Ok(Report { text, json, exit: Exit::Done })
}
