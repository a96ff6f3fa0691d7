//! The server's thread, from start to stop.

use std::path::Path;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};
use tokio_stream::wrappers::ReceiverStream;

use super::address::Address;
use super::listener::Listener;
use super::operations::Operations;
use super::root::Root;
use super::router::Router;
use crate::error::{Result, err};
use crate::runtime::Scope;
use crate::runtime::services::Service;

const MAX_CALLS_PER_CONNECTION: u32 = 32;
/// How long answers that are ready get to leave when the server stops.
const GRACE: Duration = Duration::from_millis(250);

pub(super) struct Server {
    address: String,
    /// Taken by the first to stop it, and locked until that has finished.
    running: Mutex<Option<(oneshot::Sender<()>, JoinHandle<()>)>>,
}

impl Server {
    /// Returns once it is listening.
    pub fn start(runtime: &Scope, address: Address, root: &Path) -> Result<Server> {
        let router = Router::new(Arc::new(Operations::new(runtime.clone(), Root::open(root)?)))?;
        // The first answer loads NVIDIA's libraries, which no client should have to wait for.
        runtime.core().health();

        let (stop, stopped) = oneshot::channel();
        let (report, outcome) = crossbeam_channel::bounded(1);
        let wanted = address.clone();
        // The caller may be inside an async runtime of its own, so all of ours lives on this thread.
        let run = move || {
            let served =
                tokio::runtime::Builder::new_current_thread().enable_all().build().and_then(|tasks| {
                    let (listener, address) = tasks.block_on(Listener::bind(&wanted))?;
                    let _ = report.send(Ok(address));
                    tasks.block_on(serve(listener, router, stopped));
                    Ok(())
                });
            if let Err(cause) = served {
                let _ = report.send(Err(cause));
            }
        };
        let refused = |cause| err!(Driver, "cannot serve on {address}: {cause}");
        let thread =
            std::thread::Builder::new().name("ctxpool-control".into()).spawn(run).map_err(refused)?;
        let bound = outcome.recv().map_err(|_| err!(Internal, "the control server's thread has died"))?;
        let address = bound.map_err(refused)?.to_string();
        log::info!("serving control on {address}");
        Ok(Server { address, running: Mutex::new(Some((stop, thread))) })
    }

    pub fn address(&self) -> &str {
        &self.address
    }
}

/// Whatever is left when this returns is dropped with the async runtime, which closes its connections.
async fn serve(listener: Listener, router: Router, stopped: oneshot::Receiver<()>) {
    let (accepted, incoming) = mpsc::channel(1);
    let accepting = tokio::spawn(listener.accept_into(accepted));
    let server = tonic::transport::Server::builder().max_concurrent_streams(MAX_CALLS_PER_CONNECTION);
    // tonic starts a graceful shutdown when its stream of connections ends, which aborting `accepting` brings about.
    let serving =
        server.serve_with_incoming_shutdown(router, ReceiverStream::new(incoming), std::future::pending());
    let stopping = async {
        let _ = stopped.await;
        accepting.abort();
        tokio::time::sleep(GRACE).await;
    };
    tokio::select! {
        _ = serving => {}
        () = stopping => {}
    }
}

impl Service for Server {
    fn stop(&self) {
        let mut running = self.running.lock();
        if let Some((stop, thread)) = running.take() {
            drop(stop);
            let _ = thread.join();
        }
    }

    fn has_stopped(&self) -> bool {
        self.running.try_lock().is_some_and(|running| running.is_none())
    }
}
