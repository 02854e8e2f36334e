//! The kubelet's side of the pod-resources API.

use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};

use tokio::net::UnixListener;
use tokio::sync::oneshot;
use tokio_stream::wrappers::UnixListenerStream;
use tonic::{Request, Response, Status};

use crate::hosts::Host;

mod api {
    include!(concat!(env!("OUT_DIR"), "/tests/v1.rs"));
}

use api::pod_resources_lister_server::{PodResourcesLister, PodResourcesListerServer};

pub const NVIDIA: &str = "nvidia.com/gpu";
pub const AMD: &str = "amd.com/gpu";

#[derive(Default)]
struct Lists {
    pods: Vec<api::Pod>,
    offered: Vec<api::Devices>,
    /// How many of the next calls are refused for their rate.
    refusals: u32,
}

pub struct Kubelet {
    lists: Arc<Mutex<Lists>>,
    server: Option<(oneshot::Sender<()>, JoinHandle<()>)>,
}

impl Kubelet {
    pub fn start(host: &Host) -> Self {
        Self::start_in(host, "/var/lib/kubelet")
    }

    pub fn start_in(host: &Host, root: &str) -> Self {
        let socket = format!("{root}/pod-resources/kubelet.sock");
        host.remove(&socket);
        let listener = std::os::unix::net::UnixListener::bind(host.place(&socket)).unwrap();
        listener.set_nonblocking(true).unwrap();
        let lists = Arc::<Mutex<Lists>>::default();
        let service = PodResourcesListerServer::new(Service(Arc::clone(&lists)));
        let (stop, stopped) = oneshot::channel();
        let thread = thread::spawn(move || {
            let runtime =
                tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
            runtime.block_on(async {
                let incoming = UnixListenerStream::new(UnixListener::from_std(listener).unwrap());
                let server =
                    tonic::transport::Server::builder().serve_with_incoming(service, incoming);
                tokio::select! { _ = server => {}, _ = stopped => {} }
            });
        });
        Self { lists, server: Some((stop, thread)) }
    }

    /// Adds the pod `team/<pod>`, whose container `main` holds one device.
    pub fn admit(&self, pod: &str, resource: &str, id: &str) {
        let devices = vec![api::Devices { resource: resource.into(), ids: vec![id.into()] }];
        let containers = vec![api::Container { name: "main".into(), devices }];
        let pod = api::Pod { name: pod.into(), namespace: "team".into(), containers };
        self.lists.lock().unwrap().pods.push(pod);
    }

    pub fn evict_all(&self) {
        self.lists.lock().unwrap().pods.clear();
    }

    /// Replaces the resource's devices. Each is listed twice, as one on two NUMA nodes is.
    pub fn offer(&self, resource: &str, ids: impl IntoIterator<Item = impl Into<String>>) {
        let devices = api::Devices {
            resource: resource.into(),
            ids: ids.into_iter().map(Into::into).collect(),
        };
        let offered = &mut self.lists.lock().unwrap().offered;
        offered.retain(|devices| devices.resource != resource);
        offered.extend([devices.clone(), devices]);
    }

    pub fn refuse(&self, calls: u32) {
        self.lists.lock().unwrap().refusals = calls;
    }
}

/// Leaves its socket behind, as the real one does.
impl Drop for Kubelet {
    fn drop(&mut self) {
        let (stop, thread) = self.server.take().unwrap();
        drop(stop);
        thread.join().ok();
    }
}

struct Service(Arc<Mutex<Lists>>);

impl Service {
    fn reply<T>(&self, with: impl FnOnce(&Lists) -> T) -> Result<Response<T>, Status> {
        let mut lists = self.0.lock().unwrap();
        if lists.refusals > 0 {
            lists.refusals -= 1;
            return Err(Status::resource_exhausted("rejected by rate limit"));
        }
        Ok(Response::new(with(&lists)))
    }
}

#[tonic::async_trait]
impl PodResourcesLister for Service {
    async fn list(&self, _: Request<api::Everything>) -> Result<Response<api::Pods>, Status> {
        self.reply(|lists| api::Pods { pods: lists.pods.clone() })
    }

    async fn get_allocatable_resources(
        &self,
        _: Request<api::Everything>,
    ) -> Result<Response<api::Allocatable>, Status> {
        self.reply(|lists| api::Allocatable { devices: lists.offered.clone() })
    }
}
