//! The kubelet's side of the pod-resources API.

use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use rustix::fs::{AtFlags, CWD, Timespec, Timestamps, utimensat};
use tokio::net::UnixListener;
use tokio::sync::watch;
use tokio_stream::wrappers::UnixListenerStream;
use tonic::{Request, Response, Status};

use super::background::Background;
use super::device_manager::{self, DeviceManager};
use crate::hosts::Host;

mod api {
    include!(concat!(env!("OUT_DIR"), "/v1.rs"));
}

use api::pod_resources_lister_server::{PodResourcesLister, PodResourcesListerServer};

pub const NVIDIA: &str = "nvidia.com/gpu";
pub const AMD: &str = "amd.com/gpu";

#[derive(Default)]
struct Lists {
    pods: Vec<api::PodResources>,
    offered: Vec<api::ContainerDevices>,
    /// How many of the next calls are rejected by the rate limit.
    refusals: u32,
    calls: usize,
    is_stalled: watch::Sender<bool>,
    manager: Option<Arc<Mutex<device_manager::State>>>,
}

pub struct Kubelet {
    lists: Arc<Mutex<Lists>>,
    socket: PathBuf,
    _server: Background,
}

impl Kubelet {
    pub fn start(host: &Host) -> Self {
        Self::start_in(host, "/var/lib/kubelet")
    }

    pub fn start_in(host: &Host, root: &str) -> Self {
        let socket = format!("{root}/pod-resources/kubelet.sock");
        host.remove(&socket);
        let (lists, server) = (Arc::<Mutex<Lists>>::default(), Background::start());
        let service = PodResourcesListerServer::new(Service(Arc::clone(&lists)));
        server.run(async {
            let incoming =
                UnixListenerStream::new(UnixListener::bind(host.place(&socket)).unwrap());
            tokio::spawn(
                tonic::transport::Server::builder().serve_with_incoming(service, incoming),
            );
        });
        Self { lists, socket: host.path(&socket), _server: server }
    }

    /// Adds the pod `team/<pod>`, whose container `main` holds one device.
    pub fn admit(&self, pod: &str, resource: &str, id: &str) {
        let devices = vec![api::ContainerDevices {
            resource_name: resource.into(),
            device_ids: vec![id.into()],
        }];
        let containers = vec![api::ContainerResources {
            name: "main".into(),
            devices,
            dynamic_resources: vec![],
        }];
        let pod = api::PodResources { name: pod.into(), namespace: "team".into(), containers };
        self.lists.lock().unwrap().pods.push(pod);
    }

    /// Adds the pod `team/<claim>`, whose container `main` has the claim of that name.
    pub fn admit_claim(&self, claim: &str, gpu: &str) {
        let devices =
            vec![api::ClaimResource { driver_name: "gpushare.io".into(), device_name: gpu.into() }];
        let claims =
            vec![api::DynamicResource { claim_name: claim.into(), claim_resources: devices }];
        let containers = vec![api::ContainerResources {
            name: "main".into(),
            devices: vec![],
            dynamic_resources: claims,
        }];
        let pod = api::PodResources { name: claim.into(), namespace: "team".into(), containers };
        self.lists.lock().unwrap().pods.push(pod);
    }

    /// Adds a container to the pod that was admitted last, with or without the first one's claims.
    pub fn add_container(&self, name: &str, has_claims: bool) {
        let pods = &mut self.lists.lock().unwrap().pods;
        let containers = &mut pods.last_mut().unwrap().containers;
        let dynamic_resources =
            if has_claims { containers[0].dynamic_resources.clone() } else { Vec::new() };
        containers.push(api::ContainerResources {
            name: name.into(),
            devices: Vec::new(),
            dynamic_resources,
        });
    }

    /// Adds the pod `team/<pod>`, with no device in its entry.
    pub fn admit_plain(&self, pod: &str) {
        let containers =
            vec![api::ContainerResources { name: "main".into(), ..Default::default() }];
        let pod = api::PodResources { name: pod.into(), namespace: "team".into(), containers };
        self.lists.lock().unwrap().pods.push(pod);
    }

    pub fn evict(&self, pod: &str) {
        self.lists.lock().unwrap().pods.retain(|listed| listed.name != pod);
    }

    pub fn evict_all(&self) {
        self.lists.lock().unwrap().pods.clear();
    }

    /// Replaces the resource's allocatable devices. Each is listed twice, like a device that is on
    /// two NUMA nodes.
    pub fn offer(&self, resource: &str, ids: impl IntoIterator<Item = impl Into<String>>) {
        let devices = api::ContainerDevices {
            resource_name: resource.into(),
            device_ids: ids.into_iter().map(Into::into).collect(),
        };
        let offered = &mut self.lists.lock().unwrap().offered;
        offered.retain(|devices| devices.resource_name != resource);
        offered.extend([devices.clone(), devices]);
    }

    pub fn calls(&self) -> usize {
        self.lists.lock().unwrap().calls
    }

    pub fn refuse(&self, calls: u32) {
        self.lists.lock().unwrap().refusals = calls;
    }

    /// From now on, the healthy devices of the manager's plugins are allocatable too.
    pub fn follow(&self, manager: &DeviceManager) {
        self.lists.lock().unwrap().manager = Some(Arc::clone(&manager.state));
    }

    /// While stalled, a List call reads the pods at once, but its response is held back.
    pub fn stall(&self, is_stalled: bool) {
        self.lists.lock().unwrap().is_stalled.send_replace(is_stalled);
    }

    pub fn has_stalled_call(&self) -> bool {
        self.lists.lock().unwrap().is_stalled.receiver_count() > 0
    }

    /// Sets the socket's timestamps to years ago.
    pub fn backdate(&self) {
        let long_ago = Timespec { tv_sec: 1_000_000_000, tv_nsec: 0 };
        let times = Timestamps { last_access: long_ago, last_modification: long_ago };
        utimensat(CWD, &self.socket, &times, AtFlags::empty()).unwrap();
    }
}

struct Service(Arc<Mutex<Lists>>);

impl Service {
    fn respond<T>(&self, with: impl FnOnce(&Lists) -> T) -> Result<Response<T>, Status> {
        let mut lists = self.0.lock().unwrap();
        lists.calls += 1;
        if lists.refusals > 0 {
            lists.refusals -= 1;
            return Err(Status::resource_exhausted("rejected by rate limit"));
        }
        Ok(Response::new(with(&lists)))
    }
}

#[tonic::async_trait]
impl PodResourcesLister for Service {
    async fn list(
        &self,
        _: Request<api::ListPodResourcesRequest>,
    ) -> Result<Response<api::ListPodResourcesResponse>, Status> {
        let response = self
            .respond(|lists| api::ListPodResourcesResponse { pod_resources: lists.pods.clone() });
        let mut is_stalled = self.0.lock().unwrap().is_stalled.subscribe();
        is_stalled.wait_for(|stalled| !stalled).await.ok();
        response
    }

    async fn get_allocatable_resources(
        &self,
        _: Request<api::AllocatableResourcesRequest>,
    ) -> Result<Response<api::AllocatableResourcesResponse>, Status> {
        self.respond(|lists| {
            let mut devices = lists.offered.clone();
            if let Some(manager) = &lists.manager {
                devices.extend(manager.lock().unwrap().plugins.iter().map(|(resource, plugin)| {
                    api::ContainerDevices {
                        resource_name: resource.clone(),
                        device_ids: plugin.healthy(),
                    }
                }));
            }
            // The kubelet has an entry for each device.
            let singly = |api::ContainerDevices { resource_name, device_ids }| {
                let entry = move |id| api::ContainerDevices {
                    resource_name: resource_name.clone(),
                    device_ids: vec![id],
                };
                device_ids.into_iter().map(entry)
            };
            api::AllocatableResourcesResponse {
                devices: devices.into_iter().flat_map(singly).collect(),
            }
        })
    }
}
