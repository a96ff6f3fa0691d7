//! The one object of a checkpoint directory that changes.

use std::io::ErrorKind;
use std::num::NonZeroUsize;

use object_store::{PutMode, UpdateVersion};
use serde::{Deserialize, Serialize};

use super::{Bucket, OBJECTS};
use crate::error::{Result, ensure, err};
use crate::store::directory::{HEAD, generation_number, is_shard_name};
use crate::store::fs::if_present;
use crate::store::manifest::{Id, check_version, hex, to_json};
use crate::store::url::Url;

const FORMAT_VERSION: u64 = 2;
const MAX_BYTES: u64 = 64 << 20;
/// A shard's name holds its epoch times [`super::writer::SHARDS_IN_AN_EPOCH`], in 64 bits.
const MAX_EPOCH: u64 = 1 << 33;
/// How often a swap is tried. Each try but the last was lost on the way, or lost to another.
const TRIES: usize = 8;

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Head {
    format_version: u64,
    /// Random, so that the head never gets an earlier content back, and with it an earlier tag.
    revision: u64,
    pub epoch: u64,
    /// The scope that took this epoch, and the identity of the generation that it took it for.
    #[serde(with = "hex")]
    pub writer: Id,
    #[serde(with = "hex")]
    pub pending: Id,
    /// Oldest first.
    pub generations: Vec<Entry>,
    /// What the store calls this state of it. `None` if there is no head yet.
    #[serde(skip)]
    version: Option<UpdateVersion>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Entry {
    pub number: u64,
    pub epoch: u64,
    #[serde(with = "hex")]
    pub id: Id,
    #[serde(with = "hex")]
    pub writer: Id,
    pub kept: bool,
    pub compressed: bool,
    pub retain: Option<NonZeroUsize>,
}

impl Entry {
    pub fn manifest_name(&self) -> String {
        format!("manifest-{:08}-{}.json", self.number, self.epoch)
    }
}

pub(super) fn is_manifest_name(name: &str) -> bool {
    let numbers = name.strip_prefix("manifest-").and_then(|rest| rest.strip_suffix(".json")?.split_once('-'));
    numbers.is_some_and(|(number, epoch)| number.parse::<u64>().is_ok() && epoch.parse::<u64>().is_ok())
}

impl Head {
    pub fn claimant(&self) -> Option<Id> {
        self.version.as_ref().map(|_| self.writer)
    }

    fn parse(text: &[u8]) -> Result<Head, String> {
        let head: Head = serde_json::from_slice(text).map_err(|error| error.to_string())?;
        let is_in_order = head.format_version == FORMAT_VERSION
            && head.epoch < MAX_EPOCH
            && head.generations.is_sorted_by(|a, b| a.number < b.number)
            && head
                .generations
                .iter()
                .all(|it| it.epoch <= head.epoch && (1..=i64::MAX as u64).contains(&it.number));
        is_in_order.then_some(head).ok_or_else(|| "its numbers are out of order".into())
    }
}

impl Bucket {
    fn head_url(&self) -> Url {
        self.url.join(HEAD)
    }

    /// An empty one only if the bucket answers, and nothing was ever saved here.
    pub(super) fn head(&self) -> Result<Head> {
        if let Some(head) = self.read_head()? {
            return Ok(head);
        }
        let is_over = |failure: crate::store::fs::IoFailure| failure.kind() == ErrorKind::InvalidData;
        let is_object = !self.url.key.is_empty() && self.client.get(&self.url, 0).is_err_and(is_over);
        ensure!(!is_object, Checkpoint, "{} is a file; name a checkpoint's directory", self.url);
        let found = self.client.list(&self.url)?;
        let is_copied = found.folders.iter().any(|name| generation_number(name).is_some());
        ensure!(
            !(is_copied || found.files.keys().any(|name| is_shard_name(name))),
            Checkpoint,
            "{} holds a copy of a checkpoint's folder; download or mount it, and name that folder",
            self.url
        );
        if !found.folders.iter().any(|name| name == OBJECTS) {
            return Ok(Head::default());
        }
        // A first writer may have come since.
        self.read_head()?.ok_or_else(|| {
            err!(
                Checkpoint,
                "{} is damaged: it has {OBJECTS}/ and no {HEAD}; bring that back, or delete the rest",
                self.url
            )
        })
    }

    fn read_head(&self) -> Result<Option<Head>> {
        let url = self.head_url();
        let Some((text, version)) = if_present(self.client.get(&url, MAX_BYTES))? else { return Ok(None) };
        check_version(&url.to_path(), &text)?;
        let head = Head::parse(&text).map_err(|why| err!(Checkpoint, "{url} is damaged: {why}"))?;
        Ok(Some(Head { version: Some(version), ..head }))
    }

    /// Changes the head, and returns it as it then is. `edit` says whether it had anything to change. It is called
    /// again after any failure, with the head as it is by then, which may already hold its change if only the reply was
    /// lost.
    pub(super) fn swap(&self, mut head: Head, edit: impl Fn(&mut Head) -> Result<bool>) -> Result<Head> {
        let mut last_failure = None;
        for tries in 0.. {
            if !edit(&mut head)? {
                break;
            }
            if let Some(failure) = last_failure.take().filter(|_| tries == TRIES) {
                return Err(crate::Error::from(failure));
            }
            (head.format_version, head.revision) = (FORMAT_VERSION, rand::random::<u64>() >> 11);
            let mode = head.version.take().map_or(PutMode::Create, PutMode::Update);
            match self.client.put_if(&self.head_url(), to_json(&head).into_bytes(), mode) {
                Ok(version) => return Ok(Head { version: Some(version), ..head }),
                Err(failure) if failure.kind() == ErrorKind::PermissionDenied => return Err(failure.into()),
                Err(failure) => last_failure = Some(failure),
            }
            head = self.head()?;
        }
        Ok(head)
    }

    /// Some servers take a conditional write and ignore its condition. Two writers could then both commit.
    pub(super) fn check_swaps_are_checked(&self, head: &Head) -> Result<()> {
        let stale = UpdateVersion { e_tag: Some("\"0\"".into()), version: Some("1".into()) };
        let put = || {
            self.client.put_if(&self.head_url(), to_json(head).into_bytes(), PutMode::Update(stale.clone()))
        };
        match put().or_else(|failure| if failure.kind() == ErrorKind::Other { put() } else { Err(failure) }) {
            Err(failure) if failure.kind() == ErrorKind::AlreadyExists => Ok(()),
            Err(failure) => Err(failure.into()),
            Ok(_) => Err(err!(
                Checkpoint,
                "the server of {} ignores If-Match, which a commit needs; use a newer one",
                self.url
            )),
        }
    }
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng};

    use super::*;

    #[test]
    fn a_mangled_head_is_refused_or_is_one_that_a_writer_can_count_on() {
        let sound = include_bytes!("../../../tests/fixtures/bucket/ctxpool-head.json");
        let (mut random, mut taken) = (rand::rngs::SmallRng::seed_from_u64(14), 0);
        for _ in 0..20_000 {
            let (mut text, at) = (sound.to_vec(), random.random_range(0..sound.len()));
            let words = ["", "0", "9", "-", "\"", "[", "null", "8589934592", "18446744073709551615"];
            let end = sound.len().min(at + random.random_range(0..3));
            text.splice(at..end, words[random.random_range(0..words.len())].bytes());
            if let Ok(head) = Head::parse(&text) {
                taken += 1;
                let first_shard =
                    (head.epoch as usize + 1).checked_mul(super::super::writer::SHARDS_IN_AN_EPOCH);
                let numbers: Vec<u64> = head.generations.iter().map(|it| it.number).collect();
                assert!(first_shard.is_some() && numbers.is_sorted_by(|a, b| a < b) && !numbers.contains(&0));
            }
        }
        assert!((1..10_000).contains(&taken), "{taken}");
    }
}
