//! A container runtime that answers the two calls by which it describes itself.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use tokio::net::UnixListener;
use tokio_stream::wrappers::UnixListenerStream;
use tonic::{Request, Response, Status};

use super::background::Background;
use crate::hosts::Host;
use api::runtime_service_server::{RuntimeService, RuntimeServiceServer};

mod api {
    include!(concat!(env!("OUT_DIR"), "/runtime.v1.rs"));
}

pub struct Runtime {
    _server: Background,
    refusals_left: Arc<AtomicUsize>,
}

struct Service {
    name: &'static str,
    has_cdi: bool,
    refusals_left: Arc<AtomicUsize>,
}

impl Runtime {
    pub fn containerd(host: &Host, has_cdi: bool) -> Self {
        Self::starting_containerd(host, has_cdi, 0)
    }

    /// containerd listens before it has loaded its containers, and until then refuses every call.
    pub fn starting_containerd(host: &Host, has_cdi: bool, refusals: usize) -> Self {
        let service =
            Service { name: "containerd", has_cdi, refusals_left: Arc::new(refusals.into()) };
        Self::start(host, "/run/containerd/containerd.sock", service)
    }

    pub fn is_ready(&self) -> bool {
        self.refusals_left.load(Ordering::Relaxed) == 0
    }

    pub fn cri_o(host: &Host) -> Self {
        let service = Service { name: "cri-o", has_cdi: true, refusals_left: Arc::default() };
        Self::start(host, "/run/crio/crio.sock", service)
    }

    fn start(host: &Host, socket: &str, service: Service) -> Self {
        host.remove(socket);
        let (server, refusals_left) = (Background::start(), Arc::clone(&service.refusals_left));
        server.run(async {
            let incoming = UnixListenerStream::new(UnixListener::bind(host.place(socket)).unwrap());
            let builder = tonic::transport::Server::builder();
            tokio::spawn(builder.serve_with_incoming(RuntimeServiceServer::new(service), incoming));
        });
        Self { _server: server, refusals_left }
    }
}

#[tonic::async_trait]
impl RuntimeService for Service {
    async fn version(
        &self,
        _: Request<api::VersionRequest>,
    ) -> Result<Response<api::VersionResponse>, Status> {
        if self.refusals_left.load(Ordering::Relaxed) > 0 {
            self.refusals_left.fetch_sub(1, Ordering::Relaxed);
            return Err(Status::unknown("server is not initialized yet"));
        }
        Ok(Response::new(api::VersionResponse { runtime_name: self.name.into() }))
    }

    async fn status(
        &self,
        _: Request<api::StatusRequest>,
    ) -> Result<Response<api::StatusResponse>, Status> {
        let config = serde_json::json!({"enableCDI": self.has_cdi}).to_string();
        Ok(Response::new(api::StatusResponse { info: [("config".into(), config)].into() }))
    }
}
