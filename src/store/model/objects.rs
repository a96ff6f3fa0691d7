//! A model's files in an object store. Each request names the version that was opened, so no two are mixed.

use std::ops::Range;
use std::path::Path;

use super::source::{FileVersion, ModelSource};
use crate::error::{Result, ensure, err};
use crate::store::bucket::client::BucketClient;
use crate::store::bucket::transfer::Download;
use crate::store::contract::ByteSource;
use crate::store::fs::IoResult;
use crate::store::shard::Stamp;
use crate::store::url::Url;

pub(super) struct Objects;

fn find(path: &Path) -> Result<(BucketClient, Url)> {
    let url = Url::parse(path)?.ok_or_else(|| err!(Checkpoint, "{path:?} is not in the model's bucket"))?;
    Ok((BucketClient::of(&url)?, url))
}

impl ModelSource for Objects {
    /// A name with a file's extension is taken for a file, so that reading one needs no right to list the bucket.
    fn is_folder(&self, path: &Path) -> Result<bool> {
        let (_, url) = find(path)?;
        let is_file = [".safetensors", ".json"].iter().any(|ending| url.key.ends_with(ending));
        Ok(!is_file && (url.key.is_empty() || !self.list(path)?.is_empty()))
    }

    fn list(&self, folder: &Path) -> Result<Vec<String>> {
        let (client, url) = find(folder)?;
        let found = client.list(&url)?;
        Ok(found.files.into_keys().chain(found.folders).collect())
    }

    fn read(&self, path: &Path, limit: u64) -> Result<Vec<u8>> {
        let (client, url) = find(path)?;
        Ok(client.get(&url, limit)?.0.into())
    }

    fn open(&self, path: &Path) -> Result<Box<dyn FileVersion>> {
        let (client, url) = find(path)?;
        let (download, stamp) = Download::start(&client, url.clone(), None, None)?;
        ensure!(
            download.tag.is_some(),
            Checkpoint,
            "the server gives {url} no ETag, by which to read one version of it"
        );
        Ok(Box::new(OpenObject { client, url, tag: download.tag, stamp }))
    }
}

struct OpenObject {
    client: BucketClient,
    url: Url,
    tag: Option<String>,
    stamp: Stamp,
}

impl FileVersion for OpenObject {
    fn identity(&self) -> (u64, Stamp) {
        (0, self.stamp)
    }

    fn input(&self, range: Range<u64>) -> IoResult<Box<dyn ByteSource + '_>> {
        let range = Some(range).filter(|range| !range.is_empty());
        Ok(Box::new(Download::start(&self.client, self.url.clone(), range, self.tag.as_deref())?.0))
    }

    fn was_overwritten(&self, has_failed: bool) -> Result<bool> {
        Ok(has_failed && Download::start(&self.client, self.url.clone(), None, None)?.1 != self.stamp)
    }
}
