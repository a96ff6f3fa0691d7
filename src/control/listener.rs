//! Listening on a private socket or a loopback port, with a cap on connections.

use std::fs::{self, DirBuilder, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpListener, UnixListener, UnixSocket, UnixStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tonic::transport::server::Connected;

use super::address::Address;
use super::authority::AuthorityFilter;

/// Further clients wait in the backlog, so that they cannot use up the application's file descriptors.
const MAX_CONNECTIONS: usize = 128;
const BACKLOG: u32 = 128;
/// An accept that fails, as for want of descriptors, would fail again at once.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(100);

pub(super) enum Listener {
    /// The file is dropped before the socket. The other way round, a new server could replace it as stale, and then
    /// have its own file removed.
    Unix {
        _file: SocketFile,
        socket: UnixListener,
    },
    Tcp(TcpListener),
}

impl Listener {
    /// Also returns the address with the port that it got.
    pub async fn bind(address: &Address) -> io::Result<(Listener, Address)> {
        match address {
            Address::Unix(path) => Ok((bind_private(path).await?, address.clone())),
            Address::Loopback(wanted) => {
                let socket = TcpListener::bind(wanted).await?;
                let address = Address::Loopback(socket.local_addr()?);
                Ok((Listener::Tcp(socket), address))
            }
        }
    }

    /// Accepts connections until the receiver, or this future, is dropped.
    pub async fn accept_into(self, connections: mpsc::Sender<io::Result<Connection>>) {
        let places = Arc::new(Semaphore::new(MAX_CONNECTIONS));
        while let Ok(place) = places.clone().acquire_owned().await {
            match self.accept().await {
                Ok(stream) => {
                    let connection = Connection { stream, filter: AuthorityFilter::default(), _place: place };
                    if connections.send(Ok(connection)).await.is_err() {
                        return;
                    }
                }
                Err(cause) => {
                    log::debug!("the control server cannot accept a connection: {cause}");
                    tokio::time::sleep(PAUSE_AFTER_FAILURE).await;
                }
            }
        }
    }

    async fn accept(&self) -> io::Result<Pin<Box<dyn Socket>>> {
        match self {
            Listener::Unix { socket, .. } => Ok(Box::pin(socket.accept().await?.0)),
            Listener::Tcp(socket) => {
                let (stream, _) = socket.accept().await?;
                stream.set_nodelay(true)?;
                Ok(Box::pin(stream))
            }
        }
    }
}

async fn bind_private(path: &Path) -> io::Result<Listener> {
    if let Some(folder) = path.parent() {
        DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    }
    remove_if_stale(path).await?;
    let socket = UnixSocket::new_stream()?;
    socket.bind(path)?;
    let file = SocketFile { path: path.to_owned(), identity: identity(path)? };
    // Nobody can connect before `listen`, so there is no moment at which the umask decides.
    fs::set_permissions(path, Permissions::from_mode(0o600))?;
    Ok(Listener::Unix { socket: socket.listen(BACKLOG)?, _file: file })
}

/// Removes a socket that a dead process left, and nothing else.
async fn remove_if_stale(path: &Path) -> io::Result<()> {
    let Ok(found) = path.symlink_metadata() else { return Ok(()) };
    if !found.file_type().is_socket() {
        return Err(io::Error::other("something other than a socket is there; choose another path"));
    }
    match UnixStream::connect(path).await {
        Err(cause) if cause.kind() == ErrorKind::ConnectionRefused => fs::remove_file(path),
        Err(cause) if cause.kind() != ErrorKind::WouldBlock => Err(cause),
        _ => Err(io::Error::other("another server is listening there; give each its own address")),
    }
}

fn identity(path: &Path) -> io::Result<(u64, u64)> {
    path.symlink_metadata().map(|file| (file.dev(), file.ino()))
}

/// Removes its socket when dropped, unless another has taken its place.
pub(super) struct SocketFile {
    path: PathBuf,
    identity: (u64, u64),
}

impl Drop for SocketFile {
    fn drop(&mut self) {
        if identity(&self.path).is_ok_and(|now| now == self.identity) {
            let _ = fs::remove_file(&self.path);
        }
    }
}

trait Socket: AsyncRead + AsyncWrite + Send {}

impl<T: AsyncRead + AsyncWrite + Send> Socket for T {}

/// A client's stream, and its place under the cap.
pub(super) struct Connection {
    stream: Pin<Box<dyn Socket>>,
    filter: AuthorityFilter,
    _place: OwnedSemaphorePermit,
}

impl Connected for Connection {
    type ConnectInfo = ();

    fn connect_info(&self) {}
}

impl AsyncRead for Connection {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        into: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = into.filled().len();
        ready!(self.stream.as_mut().poll_read(context, into))?;
        self.filter.apply(&mut into.filled_mut()[before..]);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Connection {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.stream.as_mut().poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.stream.as_mut().poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.stream.as_mut().poll_shutdown(context)
    }
}
