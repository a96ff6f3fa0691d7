//! Finds the tensors of someone else's model: one safetensors file, a sharded model's index, or a folder.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fmt;
use std::path::{Component, Path, PathBuf};

use serde::Deserialize;
use serde::de::{Deserializer, Error as _, MapAccess, Visitor};

use super::directory::{generation_number, is_shard_name};
use super::fs;
use super::io::read_bounded;
use super::safetensors::{self, MAX_HEADER_BYTES, Tensor};
use crate::error::{Result, ensure, err};

const INDEX_SUFFIX: &str = ".safetensors.index.json";

/// One file, and the tensors to take from it, each with its offset in the file.
pub(crate) struct ModelFile {
    pub path: PathBuf,
    pub tensors: Vec<(u64, Tensor)>,
}

/// Reads and checks every header. No name appears twice in the answer.
pub(crate) fn read(path: &Path) -> Result<Vec<ModelFile>> {
    let files = if fs::is_dir(path)? {
        read_folder(path)?
    } else if path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("json")) {
        read_index(path)?
    } else {
        vec![read_file(path.to_owned())?]
    };
    let mut homes = HashMap::new();
    for file in &files {
        for (_, Tensor { name, .. }) in &file.tensors {
            if let Some(other) = homes.insert(name, &file.path) {
                return Err(err!(
                    Checkpoint,
                    "{name:?} is in both {} and {}; name the one file or index to load",
                    other.display(),
                    file.path.display()
                ));
            }
        }
    }
    Ok(files)
}

fn read_file(path: PathBuf) -> Result<ModelFile> {
    let (mut end, tensors) = safetensors::read(&path)?;
    let place = |tensor: Tensor| {
        end += tensor.bytes;
        (end - tensor.bytes, tensor)
    };
    Ok(ModelFile { path, tensors: tensors.into_iter().map(place).collect() })
}

fn read_folder(folder: &Path) -> Result<Vec<ModelFile>> {
    let mut names = fs::list(folder)?;
    // Hidden files include the `._` companions that macOS leaves beside real ones.
    names.retain(|name| !name.starts_with('.'));
    names.sort();
    ensure!(
        !names.iter().any(|name| is_shard_name(name) || generation_number(name).is_some()),
        Checkpoint,
        "{} holds a checkpoint rather than a model; restore it instead",
        folder.display()
    );
    match &names.iter().filter(|name| name.ends_with(INDEX_SUFFIX)).collect::<Vec<_>>()[..] {
        [] => {}
        [index] => return read_index(&folder.join(index)),
        many => {
            return Err(err!(Checkpoint, "{} has several indexes, {many:?}; name one", folder.display()));
        }
    }
    names.retain(|name| name.ends_with(".safetensors"));
    ensure!(!names.is_empty(), Checkpoint, "{} has no .safetensors file and no index", folder.display());
    for (stem, count) in names.iter().filter_map(|name| series(name)) {
        let found = names.iter().filter(|name| series(name) == Some((stem, count))).count();
        ensure!(
            found >= count,
            Checkpoint,
            "{} has {found} of the {count} files of {stem:?}",
            folder.display()
        );
    }
    names.iter().map(|name| read_file(folder.join(name))).collect()
}

/// `("model", 3)` for `model-00001-of-00003.safetensors`.
fn series(name: &str) -> Option<(&str, usize)> {
    let (front, count) = name.strip_suffix(".safetensors")?.rsplit_once("-of-")?;
    Some((front.rsplit_once('-')?.0, count.parse().ok()?))
}

fn read_index(path: &Path) -> Result<Vec<ModelFile>> {
    let homes = parse_index(&read_bounded(path, true, MAX_HEADER_BYTES)?)
        .map_err(|why| err!(Checkpoint, "{} is not a valid model index: {why}", path.display()))?;
    let mut missing: BTreeMap<&String, &String> = homes.iter().collect();
    let mut files = Vec::new();
    for name in homes.values().collect::<BTreeSet<_>>() {
        let mut file = read_file(path.with_file_name(name))?;
        file.tensors.retain(|(_, tensor)| homes.get(&tensor.name).is_none_or(|home| home == name));
        for (_, tensor) in &file.tensors {
            missing.remove(&tensor.name);
        }
        files.push(file);
    }
    match missing.pop_first() {
        Some((name, home)) => {
            Err(err!(Checkpoint, "{} puts {name:?} in {home:?}, which does not hold it", path.display()))
        }
        None => Ok(files),
    }
}

/// Each tensor's file, which is sure to lie under the index's folder.
pub(super) fn parse_index(text: &[u8]) -> Result<BTreeMap<String, String>, String> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: Homes,
    }
    if text.starts_with(b"\xff\xfe") || text.starts_with(b"\xfe\xff") {
        return Err("it is UTF-16; save it as UTF-8".into());
    }
    let text = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text);
    let Homes(homes) = serde_json::from_slice::<Index>(text).map_err(|error| error.to_string())?.weight_map;
    let inside = |file: &str| {
        let mut steps = Path::new(file).components();
        !file.is_empty() && steps.all(|step| matches!(step, Component::Normal(_) | Component::CurDir))
    };
    match homes.values().find(|file| !inside(file)) {
        Some(file) => Err(format!("{file:?} is not a file inside the model's folder")),
        None if homes.is_empty() => Err("its weight_map is empty".into()),
        None => Ok(homes),
    }
}

/// A `weight_map` that gives no tensor two homes.
#[derive(Default)]
struct Homes(BTreeMap<String, String>);

impl<'de> Deserialize<'de> for Homes {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Homes, D::Error> {
        from.deserialize_map(Homes::default())
    }
}

impl<'de> Visitor<'de> for Homes {
    type Value = Homes;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object from tensor names to file names")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Homes, A::Error> {
        while let Some((name, file)) = map.next_entry::<String, String>()? {
            if self.0.get(&name).is_some_and(|other| *other != file) {
                return Err(A::Error::custom(format!("{name:?} is put in two files")));
            }
            self.0.insert(name, file);
        }
        Ok(self)
    }
}
