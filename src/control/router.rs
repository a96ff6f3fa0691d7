//! Hands each call to the service that its path names. tonic's own router would bring all of axum into the jar.

use std::convert::Infallible;
use std::sync::Arc;
use std::task::{Context, Poll};

use tonic::Status;
use tonic::body::Body;
use tonic::codegen::http::{Request, Response};
use tonic::codegen::{BoxFuture, Service};
use tonic::server::NamedService;
use tonic_health::pb::health_server::HealthServer;
use tonic_reflection::pb::{v1 as reflection_v1, v1alpha as reflection_v1alpha};

use super::operations::Operations;
use super::proto::DESCRIPTORS;
use super::proto::cedana::cedana_gpu_server::CedanaGpuServer;
use super::proto::v1::control_server::ControlServer;
use crate::error::{Result, err};

/// A request holds at most a path and a scope's name, of 4 KiB each.
const MAX_REQUEST_BYTES: usize = 16 << 10;

type Answer = BoxFuture<Response<Body>, Infallible>;
type Handler = (&'static str, Box<dyn Fn(Request<Body>) -> Answer + Send + Sync>);

#[derive(Clone)]
pub(super) struct Router(Arc<[Handler]>);

impl Router {
    pub fn new(operations: Arc<Operations>) -> Result<Router> {
        let reflection = || {
            let files = [
                DESCRIPTORS,
                tonic_health::pb::FILE_DESCRIPTOR_SET,
                reflection_v1::FILE_DESCRIPTOR_SET,
                reflection_v1alpha::FILE_DESCRIPTOR_SET,
            ];
            let builder = tonic_reflection::server::Builder::configure().include_reflection_service(false);
            files
                .into_iter()
                .fold(builder, |builder, file| builder.register_encoded_file_descriptor_set(file))
        };
        let unreadable = |cause| err!(Internal, "the gRPC descriptors cannot be read: {cause}");
        macro_rules! routes {
            ($($service:expr,)+) => { [$(route($service.max_decoding_message_size(MAX_REQUEST_BYTES))),+] };
        }
        Ok(Router(Arc::new(routes![
            CedanaGpuServer::new(operations.clone()),
            ControlServer::new(operations.clone()),
            HealthServer::new(super::probe::Probe(operations)),
            reflection().build_v1().map_err(unreadable)?,
            reflection().build_v1alpha().map_err(unreadable)?,
        ])))
    }
}

/// Generated services are always ready, so a call needs no `poll_ready`.
fn route<S>(service: S) -> Handler
where
    S: Service<Request<Body>, Future = Answer> + NamedService + Clone + Send + Sync + 'static,
{
    (S::NAME, Box::new(move |request| service.clone().call(request)))
}

impl Service<Request<Body>> for Router {
    type Response = Response<Body>;
    type Error = Infallible;
    type Future = Answer;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<Body>) -> Answer {
        let wanted = request.uri().path().split('/').nth(1);
        match self.0.iter().find(|(name, _)| Some(*name) == wanted) {
            Some((_, call)) => call(request),
            None => Box::pin(async {
                Ok(Status::unimplemented("no such service; reflection lists them").into_http())
            }),
        }
    }
}
