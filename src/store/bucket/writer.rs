//! Adding a generation to a bucket. See the note on the commit in [`super`].

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;

use super::Bucket;
use super::head::{Entry, Head, is_manifest_name};
use super::transfer::Upload;
use crate::error::{Result, ensure, err};
use crate::parallel;
use crate::store::contract::{ByteSink, CommitContents, NextGeneration, Writer};
use crate::store::directory::{DAMAGED, is_marked_damaged, is_shard_name, shard_name};
use crate::store::fs::Access;
use crate::store::io::Aligned;
use crate::store::manifest::Id;
use crate::store::retention::SparedGenerations;
use crate::store::shard::{Stamp, StoredShard};

pub(super) const SHARDS_IN_AN_EPOCH: usize = 1_000_000_000;

pub(super) struct BucketWriter {
    bucket: Bucket,
    next: NextGeneration,
    /// As this writer last read or wrote it.
    head: Head,
    /// What there was before it took its epoch, and the shards among that which are marked as damaged.
    objects: HashMap<String, Stamp>,
    damaged: Vec<String>,
    /// The shards of the generation that it has committed.
    committed: Vec<String>,
}

impl BucketWriter {
    pub fn open(bucket: Bucket, access: Access) -> Result<BucketWriter> {
        let (head, objects) = (bucket.head()?, bucket.objects()?);
        let next =
            NextGeneration::after(head.generations.last().map(|it| it.number), bucket.url.to_path(), access)?;
        let damaged =
            objects.keys().filter_map(|name| name.strip_prefix(DAMAGED)).map(str::to_owned).collect();
        Ok(BucketWriter { bucket, next, head, objects, damaged, committed: Vec::new() })
    }

    /// Deletes nothing unless every manifest can be read, since any shard may be one that it needs.
    fn collect(&self, known: &mut HashMap<Id, Vec<String>>) -> Result<()> {
        let entries = &self.head.generations;
        let ids: HashSet<Id> = entries.iter().map(|entry| entry.id).collect();
        known.insert(self.next.id, self.committed.clone());
        known.retain(|id, _| ids.contains(id));
        let unknown: Vec<&Entry> = entries.iter().filter(|entry| !known.contains_key(&entry.id)).collect();
        known.extend(parallel::map(&unknown, |_: &mut (), entry| {
            let shards = self.bucket.manifest(entry)??.shards;
            Ok((entry.id, shards.into_iter().map(|shard| shard.file).collect()))
        })?);
        let manifests: Vec<String> = entries.iter().map(Entry::manifest_name).collect();
        let needed: HashSet<&str> = known.values().flatten().chain(&manifests).map(String::as_str).collect();
        let is_garbage = |name: &&String| {
            let name = name.strip_prefix(DAMAGED).unwrap_or(name);
            (is_shard_name(name) || is_manifest_name(name)) && !needed.contains(name)
        };
        let garbage: Vec<_> =
            self.objects.keys().filter(is_garbage).map(|name| self.bucket.object(name)).collect();
        Ok(self.bucket.client.delete(&garbage)?)
    }
}

impl Writer for BucketWriter {
    fn is_remote(&self) -> bool {
        true
    }

    fn next(&self) -> &NextGeneration {
        &self.next
    }

    fn next_mut(&mut self) -> &mut NextGeneration {
        &mut self.next
    }

    fn last_id(&self) -> Result<Option<Id>> {
        Ok(self.head.generations.last().map(|it| it.id))
    }

    fn last_writer(&self) -> Option<Id> {
        self.head.generations.last().map(|it| it.writer)
    }

    fn last_access(&self) -> Option<Access> {
        None
    }

    fn last_retain(&self) -> Option<usize> {
        self.head.generations.last()?.retain.map(usize::from)
    }

    fn was_compressed(&self) -> bool {
        self.head.generations.last().is_some_and(|it| it.compressed)
    }

    fn claimant(&self) -> Option<Id> {
        self.head.claimant()
    }

    fn claim(&mut self, writer: Id) -> Result<bool> {
        let state = |head: &Head| (head.epoch, head.generations.last().map(|it| it.id));
        let (opened, id) = (state(&self.head), self.next.id);
        self.head = self.bucket.swap(self.head.clone(), |head| {
            let is_as_opened = state(head) == opened;
            if is_as_opened {
                (head.epoch, head.writer, head.pending) = (head.epoch + 1, writer, id);
            }
            Ok(is_as_opened)
        })?;
        let is_ours = self.head.pending == id;
        if is_ours && self.head.generations.is_empty() {
            self.bucket.check_swaps_are_checked(&self.head)?;
        }
        Ok(is_ours)
    }

    fn rehearse(&self) -> Result<()> {
        Ok(())
    }

    fn can_reuse(&self, base: u64, shard: &StoredShard) -> bool {
        // If that generation is still in the head, its shards are there, and only a writer that overtakes this one
        // could delete them.
        self.head.generations.binary_search_by_key(&base, |it| it.number).is_ok()
            && self.objects.get(&shard.record.file) == Some(&shard.stamp)
            && shard.record.frames_bytes.is_some() == self.next.compresses
            && !is_marked_damaged(&self.next.root, &self.damaged, &shard.record.file)
    }

    fn begin(&self, _: u64) -> Result<()> {
        Ok(())
    }

    fn shard_name(&self, index: usize) -> String {
        let serial = self.head.epoch as usize * SHARDS_IN_AN_EPOCH + index;
        shard_name(self.next.number, serial, self.next.compresses)
    }

    fn create(&self, file: &str, bytes: u64) -> Result<Box<dyn ByteSink>> {
        Ok(Box::new(Upload::new(&self.bucket.client, self.bucket.object(file), bytes)?))
    }

    fn link(&self, _: u64, _: &StoredShard) -> bool {
        true
    }

    fn copy(&self, _: u64, shard: &StoredShard, _: &mut Aligned) -> Result<StoredShard> {
        Err(err!(Internal, "{} was to be copied, though a bucket links everything", shard.record.file))
    }

    fn commit(
        &mut self,
        contents: &CommitContents<'_>,
        last_word: &dyn Fn() -> Result<()>,
    ) -> Result<PathBuf> {
        let NextGeneration { number, id, compresses: compressed, .. } = self.next;
        let (epoch, writer, retain) = (self.head.epoch, self.head.writer, contents.manifest.retain);
        let entry = Entry { number, epoch, id, writer, kept: contents.keep, compressed, retain };
        contents.write_manifest(self, &entry.manifest_name())?;
        last_word()?;
        self.head = self.bucket.swap(self.head.clone(), |head| {
            if head.generations.iter().any(|it| it.id == id) {
                return Ok(false);
            }
            ensure!(
                head.pending == id,
                Checkpoint,
                "a newer writer has claimed {} during this save",
                self.bucket.url
            );
            head.generations.push(entry.clone());
            let oldest = head.generations[head.generations.len().saturating_sub(contents.retain)].number;
            head.generations.retain(|it| it.kept || it.number >= oldest);
            Ok(true)
        })?;
        self.committed = contents.shards.iter().map(|shard| shard.record.file.clone()).collect();
        Ok(self.next.root.clone())
    }

    fn retire(&self, _: usize, spared: &mut SparedGenerations) {
        if let Err(error) = self.collect(&mut spared.shards) {
            log::warn!("{error}; the next checkpoint will try again to delete old objects");
        }
    }
}
