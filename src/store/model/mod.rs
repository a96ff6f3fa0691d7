//! Finds the tensors of someone else's model: one safetensors file, a sharded model's index, or a folder.
//!
//! Such files have no checksums, and may be replaced at any time. So each is opened once, and read through that handle.

mod choice;
pub(crate) mod floats;
mod folder;
pub(super) mod index;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::fs::{self, File};
use super::io::read_bounded;
use super::safetensors::{self, Contents, MAX_HEADER_BYTES, Metadata, Tensor};
use super::shard::Stamp;
use super::typed::check_is_local;
use crate::error::{Error, Result, err};

/// No name appears twice in it.
pub(crate) struct Model {
    pub files: Vec<ModelFile>,
}

/// One file, and the tensors to take from it, each with its offset in the file.
pub(crate) struct ModelFile {
    pub tensors: Vec<(u64, Tensor)>,
    pub metadata: Metadata,
    path: PathBuf,
    file: File,
    inode: u64,
    stamp: Stamp,
}

impl Model {
    /// Reads and checks every header.
    pub fn open(path: &Path) -> Result<Model> {
        check_is_local(path)?;
        let files = if fs::is_dir(path)? {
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
            let is_same = |(_, now): (File, std::fs::Metadata)| {
                (now.ino(), Stamp::of(&now)) == (file.inode, file.stamp)
            };
            if !File::open(&file.path, true).is_ok_and(is_same) {
                return Err(file.changed());
            }
        }
        Ok(())
    }
}

impl ModelFile {
    fn open(path: PathBuf) -> Result<ModelFile> {
        let (file, found) = File::open(&path, true)?;
        let (mut end, Contents { tensors, metadata }) = safetensors::read(&path, &file, found.len())?;
        let place = |tensor: Tensor| {
            end += tensor.bytes;
            (end - tensor.bytes, tensor)
        };
        let tensors = tensors.into_iter().map(place).collect();
        Ok(ModelFile { tensors, metadata, path, file, inode: found.ino(), stamp: Stamp::of(&found) })
    }

    pub fn read(&self, into: &mut [u8], offset: u64) -> Result<()> {
        self.file
            .read(into, into.len(), offset)
            .map_err(|failure| self.check_unwritten().err().unwrap_or(failure.into()))
    }

    /// Fails if someone has written over the file in place since it was opened.
    pub fn check_unwritten(&self) -> Result<()> {
        if Stamp::of(&self.file.metadata()?) == self.stamp { Ok(()) } else { Err(self.changed()) }
    }

    fn changed(&self) -> Error {
        err!(
            Checkpoint,
            "{} changed while it was being loaded; load it again once it is complete",
            self.path.display()
        )
    }
}

fn read_homes(index: &Path) -> Result<BTreeMap<String, String>> {
    index::parse_index(&read_bounded(index, true, MAX_HEADER_BYTES)?)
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
