//! Finds the tensors of someone else's model: one safetensors file, a sharded model's index, or a folder.
//!
//! Such files have no checksums, and may be replaced at any time. So each is opened once, and read through that handle.

mod choice;
pub(crate) mod floats;
mod folder;
pub(super) mod index;
#[cfg(feature = "object-stores")]
mod objects;
mod source;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Range;
use std::path::{Path, PathBuf};

use source::{FileVersion, source_of};

use super::contract::ByteSource;
use super::fs::IoFailure;
use super::safetensors::{self, Header, MAX_HEADER_BYTES, Metadata, Tensor};
use super::url::Url;
use crate::error::{Detail, Error, Result, err};

/// No name appears twice in it.
pub(crate) struct Model {
    pub files: Vec<ModelFile>,
}

/// One file, and the tensors to take from it, each with its offset in the file.
pub(crate) struct ModelFile {
    pub tensors: Vec<(u64, Tensor)>,
    pub metadata: Metadata,
    path: PathBuf,
    version: Box<dyn FileVersion>,
}

impl Model {
    /// Reads and checks every header.
    pub fn open(path: &Path) -> Result<Model> {
        let path = &Url::parse(path)?.map_or_else(|| path.to_owned(), |url| url.to_path());
        let files = if source_of(path)?.is_folder(path)? {
            folder::read(path)?
        } else if path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("json")) {
            read_index(path)?
        } else {
            vec![ModelFile::open(path.to_owned())?]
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
        Ok(Model { files })
    }

    /// Once it has been read: fails if one of several files has been replaced, since the others may have been too
    /// before they were opened.
    pub fn check_one_version(&self) -> Result<()> {
        for file in self.files.iter().filter(|_| self.files.len() > 1) {
            match source_of(&file.path)?.open(&file.path) {
                Ok(now) if now.identity() == file.version.identity() => {}
                Err(error) if error.detail() == Detail::Unserved => return Err(error),
                _ => return Err(file.changed()),
            }
        }
        Ok(())
    }
}

impl ModelFile {
    fn open(path: PathBuf) -> Result<ModelFile> {
        let version = source_of(&path)?.open(&path)?;
        let bytes = version.identity().1.bytes();
        let (mut end, Header { tensors, metadata }) =
            safetensors::read(&path, &mut *version.input(0..bytes)?, bytes)?;
        let place = |tensor: Tensor| {
            end += tensor.bytes;
            (end - tensor.bytes, tensor)
        };
        let tensors = tensors.into_iter().map(place).collect();
        Ok(ModelFile { tensors, metadata, path, version })
    }

    pub fn is_remote(&self) -> bool {
        matches!(Url::parse(&self.path), Ok(Some(_)))
    }

    /// Starts to read a range that is not empty.
    pub fn reader(&self, range: Range<u64>) -> Result<RangeReader<'_>> {
        let input = self.version.input(range.clone()).map_err(|failure| self.explain(failure))?;
        Ok(RangeReader { file: self, input, left: range })
    }

    fn explain(&self, failure: IoFailure) -> Error {
        if self.version.was_overwritten(true).unwrap_or(false) { self.changed() } else { failure.into() }
    }

    /// Fails if someone has written over the file in place since it was opened.
    fn check_unwritten(&self) -> Result<()> {
        if self.version.was_overwritten(false)? { Err(self.changed()) } else { Ok(()) }
    }

    fn changed(&self) -> Error {
        err!(
            Checkpoint,
            "{} changed while it was being loaded; load it again once it is complete",
            self.path.display()
        )
    }
}

/// Reads a range of a model's file. Only the last read checks that the file was not overwritten meanwhile.
pub(crate) struct RangeReader<'a> {
    file: &'a ModelFile,
    input: Box<dyn ByteSource + 'a>,
    left: Range<u64>,
}

impl RangeReader<'_> {
    /// Fills `into`.
    pub fn read(&mut self, into: &mut [u8]) -> Result<()> {
        self.input.read(into, into.len(), self.left.start).map_err(|failure| self.file.explain(failure))?;
        self.left.start += into.len() as u64;
        if self.left.is_empty() { self.file.check_unwritten() } else { Ok(()) }
    }
}

fn read_homes(index: &Path) -> Result<BTreeMap<String, String>> {
    index::parse_index(&source_of(index)?.read(index, MAX_HEADER_BYTES)?)
        .map_err(|why| err!(Checkpoint, "{} is not a valid model index: {why}", index.display()))
}

fn read_index(path: &Path) -> Result<Vec<ModelFile>> {
    let homes = read_homes(path)?;
    let mut missing: BTreeMap<&String, &String> = homes.iter().collect();
    let mut files = Vec::new();
    for name in homes.values().collect::<BTreeSet<_>>() {
        let mut file = ModelFile::open(path.with_file_name(name))?;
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
