//! Small objects that are written once, for those who keep records of their own beside their checkpoints.

use std::io::ErrorKind;
use std::time::Duration;

use object_store::PutMode;

use super::client::BucketClient;
use crate::error::{Result, err};
use crate::store::fs::if_present;
use crate::store::url::Url;

const MAX_BYTES: u64 = 16 << 20;
const TRIES: u32 = 7;

/// The objects directly under a URL.
pub(crate) struct Records {
    client: BucketClient,
    folder: Url,
}

impl Records {
    pub fn at(folder: &str) -> Result<Records> {
        let folder =
            Url::parse(folder.as_ref())?.ok_or_else(|| err!(InvalidArgument, "{folder:?} is no URL"))?;
        Ok(Records { client: BucketClient::of(&folder)?, folder })
    }

    pub fn names(&self) -> Result<Vec<String>> {
        Ok(self.client.list(&self.folder)?.files.into_keys().collect())
    }

    pub fn read(&self, name: &str) -> Result<Option<String>> {
        let found = if_present(self.client.get(&self.folder.join(name), MAX_BYTES))?;
        Ok(found.map(|(bytes, _)| String::from_utf8_lossy(&bytes).into_owned()))
    }

    /// False if there is one already, which may be this one if a reply was lost.
    pub fn create(&self, name: &str, text: String) -> Result<bool> {
        let mut tries = 0;
        loop {
            let Err(failure) =
                self.client.put_if(&self.folder.join(name), text.clone().into(), PutMode::Create)
            else {
                return Ok(true);
            };
            // S3 also gives this answer when two puts race, and then perhaps neither has landed.
            let is_refused = failure.kind() == ErrorKind::AlreadyExists;
            if is_refused && self.read(name)?.is_some() {
                return Ok(false);
            }
            tries += 1;
            if !is_refused || tries == TRIES {
                return Err(failure.into());
            }
            std::thread::sleep(Duration::from_millis(rand::random_range(0..20 << tries)));
        }
    }

    pub fn delete(&self, name: &str) -> Result<()> {
        Ok(self.client.delete(&[self.folder.join(name)])?)
    }
}
