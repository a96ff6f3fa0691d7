//! Which of a folder's files are the model. Where that is in doubt, or some are missing, it is refused.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::{Path, PathBuf};

use super::source::source_of;
use super::{ModelFile, read_homes, read_index};
use crate::error::{Result, ensure, err};
use crate::store::directory::{HEAD, generation_number, is_shard_name};
use crate::store::io::PIECE;

const WEIGHTS: &str = ".safetensors";
const PLAIN_INDEX: &str = ".safetensors.index.json";
/// What download tools put after the name of a file that is not all there.
const UNFINISHED: [&str; 8] =
    ["aria2", "crdownload", "download", "filepart", "incomplete", "part", "partial", "tmp"];

pub(super) fn read(folder: &Path) -> Result<Vec<ModelFile>> {
    let names = visible_names(folder)?;
    ensure!(
        !names.iter().any(|name| is_shard_name(name) || generation_number(name).is_some() || name == HEAD),
        Checkpoint,
        "{} holds a checkpoint rather than a model; restore it instead",
        folder.display()
    );
    check_nothing_is_passed_over(folder, &names)?;
    let weights: Vec<&str> = names.iter().map(String::as_str).filter(|name| is_weights(name)).collect();
    let (plain, variants): (Vec<&String>, Vec<&String>) =
        names.iter().filter(|name| is_index(name)).partition(|name| name.ends_with(PLAIN_INDEX));
    match (&plain[..], &variants[..]) {
        ([index], others) | ([], [index, others @ ..]) if plain.len() == 1 || others.is_empty() => {
            read_indexed(folder, index, others, &weights)
        }
        ([], []) => {
            ensure!(
                !weights.is_empty(),
                Checkpoint,
                "{} has no .safetensors file and no index",
                folder.display()
            );
            check_series(folder, &weights)?;
            weights.iter().map(|name| ModelFile::open(folder.join(name))).collect()
        }
        _ => Err(err!(
            Checkpoint,
            "{} has several indexes, {:?}; name one",
            folder.display(),
            [plain, variants].concat()
        )),
    }
}

/// Hidden files include the `._` companions that macOS leaves beside real ones.
fn visible_names(folder: &Path) -> Result<Vec<String>> {
    let mut names = source_of(folder)?.list(folder)?;
    names.retain(|name| !name.starts_with('.'));
    names.sort();
    Ok(names)
}

fn is_weights(name: &str) -> bool {
    name.trim_end().to_ascii_lowercase().ends_with(WEIGHTS)
}

fn is_pickled(name: &str) -> bool {
    [".bin", ".pt", ".pth"].iter().any(|ending| name.ends_with(ending))
}

/// A variant, such as `fp16`, has come both before and after `index`.
fn is_index(name: &str) -> bool {
    name.split_once(".safetensors.")
        .is_some_and(|(_, rest)| rest.ends_with(".json") && rest.split('.').any(|it| it == "index"))
}

fn check_nothing_is_passed_over(folder: &Path, names: &[String]) -> Result<()> {
    for name in names {
        // wget numbers a second download of one name.
        let is_unfinished = name.rsplit_once('.').is_some_and(|(front, last)| {
            is_weights(front) && (UNFINISHED.contains(&last) || last.parse::<u8>().is_ok())
        });
        ensure!(
            !is_unfinished,
            Checkpoint,
            "{} has {name:?}, which looks like a download that is unfinished or repeated; finish or remove it, or name \
             the file or index to load",
            folder.display()
        );
        // sentence-transformers keeps each further module in a folder such as 2_Dense.
        let is_module = name.split_once('_').is_some_and(|(number, _)| number.parse::<u8>().is_ok());
        let inner = folder.join(name);
        let is_module = is_module && source_of(folder)?.is_folder(&inner)?;
        ensure!(
            !(is_module && visible_names(&inner)?.iter().any(|it| is_weights(it) || is_pickled(it))),
            Checkpoint,
            "{} has more of the model in {name:?}; name each file, and load it into a scope of its own",
            folder.display()
        );
    }
    Ok(())
}

/// `("model-", 1, 3, ".fp16.safetensors")` for `model-00001-of-00003.fp16.safetensors`.
fn place_in_series(name: &str) -> Option<(&str, u64, u64, &str)> {
    let (front, back) = ["-of-", "_of_"].iter().find_map(|word| name.rsplit_once(word))?;
    let is_digit = |c: char| c.is_ascii_digit();
    let (stem, ending) = (front.trim_end_matches(is_digit), back.trim_start_matches(is_digit));
    Some((stem, front[stem.len()..].parse().ok()?, back[..back.len() - ending.len()].parse().ok()?, ending))
}

/// A series counts up to its last number. Most start at 1, and gpt-oss's at 0.
fn check_series(folder: &Path, weights: &[&str]) -> Result<()> {
    let mut series = BTreeMap::<_, BTreeSet<u64>>::new();
    for (stem, number, last, ending) in weights.iter().filter_map(|name| place_in_series(name)) {
        series.entry((stem, last, ending)).or_default().insert(number);
    }
    for ((stem, last, ending), numbers) in series {
        if let Some(missing) = (1..=last).find(|number| !numbers.contains(number)) {
            let found = numbers.iter().filter(|number| (1..=last).contains(number)).count();
            return Err(err!(
                Checkpoint,
                "{} has {found} of the {last} files of \"{stem}*{ending}\": number {missing} is missing",
                folder.display()
            ));
        }
    }
    Ok(())
}

/// Any file that neither this index nor another variant's lists has to be a copy of the same weights.
fn read_indexed(
    folder: &Path,
    index: &str,
    variants: &[&String],
    weights: &[&str],
) -> Result<Vec<ModelFile>> {
    let files = read_index(&folder.join(index))?;
    check_series(
        folder,
        &files.iter().filter_map(|file| file.path.file_name()?.to_str()).collect::<Vec<_>>(),
    )?;
    let mut listed: BTreeSet<PathBuf> = files.iter().map(|file| file.path.clone()).collect();
    for variant in variants {
        listed.extend(read_homes(&folder.join(variant))?.values().map(|name| folder.join(name)));
    }
    for name in weights.iter().filter(|name| !listed.contains(&folder.join(name))) {
        // Mistral's models come with such a file, in which the tensors have other names. It is often left undownloaded.
        let may_have_others = name.starts_with("consolidated");
        let is_pointer = || {
            source_of(folder)
                .and_then(|it| it.read(&folder.join(name), 1024))
                .is_ok_and(|it| it.starts_with(b"version https://git-lfs"))
        };
        if (may_have_others && is_pointer()) || is_unsharded_variant(name, index) {
            continue;
        }
        ensure!(
            agrees(&ModelFile::open(folder.join(name))?, &files, may_have_others)?,
            Checkpoint,
            "{} has both {index:?} and {name:?}, which differ; name the one to load, or remove the other",
            folder.display()
        );
    }
    Ok(files)
}

/// Such as `model.fp16.safetensors` beside `model.safetensors.index.json`. Any other word may mean a newer version.
fn is_unsharded_variant(name: &str, index: &str) -> bool {
    let variant =
        || name.strip_prefix(index.strip_suffix(PLAIN_INDEX)?)?.strip_prefix('.')?.strip_suffix(WEIGHTS);
    variant().is_some_and(|it| ["fp8", "fp16", "bf16", "fp32", "ema", "non_ema"].contains(&it))
}

fn agrees(copy: &ModelFile, files: &[ModelFile], may_have_others: bool) -> Result<bool> {
    let places =
        files.iter().flat_map(|file| file.tensors.iter().map(move |(at, it)| (&it.name, (file, *at, it))));
    let (places, mut pieces): (HashMap<_, _>, _) = (places.collect(), [vec![0; PIECE], vec![0; PIECE]]);
    for (copy_at, tensor) in &copy.tensors {
        let (file, at) = match places.get(&tensor.name) {
            Some(&(file, at, own)) if own == tensor => (file, at),
            found if may_have_others && found.is_none_or(|(.., own)| own.dtype != tensor.dtype) => continue,
            _ => return Ok(false),
        };
        if tensor.bytes == 0 {
            continue;
        }
        let (mut own, mut copied) =
            (file.reader(at..at + tensor.bytes)?, copy.reader(*copy_at..copy_at + tensor.bytes)?);
        for offset in (0..tensor.bytes).step_by(PIECE) {
            let count = (tensor.bytes - offset).min(PIECE as u64) as usize;
            let [ours, theirs] = pieces.each_mut().map(|piece| &mut piece[..count]);
            own.read(ours).and_then(|()| copied.read(theirs))?;
            if ours != theirs {
                return Ok(false);
            }
        }
    }
    Ok(true)
}
