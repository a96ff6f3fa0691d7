//! Safetensors headers: an 8-byte length, then JSON that places each tensor in the data that follows.
//!
//! The `safetensors` crate wants a whole file in memory, and these files are streamed.

use std::collections::{BTreeMap, HashSet};
use std::fmt::{self, Write};
use std::path::Path;

use serde::de::{Deserializer, Error as _, MapAccess, Visitor};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::contract::ByteSource;
use super::io::BLOCK;
use super::manifest::{BufferRecord, bounded_shape, dtype_name, to_json};
use crate::dtype::DType;
use crate::error::{Result, ensure, err};
use crate::prefix::check_name;

/// The limit that the reference implementation sets.
pub(crate) const MAX_HEADER_BYTES: u64 = 100_000_000;
/// The one key of a header that cannot name a tensor.
const METADATA: &str = "__metadata__";
/// In the metadata: the name under which a buffer called `__metadata__` is stored.
const ALIAS: &str = "ctxpool.metadata_tensor";

/// One tensor. Tensors lie back to back, in the order of their list.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Tensor {
    pub name: String,
    pub dtype: DType,
    pub shape: Vec<u64>,
    pub bytes: u64,
}

impl From<&BufferRecord> for Tensor {
    fn from(it: &BufferRecord) -> Tensor {
        Tensor { name: it.name.to_string(), dtype: it.dtype, shape: it.shape.clone(), bytes: it.bytes }
    }
}

/// What a file says of itself. Python's `save_model` lists a tied tensor's other names here, each with the stored one.
pub(crate) type Metadata = BTreeMap<String, String>;

#[derive(Serialize, Deserialize)]
struct HeaderEntry {
    #[serde(with = "dtype_name")]
    dtype: DType,
    #[serde(deserialize_with = "bounded_shape")]
    shape: Vec<u64>,
    data_offsets: (u64, u64),
}

/// What a header holds.
pub(crate) struct Header {
    /// In the file's order.
    pub tensors: Vec<Tensor>,
    pub metadata: Metadata,
}

/// The bytes that come before the data, padded with spaces so that the data starts on a block.
pub(crate) fn render(tensors: &[Tensor], mut metadata: Metadata) -> Result<Vec<u8>> {
    let alias = tensors.iter().any(|tensor| tensor.name == METADATA).then(|| {
        let mut alias = format!("{METADATA}~");
        while tensors.iter().any(|tensor| tensor.name == alias) {
            alias.push('~');
        }
        alias
    });
    metadata.extend(alias.clone().map(|alias| (ALIAS.into(), alias)));
    // Transformers refuses a file whose metadata does not give a layout that it knows. This one is row-major.
    metadata.entry("format".into()).or_insert_with(|| "pt".into());
    let mut json = format!("{{\"{METADATA}\":{}", to_json(&metadata));
    let mut offset = 0;
    for Tensor { name, dtype, shape, bytes } in tensors {
        let name = alias.as_ref().filter(|_| name == METADATA).unwrap_or(name);
        let entry =
            HeaderEntry { dtype: *dtype, shape: shape.clone(), data_offsets: (offset, offset + bytes) };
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

/// Reads the header of anyone's file of `bytes`, and says where the data starts.
pub(crate) fn read(path: &Path, file: &mut dyn ByteSource, bytes: u64) -> Result<(u64, Header)> {
    let invalid = |why: String| err!(Checkpoint, "{} is not a valid safetensors file: {why}", path.display());
    let Some(rest) = bytes.checked_sub(8) else {
        return Err(invalid(format!("it has only {bytes} bytes")));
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

pub(super) fn parse(json: &[u8], data_bytes: u64) -> Result<Header, String> {
    let RawHeader { mut metadata, mut entries } =
        serde_json::from_slice(json).map_err(|error| error.to_string())?;
    let alias = metadata.remove(ALIAS);
    let mut names = HashSet::with_capacity(entries.len());
    if let Some((name, _)) = entries.iter().find(|(name, _)| !names.insert(name)) {
        return Err(format!("{name:?} appears twice"));
    }
    entries.sort_by_key(|(_, entry)| entry.data_offsets);

    let (mut tensors, mut end) = (Vec::with_capacity(entries.len()), 0);
    for (name, HeaderEntry { dtype, shape, data_offsets: (from, to) }) in entries {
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
        let name = if alias.as_ref() == Some(&name) { METADATA.into() } else { name };
        tensors.push(Tensor { name, dtype, shape, bytes });
    }
    if end != data_bytes {
        let hint = if end > data_bytes { "; it may be truncated" } else { "" };
        return Err(format!("its tensors claim {end} bytes, and it holds {data_bytes}{hint}"));
    }
    Ok(Header { tensors, metadata })
}

/// A header as it stands, repeated names included, which a map would hide.
#[derive(Default)]
struct RawHeader {
    metadata: Metadata,
    entries: Vec<(String, HeaderEntry)>,
}

impl<'de> Deserialize<'de> for RawHeader {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<RawHeader, D::Error> {
        from.deserialize_map(RawHeader::default())
    }
}

impl<'de> Visitor<'de> for RawHeader {
    type Value = RawHeader;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object of tensors")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<RawHeader, A::Error> {
        while let Some(name) = map.next_key::<String>()? {
            if name == METADATA {
                // The format allows only text, but other values do no harm.
                let values = map.next_value::<Option<BTreeMap<String, Box<RawValue>>>>()?.unwrap_or_default();
                let text =
                    |(key, value): (_, Box<RawValue>)| Some((key, serde_json::from_str(value.get()).ok()?));
                self.metadata = values.into_iter().filter_map(text).collect();
            } else {
                check_name(&name).map_err(|why| A::Error::custom(format!("{name:.40}...: {why}")))?;
                let entry = map.next_value().map_err(|why| A::Error::custom(format!("{name:?}: {why}")))?;
                self.entries.push((name, entry));
            }
        }
        Ok(self)
    }
}
