//! Moving one object's data, through bounded memory.

use std::io::{self, ErrorKind};
use std::ops::Range;

use bytes::Bytes;
use memmap2::{Advice, MmapMut};
use object_store::WriteMultipart;
use parking_lot::{Condvar, Mutex};

use super::client::{BucketClient, ResponseBody, run};
use crate::error::Result;
use crate::store::contract::{ByteSink, ByteSource};
use crate::store::fs::{IoFailure, IoResult};
use crate::store::shard::Stamp;
use crate::store::url::Url;

/// The most that all of a process's uploads hold at once.
const UPLOAD_MEMORY: u64 = 400 << 20;

static IN_UPLOADS: Mutex<u64> = Mutex::new(0);
static UPLOAD_ENDED: Condvar = Condvar::new();

/// An object that goes up in one request, which can be repeated, and which leaves nothing behind if it is cut off.
pub(super) struct Upload {
    client: BucketClient,
    url: Url,
    /// A mapping, since `malloc` would keep a freed shard's worth for each thread that has ever run.
    data: MmapMut,
    filled: usize,
    _permit: UploadPermit,
}

/// Bytes of [`UPLOAD_MEMORY`].
struct UploadPermit(u64);

impl UploadPermit {
    fn wait_for(bytes: u64) -> UploadPermit {
        let mut held = IN_UPLOADS.lock();
        UPLOAD_ENDED.wait_while(&mut held, |held| *held > 0 && *held + bytes > UPLOAD_MEMORY);
        *held += bytes;
        UploadPermit(bytes)
    }
}

impl Drop for UploadPermit {
    fn drop(&mut self) {
        *IN_UPLOADS.lock() -= self.0;
        UPLOAD_ENDED.notify_all();
    }
}

impl Upload {
    /// Waits until there is room for `bytes`, which is the most that it may be given.
    pub fn new(client: &BucketClient, url: Url, bytes: u64) -> IoResult<Upload> {
        let _permit = UploadPermit::wait_for(bytes);
        let data =
            MmapMut::map_anon(bytes as usize).map_err(|it| IoFailure::new("write", url.to_path(), it))?;
        let _ = data.advise(Advice::HugePage);
        Ok(Upload { client: client.clone(), url, data, filled: 0, _permit })
    }
}

impl ByteSink for Upload {
    fn is_direct(&self) -> bool {
        false
    }

    fn append(&mut self, data: &[u8]) -> IoResult<()> {
        self.data[self.filled..][..data.len()].copy_from_slice(data);
        self.filled += data.len();
        Ok(())
    }

    fn close(self: Box<Self>) -> Result<Stamp> {
        Ok(self.client.put(&self.url, Bytes::from_owner(self.data).slice(..self.filled))?)
    }
}

/// An object of any size, which goes up in parts and appears only once it is whole.
pub(in crate::store) struct UploadInParts {
    url: Url,
    /// Until it is closed.
    parts: Option<WriteMultipart>,
    most_in_flight: usize,
    bytes: u64,
}

impl UploadInParts {
    pub fn start(url: Url, bytes: u64) -> Result<UploadInParts> {
        // S3 takes 10,000 parts at most.
        let part = (bytes / 9000).max(8 << 20);
        let parts =
            WriteMultipart::new_with_chunk_size(BucketClient::of(&url)?.start_parts(&url)?, part as usize);
        Ok(UploadInParts {
            url,
            parts: Some(parts),
            most_in_flight: (UPLOAD_MEMORY / 2 / part).max(1) as usize,
            bytes,
        })
    }
}

impl ByteSink for UploadInParts {
    fn is_direct(&self) -> bool {
        false
    }

    fn append(&mut self, data: &[u8]) -> IoResult<()> {
        let parts = self.parts.as_mut().expect("it is open");
        run("write", &self.url, async |_| {
            parts.wait_for_capacity(self.most_in_flight).await.map(|()| parts.write(data))
        })
    }

    fn close(mut self: Box<Self>) -> Result<Stamp> {
        let parts = self.parts.take().expect("it is open");
        let put = run("write", &self.url, async |_| parts.finish().await)?;
        Ok(Stamp::of_object(self.bytes, put.e_tag.as_deref()))
    }
}

impl Drop for UploadInParts {
    fn drop(&mut self) {
        if let Some(Err(failure)) =
            self.parts.take().map(|parts| run("call off", &self.url, async |_| parts.abort().await))
        {
            log::warn!("{}; its parts stay until a lifecycle rule clears them", crate::Error::from(failure));
        }
    }
}

/// An object, or a range of one, as it arrives.
pub(in crate::store) struct Download {
    url: Url,
    body: ResponseBody,
    /// What has arrived and not been read.
    waiting: Bytes,
    position: u64,
    /// What the store calls this version of the object.
    pub tag: Option<String>,
}

impl Download {
    /// With a `tag`, it fails unless the object still has that.
    pub fn start(
        client: &BucketClient,
        url: Url,
        range: Option<Range<u64>>,
        tag: Option<&str>,
    ) -> IoResult<(Download, Stamp)> {
        let position = range.as_ref().map_or(0, |range| range.start);
        let (body, found) = client.stream(&url, range, tag)?;
        let stamp = Stamp::of_object(found.size, found.e_tag.as_deref());
        Ok((Download { url, body, waiting: Default::default(), position, tag: found.e_tag }, stamp))
    }
}

impl ByteSource for Download {
    fn read(&mut self, into: &mut [u8], needed: usize, offset: u64) -> IoResult<()> {
        assert_eq!(offset, self.position, "a download is read in order");
        let mut into = &mut into[..needed];
        while !into.is_empty() {
            if self.waiting.is_empty() {
                let cut_off = || {
                    IoFailure::new("read", self.url.to_path(), io::Error::from(ErrorKind::ConnectionAborted))
                };
                self.waiting = self.body.next(&self.url)?.ok_or_else(cut_off)?;
            }
            let piece = self.waiting.split_to(self.waiting.len().min(into.len()));
            into.split_off_mut(..piece.len()).expect("it is that long").copy_from_slice(&piece);
        }
        self.position += needed as u64;
        Ok(())
    }

    fn go_direct(&self) -> bool {
        false
    }
}
