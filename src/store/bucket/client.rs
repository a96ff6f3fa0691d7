//! Every request to an object store, as a call that blocks. Failures leave here with no secret in them.

use std::collections::HashMap;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::pin::Pin;
use std::sync::{Arc, LazyLock, OnceLock};

use bytes::Bytes;
use object_store::path::Path as Key;
use object_store::{
    GetOptions, MultipartUpload, ObjectMeta, ObjectStore, ObjectStoreExt, PutMode, UpdateVersion,
};
use parking_lot::Mutex;
use tokio_stream::{Stream, StreamExt};

use super::settings::{self, BULK, QUICK, connect};
use crate::error::{Result, err};
use crate::parallel;
use crate::store::fs::{IoFailure, IoResult};
use crate::store::shard::Stamp;
use crate::store::url::{Provider, Url};

/// Its threads only serve the sockets. Each request is polled, and so signed, by the thread that waits for it.
static RUNTIME: OnceLock<tokio::runtime::Runtime> = OnceLock::new();

/// By bucket, so that connections and credentials are kept from one save to the next.
static CLIENTS: LazyLock<Mutex<HashMap<(Provider, String), BucketClient>>> = LazyLock::new(Mutex::default);

#[derive(Clone)]
pub(in crate::store) struct BucketClient {
    quick: Arc<dyn ObjectStore>,
    bulk: Arc<dyn ObjectStore>,
}

/// What is directly under a prefix.
pub(in crate::store) struct Listing {
    pub files: HashMap<String, Stamp>,
    pub folders: Vec<String>,
}

pub(super) struct ResponseBody(Pin<Box<dyn Stream<Item = object_store::Result<Bytes>> + Send>>);

impl ResponseBody {
    /// A connection that breaks is resumed where it had got to.
    pub fn next(&mut self, url: &Url) -> IoResult<Option<Bytes>> {
        run("read", url, async |_| self.0.try_next().await)
    }
}

/// Gives a bucket settings that override the environment's, for this project's own tests.
#[cfg(feature = "testing")]
pub fn configure_bucket(location: &str, settings: &[(&str, &str)]) -> Result<()> {
    let url =
        Url::parse(location.as_ref())?.ok_or_else(|| err!(InvalidArgument, "{location:?} is no URL"))?;
    let client = BucketClient::new(&url, settings)?;
    CLIENTS.lock().insert((url.service, url.bucket), client);
    Ok(())
}

impl BucketClient {
    pub fn of(url: &Url) -> Result<BucketClient> {
        let (mut clients, name) = (CLIENTS.lock(), (url.service, url.bucket.clone()));
        let client = clients.get(&name).cloned().map_or_else(|| BucketClient::new(url, &[]), Ok)?;
        Ok(clients.entry(name).or_insert(client).clone())
    }

    fn new(url: &Url, settings: &[(&str, &str)]) -> Result<BucketClient> {
        if RUNTIME.get().is_none() {
            let mut builder = tokio::runtime::Builder::new_multi_thread();
            builder.worker_threads(parallel::cores().min(8)).thread_name("ctxpool-network").enable_all();
            let runtime = builder
                .build()
                .map_err(|cause| err!(Checkpoint, "cannot start the network's threads: {cause}"))?;
            RUNTIME.set(runtime).unwrap_or_else(tokio::runtime::Runtime::shutdown_background);
            // A program that has chosen its own keeps it. Ring lacks post-quantum key exchange, but is a fraction of
            // aws-lc's size and build time.
            #[allow(deprecated)]
            let _ = rustls::crypto::ring::default_provider().install_default();
        }
        let settings = [
            settings::from_environment(url.service)?,
            settings.iter().map(|&(key, value)| (key.into(), value.into())).collect(),
        ]
        .concat();
        let build = |patience| {
            connect(url, &settings, patience)
                .map_err(|cause| err!(Checkpoint, "cannot use {url}: {}", describe(&cause)))
        };
        Ok(BucketClient { quick: build(QUICK)?, bulk: build(BULK)? })
    }

    /// A whole object, unless it is longer than `limit`.
    pub fn get(&self, url: &Url, limit: u64) -> IoResult<(Bytes, UpdateVersion)> {
        Self::get_by(&*self.quick, url, limit)
    }

    /// As [`get`](Self::get), with the longer timeouts that shards have.
    pub fn get_large(&self, url: &Url, limit: u64) -> IoResult<(Bytes, UpdateVersion)> {
        Self::get_by(&*self.bulk, url, limit)
    }

    fn get_by(store: &dyn ObjectStore, url: &Url, limit: u64) -> IoResult<(Bytes, UpdateVersion)> {
        let found = run("read", url, async |key| store.get(key).await)?;
        let version = UpdateVersion { e_tag: found.meta.e_tag.clone(), version: found.meta.version.clone() };
        if found.meta.size > limit {
            let why = format!("it is over the limit of {} for such a file", crate::error::Bytes(limit));
            return Err(IoFailure::new("read", url.to_path(), io::Error::new(ErrorKind::InvalidData, why)));
        }
        Ok((run("read", url, async |_| found.bytes().await)?, version))
    }

    pub(super) fn stream(
        &self,
        url: &Url,
        range: Option<Range<u64>>,
        tag: Option<&str>,
    ) -> IoResult<(ResponseBody, ObjectMeta)> {
        let options = GetOptions {
            range: range.map(Into::into),
            if_match: tag.map(Into::into),
            ..GetOptions::default()
        };
        let found = run("read", url, async |key| self.bulk.get_opts(key, options).await)?;
        let meta = found.meta.clone();
        Ok((ResponseBody(found.into_stream()), meta))
    }

    pub(super) fn start_parts(&self, url: &Url) -> IoResult<Box<dyn MultipartUpload>> {
        run("write", url, async |key| self.bulk.put_multipart(key).await)
    }

    pub fn put(&self, url: &Url, data: Bytes) -> IoResult<Stamp> {
        let bytes = data.len() as u64;
        let put = run("write", url, async |key| self.bulk.put(key, data.into()).await)?;
        Ok(Stamp::of_object(bytes, put.e_tag.as_deref()))
    }

    /// A condition that does not hold is [`ErrorKind::AlreadyExists`].
    pub fn put_if(&self, url: &Url, data: Vec<u8>, mode: PutMode) -> IoResult<UpdateVersion> {
        Ok(run("write", url, async |key| self.quick.put_opts(key, data.into(), mode.into()).await)?.into())
    }

    pub fn list(&self, url: &Url) -> IoResult<Listing> {
        let list = || run("list", url, async |key| self.quick.list_with_delimiter(Some(key)).await);
        // The crate does not repeat a listing whose reply is cut off.
        let found = list()
            .or_else(|failure| if failure.kind() == ErrorKind::Other { list() } else { Err(failure) })?;
        let name = |key: &Key| key.filename().unwrap_or_default().to_owned();
        let files = found
            .objects
            .iter()
            .map(|it| (name(&it.location), Stamp::of_object(it.size, it.e_tag.as_deref())));
        Ok(Listing { files: files.collect(), folders: found.common_prefixes.iter().map(name).collect() })
    }

    pub fn delete(&self, urls: &[Url]) -> IoResult<()> {
        let Some(first) = urls.first() else { return Ok(()) };
        let keys: Vec<_> = urls.iter().map(|url| Ok(Key::parse(&url.key)?)).collect();
        run("delete", first, async |_| {
            let mut outcomes = self.quick.delete_stream(Box::pin(tokio_stream::iter(keys)));
            while let Some(outcome) = outcomes.next().await {
                if !matches!(outcome, Err(object_store::Error::NotFound { .. })) {
                    outcome?;
                }
            }
            Ok(())
        })
    }
}

/// Unlike tokio's own `block_on`, it may be called from a thread of the program's own runtime.
pub(super) fn run<T>(
    action: &'static str,
    url: &Url,
    request: impl AsyncFnOnce(&Key) -> object_store::Result<T>,
) -> IoResult<T> {
    use object_store::Error::*;
    let _context = RUNTIME.get().expect("it is made with the first client").enter();
    let request = async { request(&Key::parse(&url.key)?).await };
    futures_executor::block_on(tokio::task::unconstrained(request)).map_err(|error| {
        let kind = match error {
            // A missing bucket is a 404 too, and must not pass for a missing object.
            NotFound { .. }
                if element(&error.to_string(), "Code")
                    .is_none_or(|it| ["NoSuchKey", "BlobNotFound"].contains(&it)) =>
            {
                ErrorKind::NotFound
            }
            AlreadyExists { .. } | Precondition { .. } => ErrorKind::AlreadyExists,
            PermissionDenied { .. } | Unauthenticated { .. } => ErrorKind::PermissionDenied,
            _ => ErrorKind::Other,
        };
        IoFailure::new(action, url.to_path(), io::Error::new(kind, describe(&error)))
    })
}

fn element<'a>(xml: &'a str, name: &str) -> Option<&'a str> {
    Some(xml.split_once(&format!("<{name}>"))?.1.split_once('<')?.0)
}

/// A server's reply may echo the request, session token and all, and a URL's query may be a signature. So of a reply
/// only the code and the message are kept, and of a URL only the host.
fn describe(error: &object_store::Error) -> String {
    let text = error.to_string();
    if let Some(code) = element(&text, "Code") {
        return format!("{code}: {}", element(&text, "Message").unwrap_or("the server says no more"));
    }
    let first: &dyn std::error::Error = error;
    let root = std::iter::successors(Some(first), |it| it.source())
        .last()
        .map(ToString::to_string)
        .unwrap_or_default();
    let text = if text.contains(&root) { text } else { format!("{text}: {root}") };
    let words = text.split(['<', '{']).next().unwrap_or_default().split_whitespace().map(|word| {
        match word.split_once("://") {
            Some((_, rest)) => {
                rest.split(['/', '?']).next().and_then(|it| it.rsplit('@').next()).unwrap_or_default()
            }
            None => word,
        }
    });
    let text = words.collect::<Vec<_>>().join(" ");
    match text.contains("169.254.169.254") {
        true => format!("no credentials are in the environment, and the machine's role gave none: {text}"),
        false => text,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failure_keeps_its_cause_and_loses_what_could_be_secret() {
        for (text, kept) in [
            (
                "403: <Error><Code>Bad</Code><Message>Why</Message><CanonicalRequest>token:SECRET</CanonicalRequest>",
                "Bad: Why",
            ),
            ("GET https://me:SECRET@host:9/a?sig=SECRET in 2s - refused", "GET host:9 in 2s - refused"),
            ("400: {\"assertion\": \"SECRET\"}", "400"),
            ("PUT http://169.254.169.254/latest/api/token timed out", "no credentials"),
        ] {
            let described = describe(&object_store::Error::Generic { store: "S3", source: text.into() });
            assert!(described.contains(kept) && !described.contains("SECRET"), "{described}");
        }
    }
}
