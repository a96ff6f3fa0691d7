//! Safetensors headers: an 8-byte length, then JSON that places each tensor in the data that follows.
//!
//! The `safetensors` crate wants a whole file in memory, and these files are streamed.

use std::collections::HashSet;
use std::fmt::{self, Write};
use std::path::Path;

use serde::de::{Deserializer, Error as _, MapAccess, Visitor};
use serde::{Deserialize, Serialize};

use super::fs::File;
use super::io::BLOCK;
use super::manifest::{dtype_name, to_json};
use crate::dtype::DType;
use crate::error::{Result, ensure, err};

/// The limit that the reference implementation sets.
pub(crate) const MAX_HEADER_BYTES: u64 = 100_000_000;
/// The one key of a header that cannot name a tensor.
const METADATA: &str = "__metadata__";

/// One tensor. Tensors lie back to back, in the order of their list.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Tensor {
    pub name: String,
    pub dtype: DType,
    pub shape: Vec<u64>,
    pub bytes: u64,
}

#[derive(Serialize, Deserialize)]
struct Entry<Shape> {
    #[serde(with = "dtype_name")]
    dtype: DType,
    shape: Shape,
    data_offsets: (u64, u64),
}

#[derive(Default, Serialize, Deserialize)]
struct Metadata {
    /// Transformers refuses a file whose metadata does not give a layout that it knows. This one is row-major.
    #[serde(skip_deserializing)]
    format: &'static str,
    /// The name under which a buffer called `__metadata__` is stored.
    #[serde(rename = "ctxpool.metadata_tensor", skip_serializing_if = "Option::is_none")]
    alias: Option<String>,
}

/// The bytes that come before the data, padded with spaces so that the data starts on a block.
pub(crate) fn render(tensors: &[Tensor]) -> Result<Vec<u8>> {
    let alias = tensors.iter().any(|tensor| tensor.name == METADATA).then(|| {
        let mut alias = format!("{METADATA}~");
        while tensors.iter().any(|tensor| tensor.name == alias) {
            alias.push('~');
        }
        alias
    });
    let metadata = Metadata { format: "pt", alias };
    let mut json = format!("{{\"{METADATA}\":{}", to_json(&metadata));
    let mut offset = 0;
    for Tensor { name, dtype, shape, bytes } in tensors {
        let name = metadata.alias.as_ref().filter(|_| name == METADATA).unwrap_or(name);
        let entry = Entry { dtype: *dtype, shape, data_offsets: (offset, offset + bytes) };
        let _ = write!(json, ",{}:{}", to_json(name), to_json(&entry));
        offset += bytes;
    }
    json.push('}');

    let total = (8 + json.len()).next_multiple_of(BLOCK);
    ensure!(
        total as u64 <= MAX_HEADER_BYTES,
        Checkpoint,
        "{} tensors need a header of {total} bytes, over the {MAX_HEADER_BYTES} that safetensors allows",
        tensors.len()
    );
    let mut header = Vec::with_capacity(total);
    header.extend((total as u64 - 8).to_le_bytes());
    header.extend(json.as_bytes());
    header.resize(total, b' ');
    Ok(header)
}

/// Reads the header of anyone's file: where the data starts, and the tensors in the file's order.
pub(crate) fn read(path: &Path) -> Result<(u64, Vec<Tensor>)> {
    let invalid = |why: String| err!(Checkpoint, "{} is not a valid safetensors file: {why}", path.display());
    let (file, metadata) = File::open(path, true)?;
    let Some(rest) = metadata.len().checked_sub(8) else {
        return Err(invalid(format!("it has only {} bytes", metadata.len())));
    };
    let mut prefix = [0; 8];
    file.read(&mut prefix, 8, 0)?;
    let length = u64::from_le_bytes(prefix);
    if length > MAX_HEADER_BYTES.min(rest) {
        return Err(invalid(match &prefix {
            b"version " => "it is a Git LFS pointer; fetch the real file with `git lfs pull`".into(),
            [b'P', b'K', 3, 4, ..] => "it is a zip archive, such as torch.save writes; convert it".into(),
            _ if length > MAX_HEADER_BYTES => {
                format!("its header claims {length} bytes, over the limit of {MAX_HEADER_BYTES}")
            }
            _ => format!("its header claims {length} bytes, and only {rest} follow"),
        }));
    }
    let mut json = vec![0; length as usize];
    file.read(&mut json, length as usize, 8)?;
    Ok((8 + length, parse(&json, rest - length).map_err(invalid)?))
}

pub(super) fn parse(json: &[u8], data_bytes: u64) -> Result<Vec<Tensor>, String> {
    let Header { metadata, mut entries } = serde_json::from_slice(json).map_err(|error| error.to_string())?;
    let mut names = HashSet::with_capacity(entries.len());
    if let Some((name, _)) = entries.iter().find(|(name, _)| !names.insert(name)) {
        return Err(format!("{name:?} appears twice"));
    }
    entries.sort_by_key(|(_, entry)| entry.data_offsets);

    let (mut tensors, mut end) = (Vec::with_capacity(entries.len()), 0);
    for (name, Entry { dtype, shape, data_offsets: (from, to) }) in entries {
        let bytes = dtype.bytes_for(&shape).map_err(|why| format!("{name:?}: {why}"))?;
        if from != end {
            return Err(format!("{name:?} starts at byte {from}, and the tensor before it ends at {end}"));
        }
        if to.checked_sub(from) != Some(bytes) {
            return Err(format!(
                "{name:?} is {dtype} {shape:?}, {bytes} bytes, but lies from {from} to {to}"
            ));
        }
        end = to;
        let name = if metadata.alias.as_ref() == Some(&name) { METADATA.into() } else { name };
        tensors.push(Tensor { name, dtype, shape, bytes });
    }
    if end != data_bytes {
        let hint = if end > data_bytes { "; it may be truncated" } else { "" };
        return Err(format!("its tensors claim {end} bytes, and it holds {data_bytes}{hint}"));
    }
    Ok(tensors)
}

/// A header as it stands, repeated names included, which a map would hide.
#[derive(Default)]
struct Header {
    metadata: Metadata,
    entries: Vec<(String, Entry<Vec<u64>>)>,
}

impl<'de> Deserialize<'de> for Header {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Header, D::Error> {
        from.deserialize_map(Header::default())
    }
}

impl<'de> Visitor<'de> for Header {
    type Value = Header;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object of tensors")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Header, A::Error> {
        while let Some(name) = map.next_key::<String>()? {
            if name == METADATA {
                self.metadata = map.next_value::<Option<Metadata>>()?.unwrap_or_default();
            } else {
                let entry = map.next_value().map_err(|why| A::Error::custom(format!("{name:?}: {why}")))?;
                self.entries.push((name, entry));
            }
        }
        Ok(self)
    }
}
