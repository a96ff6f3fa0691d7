//! MinIO on loopback, behind a proxy that can spoil any request.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::process::{Child, Command, Stdio};

use ctxpool::checkpoint::configure_bucket;
use object_store::aws::{AmazonS3, AmazonS3Builder};
use object_store::{ObjectStore, ObjectStoreExt};
use parking_lot::Mutex;
use tokio_stream::StreamExt;

use super::*;

pub const KEY: &str = "test-key-id";
pub const SECRET: &str = "test-secret-value";

/// What becomes of one request.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fate {
    Passed,
    /// The connection ends before the server has seen it.
    Reset,
    /// Neither passed on nor answered.
    Stalled,
    /// Answered with this status and nothing more.
    Answered(u16),
    /// The server does it, and half of its reply's body comes back.
    CutOff,
    /// The server does it, and nothing comes back.
    ReplyLost,
    /// The connection ends, and the server gets it at [`Server::deliver`].
    Late,
}

/// Given a request's line and headers.
type Rule = Arc<dyn Fn(&str) -> Fate + Send + Sync>;

type Late = Arc<Mutex<Vec<Box<dyn FnOnce() + Send>>>>;

pub struct Server {
    /// A checkpoint directory in its bucket.
    pub url: String,
    pub endpoint: String,
    bucket: String,
    rule: Arc<Mutex<Rule>>,
    late: Late,
    /// Goes round the proxy.
    direct: AmazonS3,
    runtime: tokio::runtime::Runtime,
    minio: Child,
    _data: TempDir,
}

impl Server {
    /// `None`, and says so, unless `RUN_MINIO` names the program.
    #[allow(clippy::explicit_write)] // The harness would swallow what `eprintln` says.
    pub fn start() -> Option<Server> {
        let Some(program) = std::env::var_os("RUN_MINIO") else {
            writeln!(std::io::stderr(), "SKIPPED: RUN_MINIO does not name MinIO").unwrap();
            return None;
        };
        let (data, bucket) = (in_memory(), format!("bucket-{:x}", rand::random::<u64>()));
        let (proxy, address) = (listen(), listen().local_addr().unwrap());
        let minio = Command::new(program)
            .args(["server", "--quiet", "--address", &address.to_string(), "--certs-dir"])
            .args(["certs", "data"].map(|name| data.path().join(name)))
            .envs([
                ("MINIO_ROOT_USER", KEY),
                ("MINIO_ROOT_PASSWORD", SECRET),
                ("MINIO_UPDATE", "off"),
                ("MINIO_BROWSER", "off"),
            ])
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        let (url, endpoint) =
            (format!("s3://{bucket}/run"), format!("http://{}", proxy.local_addr().unwrap()));
        configure(&url, &endpoint, &[]);
        let direct = AmazonS3Builder::new().with_endpoint(format!("http://{address}")).with_allow_http(true);
        let direct = direct.with_access_key_id(KEY).with_secret_access_key(SECRET).with_bucket_name(&bucket);
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let rule = Arc::new(Mutex::new(Arc::new(|_: &str| Fate::Passed) as Rule));
        let server = Server {
            url,
            endpoint,
            bucket,
            rule: rule.clone(),
            late: Late::default(),
            direct: direct.build().unwrap(),
            runtime,
            minio,
            _data: data,
        };
        let is_ready = |reply: Vec<u8>| reply.starts_with(b"HTTP/1.1 200");
        eventually(|| {
            ask(address, "GET /minio/health/cluster HTTP/1.1\r\nhost: h\r\n", &[]).is_ok_and(is_ready)
        });
        // MinIO takes a folder for a bucket.
        std::fs::create_dir(server._data.path().join("data").join(&server.bucket)).unwrap();
        let late = server.late.clone();
        std::thread::spawn(move || {
            for client in proxy.incoming().flatten() {
                let (rule, late) = (rule.lock().clone(), late.clone());
                std::thread::spawn(move || relay(client, address, &*rule, &late));
            }
        });
        Some(server)
    }

    pub fn decide(&self, rule: impl Fn(&str) -> Fate + Send + Sync + 'static) {
        *self.rule.lock() = Arc::new(rule);
    }

    /// Gives one fate to the `nth` request from now, from 0, whose text has each of `words`. Returns how many had them.
    pub fn spoil(
        &self,
        words: &'static [&str],
        nth: u64,
        fate: impl Fn() -> Fate + Send + Sync + 'static,
    ) -> Arc<AtomicU64> {
        let count = Arc::new(AtomicU64::new(0));
        let seen = count.clone();
        self.decide(move |request| {
            match words.iter().all(|word| request.contains(word)) && seen.fetch_add(1, SeqCst) == nth {
                true => fate(),
                false => Fate::Passed,
            }
        });
        count
    }

    /// Returns how many requests were late.
    pub fn deliver(&self) -> usize {
        self.late.lock().drain(..).map(|request| request()).count()
    }

    /// The keys that have this word, in order.
    pub fn keys(&self, word: &str) -> Vec<String> {
        let keys = self
            .direct
            .list(None)
            .map(|it| it.unwrap().location.to_string())
            .filter(|key| key.contains(word));
        self.runtime.block_on(keys.collect())
    }

    pub fn put(&self, key: &str, data: &[u8]) {
        self.runtime.block_on(self.direct.put(&key.into(), data.to_vec().into())).unwrap();
    }

    pub fn get(&self, key: &str) -> Vec<u8> {
        self.runtime.block_on(async { self.direct.get(&key.into()).await?.bytes().await }).unwrap().into()
    }

    pub fn delete(&self, key: &str) {
        self.runtime.block_on(self.direct.delete(&key.into())).unwrap();
    }

    pub fn variables(&self) -> [(&str, &str); 3] {
        [("AWS_ENDPOINT_URL", &self.endpoint), ("AWS_ACCESS_KEY_ID", KEY), ("AWS_SECRET_ACCESS_KEY", SECRET)]
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.minio.kill().and_then(|()| self.minio.wait());
    }
}

pub fn configure(url: &str, endpoint: &str, more: &[(&str, &str)]) {
    let usual = [("aws_endpoint_url_s3", endpoint), ("access_key_id", KEY), ("secret_access_key", SECRET)];
    configure_bucket(url, &[&usual, more].concat()).unwrap();
}

pub fn listen() -> TcpListener {
    TcpListener::bind("127.0.0.1:0").unwrap()
}

/// `head` lacks its empty line.
fn ask(server: SocketAddr, head: &str, body: &[u8]) -> std::io::Result<Vec<u8>> {
    let (mut server, mut reply) = (TcpStream::connect(server)?, Vec::new());
    server.write_all(&[head.as_bytes(), b"connection: close\r\n\r\n", body].concat())?;
    server.read_to_end(&mut reply).map(|_| reply)
}

/// Serves one request, and ends the connection.
fn relay(
    mut client: TcpStream,
    server: SocketAddr,
    rule: &dyn Fn(&str) -> Fate,
    late: &Late,
) -> std::io::Result<()> {
    let (mut reader, mut head) = (BufReader::new(client.try_clone()?), String::new());
    while !head.ends_with("\r\n\r\n") {
        if reader.read_line(&mut head)? == 0 {
            return Ok(());
        }
    }
    let length = head.lines().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
    let (head, mut body) = (&head[..head.len() - 2], vec![0; length.unwrap_or(0)]);
    reader.read_exact(&mut body)?;
    match rule(head) {
        Fate::Passed => client.write_all(&ask(server, head, &body)?),
        Fate::Reset => Ok(()),
        Fate::Late => {
            let head = head.to_owned();
            late.lock().push(Box::new(move || _ = ask(server, &head, &body).unwrap()));
            Ok(())
        }
        Fate::Stalled => reader.read_to_end(&mut body).map(drop),
        Fate::Answered(status) => {
            write!(
                client,
                "HTTP/1.1 {status} So\r\netag: \"1\"\r\ncontent-length: 0\r\nconnection: close\r\n\r\n"
            )
        }
        Fate::CutOff => {
            let reply = ask(server, head, &body)?;
            let start = reply.windows(4).position(|it| it == b"\r\n\r\n").map_or(0, |at| at + 4);
            client.write_all(&reply[..start.midpoint(reply.len())])
        }
        Fate::ReplyLost => ask(server, head, &body).map(drop),
    }
}
