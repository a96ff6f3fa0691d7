//! `manifest.json`: what a generation holds.
//!
//! Its first line has a fixed shape, so that the version and the identity can be read without the rest, and
//! the checksum can cover every byte that follows it. The two big tables are written from text that the caller
//! keeps, so a save pays only for the shards that changed.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::num::NonZeroUsize;
use std::path::Path;
use std::sync::Arc;

use crc_fast::{CrcAlgorithm, Digest};
use serde::{Deserialize, Serialize};

use super::contract::{CommitContents, Writer};
use super::directory::{COMPRESSED, is_shard_name};
use super::frame;
use super::fs::{File, Links};
use super::io::{BLOCK, read_bounded};
use super::metadata::ByScope;
use super::safetensors::MAX_HEADER_BYTES;
use crate::dtype::{DType, MAX_RANK};
use crate::error::{Bytes, Result, ensure, err};
use crate::prefix::check_name;

/// The newest format that this code reads.
const FORMAT_VERSION: u64 = 2;
pub(crate) const MAX_MANIFEST_BYTES: u64 = 256 << 20;

const BEFORE_VERSION: &str = "{\"format_version\":";
/// After the version's one digit.
const BEFORE_CHECKSUM: &str = ",\"crc32c\":\"";
const BEFORE_ID: &str = "\",\"id\":\"";
/// The checksum covers the file from here on.
const CHECKED_FROM: usize = BEFORE_VERSION.len() + 1 + BEFORE_CHECKSUM.len() + 8;
const ID_FROM: usize = CHECKED_FROM + BEFORE_ID.len();

/// Tells a generation from every other, in any directory.
pub(crate) type Id = u128;

#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Manifest {
    #[serde(skip_serializing, with = "hex")]
    pub id: Id,
    /// The scope that saved it, as in [`super::claim`]. 0 if the version that wrote it did not say.
    #[serde(default, with = "hex")]
    pub writer: Id,
    pub generation: u64,
    pub created_unix_ms: u64,
    pub ctxpool_version: String,
    pub backend: String,
    pub scope: String,
    /// How many generations its save left, if not the default.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub retain: Option<NonZeroUsize>,
    pub devices: Vec<DeviceRecord>,
    /// The grants of peer access, each from a device to another's memory.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub peers: Vec<[usize; 2]>,
    pub pools: Vec<PoolRecord>,
    pub kernels: Vec<KernelRecord>,
    pub state: BTreeMap<String, Blob>,
    /// What the models that were loaded said of themselves, for a later export.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub metadata: ByScope,
    #[serde(skip_serializing)]
    pub buffers: Vec<BufferRecord>,
    #[serde(skip_serializing)]
    pub shards: Vec<ShardRecord>,
}

/// A device of the process that wrote a checkpoint.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DeviceRecord {
    /// CUDA's number for the card.
    pub ordinal: usize,
    /// The card's model.
    pub name: String,
    /// The card's memory in bytes.
    pub total_memory: u64,
}

/// A pool that was open when a checkpoint was taken. For information: a restore makes no pools.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PoolRecord {
    /// `basic` or `limited`.
    pub kind: String,
    /// The contexts that it had, over all devices.
    pub contexts: usize,
    /// The most contexts that it could have on one device.
    pub max_size: usize,
}

/// A kernel that a restore loads again.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct KernelRecord {
    pub name: String,
    #[serde(flatten)]
    pub source: Source,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Source {
    Ptx(String),
    Cuda(String),
}

/// Bytes, as base64.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Blob(#[serde(with = "base64_text")] pub Arc<[u8]>);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct BufferRecord {
    pub name: Arc<str>,
    #[serde(with = "dtype_name")]
    pub dtype: DType,
    #[serde(deserialize_with = "bounded_shape")]
    pub shape: Vec<u64>,
    pub device: usize,
    pub address: u64,
    /// Worked out when the manifest is read.
    #[serde(skip)]
    pub bytes: u64,
    /// While it is being saved: buffers of different groups never share a shard.
    #[serde(skip)]
    pub group: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct ShardRecord {
    pub file: String,
    /// Where the data starts: the length prefix, the header and its padding.
    pub header_bytes: u64,
    pub header_crc32c: u32,
    /// What its data takes in the file, if it is compressed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub frames_bytes: Option<u64>,
    #[serde(with = "hex")]
    pub fingerprint: u128,
    /// Back to back, in the file's order.
    pub parts: Vec<PartRecord>,
}

impl ShardRecord {
    pub fn data_bytes(&self) -> u64 {
        self.parts.iter().map(|part| part.bytes).sum()
    }

    pub fn stored_bytes(&self) -> u64 {
        self.frames_bytes.unwrap_or_else(|| self.data_bytes())
    }

    pub fn file_bytes(&self) -> u64 {
        self.header_bytes + self.stored_bytes()
    }

    /// Checks that `frames_bytes` is possible for the parts, which are known to add up. That bounds the data that a
    /// small file can claim to hold.
    fn check_compression(&self) -> Result<(), String> {
        let least = self.data_bytes().div_ceil(frame::MAX_DATA as u64) * frame::HEAD as u64;
        let is_possible = match self.frames_bytes {
            Some(bytes) => {
                self.file.ends_with(COMPRESSED)
                    && (least..=i64::MAX as u64).contains(&bytes)
                    && (least == 0) == (bytes == 0)
            }
            None => !self.file.ends_with(COMPRESSED),
        };
        is_possible
            .then_some(())
            .ok_or_else(|| format!("{} cannot hold its parts in {} bytes", self.file, self.stored_bytes()))
    }
}

/// The oldest format that can describe a generation, which is the one that it has to be in.
pub(super) fn format_version<'a>(mut shards: impl Iterator<Item = &'a ShardRecord>) -> u64 {
    if shards.any(|shard| shard.frames_bytes.is_some()) { 2 } else { 1 }
}

/// The version in a first line that has the usual shape.
fn leading_version(text: &[u8]) -> Option<u64> {
    let (digit, rest) = text.strip_prefix(BEFORE_VERSION.as_bytes())?.split_first()?;
    let version = u64::from(digit.wrapping_sub(b'0'));
    ((1..=FORMAT_VERSION).contains(&version) && rest.starts_with(BEFORE_CHECKSUM.as_bytes()))
        .then_some(version)
}

/// One tensor of a shard: a whole buffer, or a range of one.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct PartRecord {
    pub buffer: Arc<str>,
    #[serde(default, skip_serializing_if = "is_zero")]
    pub offset: u64,
    pub bytes: u64,
    pub crc32c: u32,
    /// The buffer's place in [`Manifest::buffers`]. Worked out when the manifest is read.
    #[serde(skip)]
    pub index: usize,
    /// The bytes in each of its elements. Worked out likewise.
    #[serde(skip)]
    pub width: usize,
}

fn is_zero(number: &u64) -> bool {
    *number == 0
}

pub(crate) fn to_json(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("records have only string keys and cannot fail to serialise")
}

impl CommitContents<'_> {
    /// Makes the manifest durable, as `file` of the writer's new generation.
    pub(super) fn write_manifest(&self, writer: &dyn Writer, file: &str) -> Result<()> {
        let CommitContents { manifest, buffers, shards, .. } = *self;
        let version = format_version(shards.iter().map(|shard| &shard.record));
        let (id, fields) = (format!("{BEFORE_ID}{:032x}\",\n", manifest.id), to_json(manifest));
        let mut text = vec![&id, &fields[1..fields.len() - 1], ",\n\"buffers\":", buffers, ",\n\"shards\":["];
        for (index, shard) in shards.iter().enumerate() {
            text.extend([if index == 0 { "\n" } else { ",\n" }, &shard.json]);
        }
        text.push("]}\n");

        let bytes = (CHECKED_FROM + text.iter().map(|piece| piece.len()).sum::<usize>()) as u64;
        ensure!(
            bytes <= MAX_MANIFEST_BYTES,
            Checkpoint,
            "the manifest would be {}, over the limit of {}; keep large application state in a buffer",
            Bytes(bytes),
            Bytes(MAX_MANIFEST_BYTES)
        );
        let mut digest = Digest::new(CrcAlgorithm::Crc32Iscsi);
        text.iter().for_each(|piece| digest.update(piece.as_bytes()));
        let mut output = writer.create(file, bytes)?;
        output.append(
            format!("{BEFORE_VERSION}{version}{BEFORE_CHECKSUM}{:08x}", digest.finalize()).as_bytes(),
        )?;
        text.iter().try_for_each(|piece| output.append(piece.as_bytes()))?;
        output.close().map(drop)
    }
}

impl Manifest {
    /// The identity that a manifest claims, from its first line alone. `None` if that is of no known format.
    pub fn read_id(path: &Path) -> Result<Option<Id>> {
        let mut line = [0; ID_FROM + 32];
        match File::open(path, Links::Refuse).and_then(|(file, _)| file.read(&mut line, ID_FROM + 32, 0)) {
            Err(failure) if failure.is_damage() => return Ok(None),
            other => other?,
        }
        let id = str::from_utf8(&line[ID_FROM..]).ok().and_then(|id| Id::from_str_radix(id, 16).ok());
        Ok(id.filter(|_| leading_version(&line).is_some()))
    }

    pub fn read(path: &Path) -> Result<Manifest> {
        Self::from_text(path, &read_bounded(path, Links::Refuse, MAX_MANIFEST_BYTES)?)
    }

    pub(super) fn from_text(path: &Path, text: &[u8]) -> Result<Manifest> {
        check_version(path, text)?;
        Self::parse(text).map_err(|why| err!(Checkpoint, "{} is damaged: {why}", path.display()))
    }

    pub(super) fn parse(text: &[u8]) -> Result<Manifest, String> {
        let version = leading_version(text)
            .filter(|_| text.len() >= CHECKED_FROM)
            .ok_or("it does not start as a manifest does")?;
        let checksum = format!("{:08x}", crc_fast::crc32_iscsi(&text[CHECKED_FROM..]));
        if checksum.as_bytes() != &text[CHECKED_FROM - 8..CHECKED_FROM] {
            return Err("its checksum does not match".into());
        }
        let mut manifest: Manifest = serde_json::from_slice(text).map_err(|error| error.to_string())?;
        manifest.join()?;
        manifest.shards.iter().try_for_each(ShardRecord::check_compression)?;
        if version != format_version(manifest.shards.iter()) {
            return Err(format!("its shards are not those of format {version}"));
        }
        Ok(manifest)
    }

    /// Ties each part to its buffer, and checks that the parts cover every buffer exactly once.
    fn join(&mut self) -> Result<(), String> {
        let mut places = HashMap::with_capacity(self.buffers.len());
        let mut total = 0u64;
        for (index, buffer) in self.buffers.iter_mut().enumerate() {
            let name = &buffer.name;
            check_name(name).map_err(|why| format!("it lists a buffer called {name:?}: {why}"))?;
            buffer.bytes = buffer.dtype.bytes_for(&buffer.shape).map_err(|why| format!("{name:?}: {why}"))?;
            total = total.saturating_add(buffer.bytes);
            if total > i64::MAX as u64 || buffer.address > i64::MAX as u64 {
                return Err(format!("the size or address of {name:?} overflows 63 bits"));
            }
            if buffer.device >= self.devices.len() {
                return Err(format!("{name:?} is on device {}, which is not listed", buffer.device));
            }
            if places.insert(name.clone(), index).is_some() {
                return Err(format!("{name:?} is listed twice"));
            }
        }

        let (mut files, mut ranges) = (HashSet::new(), Vec::with_capacity(self.buffers.len()));
        for ShardRecord { file, header_bytes, parts, .. } in &mut self.shards {
            if !is_shard_name(file) || !files.insert(&*file) {
                return Err(format!("{file:?} is not the name of a shard, or is listed twice"));
            }
            if !(1..=MAX_HEADER_BYTES).contains(header_bytes) || !header_bytes.is_multiple_of(BLOCK as u64) {
                return Err(format!("{file} cannot have a header of {header_bytes} bytes"));
            }
            for part in parts {
                let place = places.get(&part.buffer);
                part.index = *place.ok_or_else(|| format!("{:?} is stored but not listed", part.buffer))?;
                part.width = self.buffers[part.index].dtype.size() as usize;
                // A part that splits an element is compressed as bytes.
                if !part.bytes.is_multiple_of(part.width as u64) {
                    part.width = 1;
                }
                if part.bytes == 0 && part.crc32c != 0 {
                    return Err(format!("an empty part of {:?} has a checksum", part.buffer));
                }
                ranges.push((part.index, part.offset, part.bytes));
            }
        }

        ranges.sort_unstable();
        let mut ranges = ranges.into_iter().peekable();
        for (index, buffer) in self.buffers.iter().enumerate() {
            let mut covered = Some(0u64);
            while let Some((_, offset, bytes)) = ranges.next_if(|range| range.0 == index) {
                covered = covered.filter(|&end| end == offset).and_then(|end| end.checked_add(bytes));
            }
            if covered != Some(buffer.bytes) {
                return Err(format!("the stored parts of {:?} do not add up to it", buffer.name));
            }
        }
        Ok(())
    }
}

pub(super) fn check_version(path: &Path, text: &[u8]) -> Result<()> {
    if let Some(version) = claimed_version(text) {
        ensure!(
            version <= FORMAT_VERSION,
            Checkpoint,
            "{} is in checkpoint format version {version}, and ctxpool {} reads only up to version \
                 {FORMAT_VERSION}; open it with a newer ctxpool",
            path.display(),
            env!("CARGO_PKG_VERSION")
        );
    }
    Ok(())
}

/// The version that a manifest of any format states. A later format need not keep the first line.
fn claimed_version(text: &[u8]) -> Option<u64> {
    #[derive(Deserialize)]
    struct Versioned {
        format_version: u64,
    }
    let leading = text.strip_prefix(BEFORE_VERSION.as_bytes()).and_then(|rest| {
        let digits = rest.iter().take_while(|byte| byte.is_ascii_digit()).count();
        str::from_utf8(&rest[..digits]).ok()?.parse().ok()
    });
    leading.or_else(|| Some(serde_json::from_slice::<Versioned>(text).ok()?.format_version))
}

/// Stops at the first dimension too many, since a list of them takes four times the room of its text.
pub(super) fn bounded_shape<'de, D: serde::Deserializer<'de>>(from: D) -> Result<Vec<u64>, D::Error> {
    struct Dimensions;
    impl<'de> serde::de::Visitor<'de> for Dimensions {
        type Value = Vec<u64>;

        fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
            f.write_str("a list of dimensions")
        }

        fn visit_seq<A: serde::de::SeqAccess<'de>>(self, mut list: A) -> Result<Vec<u64>, A::Error> {
            let mut shape = Vec::new();
            while let Some(length) = list.next_element()? {
                shape.push(length);
                if shape.len() > MAX_RANK {
                    return Err(serde::de::Error::custom(format!(
                        "a shape has at most {MAX_RANK} dimensions"
                    )));
                }
            }
            Ok(shape)
        }
    }
    from.deserialize_seq(Dimensions)
}

pub(super) mod hex {
    use serde::de::{Deserialize, Deserializer, Error};

    pub fn serialize<S: serde::Serializer>(number: &u128, to: S) -> Result<S::Ok, S::Error> {
        to.collect_str(&format_args!("{number:032x}"))
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<u128, D::Error> {
        u128::from_str_radix(&String::deserialize(from)?, 16).map_err(D::Error::custom)
    }
}

mod base64_text {
    use std::sync::Arc;

    use base64::prelude::{BASE64_STANDARD, Engine};
    use serde::de::{Deserialize, Deserializer, Error};

    pub fn serialize<S: serde::Serializer>(bytes: &Arc<[u8]>, to: S) -> Result<S::Ok, S::Error> {
        to.serialize_str(&BASE64_STANDARD.encode(bytes))
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Arc<[u8]>, D::Error> {
        BASE64_STANDARD.decode(String::deserialize(from)?).map(Arc::from).map_err(D::Error::custom)
    }
}

pub(super) mod dtype_name {
    use serde::de::{Deserialize, Deserializer, Error};

    use crate::dtype::DType;

    pub fn serialize<S: serde::Serializer>(dtype: &DType, to: S) -> Result<S::Ok, S::Error> {
        to.serialize_str(dtype.name())
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<DType, D::Error> {
        let name = String::deserialize(from)?;
        DType::from_name(&name).ok_or_else(|| {
            D::Error::custom(format!("the type {name:?} is unknown, or has elements smaller than a byte"))
        })
    }
}
