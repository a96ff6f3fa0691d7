//! The store in a bucket of an object store. `docs/checkpoint-format.md` gives its layout.
//!
//! # Note: the commit in a bucket
//!
//! Every object but the head is written once, under a name that holds its writer's epoch, and never changed. The head
//! lists the generations, and changes only by compare-and-swap. Each save swaps twice: to take the next epoch, and,
//! if it still has that epoch, to commit. So a writer that has been overtaken can upload but never commit.
//!
//! A save lists the objects before it takes its epoch. After its commit it deletes those of them that no generation in
//! the head needs. No earlier writer can commit any more, and a later one can reuse only what that head needs.

pub(crate) mod client;
mod head;
#[cfg(feature = "jvm")]
pub(crate) mod records;
mod settings;
pub(super) mod transfer;
mod writer;

use std::collections::HashMap;
use std::io::ErrorKind;
use std::path::PathBuf;
use std::sync::OnceLock;

use client::BucketClient;
use head::{Entry, Head};
use transfer::Download;
use writer::BucketWriter;

use super::contract::{
    ByteSink, ByteSource, GenerationFiles, OpenGeneration, Shards, Store, Wait, Writer, no_such_generation,
};
use super::directory::{nothing_committed, remember_damage};
use super::fs::{Access, IoFailure, IoResult};
use super::inspect::{Generation, summarise_or_blame};
use super::manifest::{Id, MAX_MANIFEST_BYTES, Manifest};
use super::shard::Stamp;
use super::sweep::Sweeper;
use super::url::Url;
use crate::error::{Result, ensure, err};
use crate::parallel;

/// The folder of everything but the head.
const OBJECTS: &str = "ctxpool-objects";

/// Starts an object of that many bytes, which takes the place of any other of its name when it is closed.
pub(crate) fn replace(url: &Url, bytes: u64) -> Result<Box<dyn ByteSink>> {
    let is_ours = url.key.split('/').any(|step| step == OBJECTS || step == super::directory::HEAD);
    ensure!(
        !url.key.is_empty() && !is_ours,
        InvalidArgument,
        "{url} is a bucket or part of a checkpoint; name the file to write"
    );
    Ok(Box::new(transfer::UploadInParts::start(url.clone(), bytes)?))
}

#[derive(Clone)]
pub(super) struct Bucket {
    client: BucketClient,
    url: Url,
}

impl Bucket {
    pub fn open(url: Url) -> Result<Bucket> {
        Ok(Bucket { client: BucketClient::of(&url)?, url })
    }

    fn object(&self, name: &str) -> Url {
        self.url.join(OBJECTS).join(name)
    }

    fn objects(&self) -> IoResult<HashMap<String, Stamp>> {
        Ok(self.client.list(&self.url.join(OBJECTS))?.files)
    }

    /// The inner error is the manifest's own fault, and the outer one the store's.
    fn manifest(&self, entry: &Entry) -> Result<Result<Manifest>> {
        let url = self.object(&entry.manifest_name());
        let manifest = match self.client.get_large(&url, MAX_MANIFEST_BYTES) {
            Ok((text, _)) => Manifest::from_text(&url.to_path(), &text),
            Err(failure) if failure.is_damage() => Err(failure.into()),
            Err(failure) => return Err(failure.into()),
        };
        Ok(manifest.and_then(|it| match it.id == entry.id {
            true => Ok(it),
            false => Err(err!(Checkpoint, "{url} is damaged: it is not the manifest that was committed")),
        }))
    }
}

impl Store for Bucket {
    fn generations(&self) -> Result<Vec<Generation>> {
        let entries = self.head()?.generations;
        let mut found = parallel::map(&entries, |_: &mut (), entry| {
            Ok(summarise_or_blame(entry.number, self.url.to_path(), entry.kept, self.manifest(entry)?))
        })?;
        // Retention may have taken one since the head was read.
        if found.iter().any(|it| it.problem.is_some()) {
            let now = self.head()?.generations;
            found.retain(|it| it.problem.is_none() || now.iter().any(|entry| entry.number == it.number));
        }
        Ok(found)
    }

    fn hold(&self, wanted: Option<u64>) -> Result<Option<OpenGeneration>> {
        let (head, root) = (self.head()?, self.url.to_path());
        let Some(newest) = head.generations.last().map(|newest| newest.number) else { return Ok(None) };
        let number = wanted.unwrap_or(newest);
        let index = head.index_of(number, &root)?;
        let files =
            Box::new(BucketGeneration { bucket: self.clone(), head, index, objects: OnceLock::new() });
        Ok(Some(OpenGeneration { path: root.clone(), root, number, was_newest: number == newest, files }))
    }

    fn keep(&self, number: u64, kept: bool) -> Result<()> {
        let edit = |head: &mut Head| {
            let index = head.index_of(number, &self.url.to_path())?;
            head.generations[index].kept = kept;
            // The head is swapped even if nothing changes, so that an earlier request that is still in flight cannot
            // undo this one.
            Ok(true)
        };
        self.swap(self.head()?, edit).map(drop)
    }

    fn writer(&self, access: Access, _: &Sweeper, _: Wait<'_>) -> Result<Box<dyn Writer>> {
        Ok(Box::new(BucketWriter::open(self.clone(), access)?))
    }
}

impl Head {
    fn index_of(&self, number: u64, root: &std::path::Path) -> Result<usize> {
        let numbers: Vec<u64> = self.generations.iter().map(|entry| entry.number).collect();
        numbers.binary_search(&number).map_err(|_| match numbers.is_empty() {
            true => nothing_committed(root),
            false => no_such_generation(root, number, &numbers),
        })
    }
}

/// A bucket has no locks, so retention may delete this while it is read. That is reported as a failure to read.
struct BucketGeneration {
    bucket: Bucket,
    head: Head,
    index: usize,
    objects: OnceLock<HashMap<String, Stamp>>,
}

impl BucketGeneration {
    fn entry(&self) -> &Entry {
        &self.head.generations[self.index]
    }

    fn is_retired(&self) -> bool {
        self.bucket.head().is_ok_and(|now| now.generations.iter().all(|it| it.id != self.entry().id))
    }

    fn retired(&self) -> IoFailure {
        let why =
            format!("generation {} was retired meanwhile; try again, or keep it first", self.entry().number);
        IoFailure::new("read", self.bucket.url.to_path(), std::io::Error::other(why))
    }

    fn explain(&self, failure: IoFailure) -> IoFailure {
        if failure.kind() == ErrorKind::NotFound && self.is_retired() { self.retired() } else { failure }
    }
}

impl GenerationFiles for BucketGeneration {
    fn manifest(&self) -> Result<Manifest> {
        self.bucket
            .manifest(self.entry())?
            .map_err(|error| if self.is_retired() { self.retired().into() } else { error })
    }

    fn claimant(&self) -> Option<Id> {
        self.head.claimant()
    }

    fn is_kept(&self) -> bool {
        self.entry().kept
    }

    fn older(&self) -> Option<u64> {
        self.head.generations[..self.index].last().map(|entry| entry.number)
    }
}

impl Shards for BucketGeneration {
    fn is_remote(&self) -> bool {
        true
    }

    fn path_of(&self, file: &str) -> PathBuf {
        self.bucket.object(file).to_path()
    }

    fn stamp(&self, file: &str) -> IoResult<Stamp> {
        if self.objects.get().is_none() {
            let _ = self.objects.set(self.bucket.objects()?);
        }
        let found = self.objects.get().and_then(|objects| objects.get(file)).copied();
        found.ok_or_else(|| {
            self.explain(IoFailure::new("find", self.path_of(file), ErrorKind::NotFound.into()))
        })
    }

    fn open(&self, file: &str) -> IoResult<(Box<dyn ByteSource>, Stamp)> {
        let download = Download::start(&self.bucket.client, self.bucket.object(file), None, None);
        let (download, stamp) = download.map_err(|failure| self.explain(failure))?;
        Ok((Box::new(download), stamp))
    }

    fn mark_damaged(&self, file: &str) {
        let mark = format!("{}{file}", super::directory::DAMAGED);
        if self.bucket.client.put(&self.bucket.object(&mark), Default::default()).is_err() {
            remember_damage(self.bucket.url.to_path().join(mark));
        }
    }
}
