//! The device plugin's gRPC service. It only translates: the [`super::Allocator`] decides.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use tokio::sync::{Notify, RwLock, mpsc, watch};
use tokio::time::{Instant, sleep_until, timeout};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status};

use super::api::device_plugin_server::DevicePlugin;
use super::api::{AllocateRequest, AllocateResponse, DevicePluginOptions, Empty};
use super::lists::{DeviceLists, ListedShare, NODE_STATUS_DELAY};
use super::{ContainerRequest, Context, Event, Refusal, api};
use crate::kubelet::ask_runtime;
use crate::model::{ContainerEdits, Runtime};

pub const OPTIONS: DevicePluginOptions =
    DevicePluginOptions { get_preferred_allocation_available: true };
const HEALTHY: &str = "Healthy";
/// The kubelet admits no other pod while it waits for a response.
const PROVISIONING_LIMIT: Duration = Duration::from_secs(10);

type Reply<T> = Result<Response<T>, Status>;

pub struct Service {
    pub resource: String,
    pub updates: watch::Receiver<Arc<DeviceLists>>,
    pub streams: Arc<Streams>,
    pub context: Context,
}

impl Service {
    /// A controller replaces a refused pod at once. While the Node's status has more devices than
    /// the list, each successor would be sent here and fail too, many times a second. So the
    /// refusal is held back until the status can have caught up.
    async fn refuse(&self, refusal: Refusal) -> Status {
        let line = format!("refused a container's request for {}: {refusal}", self.resource);
        self.context.events.send(Event::Refused(line)).ok();
        let list = device_list(&self.context.allocator.lists(), &self.resource);
        if let Some(shrunk_at) = self.streams.record(&list) {
            let _open = self.streams.refusals.read().await;
            sleep_until(shrunk_at + NODE_STATUS_DELAY).await;
        }
        Status::failed_precondition(refusal.to_string())
    }

    /// The kubelet replays a response for as long as its pod lives. So one must not be made for a
    /// runtime's old configuration, only because the event loop's next retry is still to come.
    async fn current_runtime(&self) -> Runtime {
        let known = self.context.allocator.lists().runtime;
        match known.is_in_doubt.then(|| self.context.host.entire()).flatten() {
            Some(host) => ask_runtime(&host).await.unwrap_or(known),
            None => known,
        }
    }
}

/// The ListAndWatch streams on one socket. While none is open, the kubelet lacks the resource.
#[derive(Default)]
pub struct Streams {
    open: AtomicUsize,
    has_closed_one: AtomicBool,
    changes: Arc<Notify>,
    /// How many devices the last list had as healthy, and when that last fell.
    healthy: Mutex<(usize, Option<Instant>)>,
    /// Each held-back refusal has a read lock, which keeps the streams open: the kubelet cancels
    /// its requests when a stream ends.
    refusals: RwLock<()>,
}

impl Streams {
    pub fn new(changes: &Arc<Notify>) -> Self {
        Self { changes: Arc::clone(changes), ..Self::default() }
    }

    pub fn are_open(&self) -> bool {
        self.open.load(Ordering::Relaxed) > 0
    }

    /// Whether a stream has closed since the last call.
    pub fn take_closing(&self) -> bool {
        self.has_closed_one.swap(false, Ordering::Relaxed)
    }

    /// Records the latest list, and returns when the number of healthy devices last fell.
    fn record(&self, list: &api::ListAndWatchResponse) -> Option<Instant> {
        let healthy = list.devices.iter().filter(|device| device.health == HEALTHY).count();
        let (before, shrunk_at) = &mut *self.healthy.lock().unwrap_or_else(PoisonError::into_inner);
        if healthy < std::mem::replace(before, healthy) {
            *shrunk_at = Some(Instant::now());
        }
        *shrunk_at
    }

    /// Counts `stream` as open while it runs.
    async fn track(&self, stream: impl Future<Output = ()>) {
        self.open.fetch_add(1, Ordering::Relaxed);
        self.changes.notify_one();
        stream.await;
        self.open.fetch_sub(1, Ordering::Relaxed);
        self.has_closed_one.store(true, Ordering::Relaxed);
        self.changes.notify_one();
    }
}

#[tonic::async_trait]
impl DevicePlugin for Service {
    type ListAndWatchStream = ReceiverStream<Result<api::ListAndWatchResponse, Status>>;

    async fn get_device_plugin_options(&self, _: Request<Empty>) -> Reply<DevicePluginOptions> {
        Ok(Response::new(OPTIONS))
    }

    async fn list_and_watch(&self, _: Request<Empty>) -> Reply<Self::ListAndWatchStream> {
        let (sender, stream) = mpsc::channel(1);
        let (resource, mut updates) = (self.resource.clone(), self.updates.clone());
        let streams = Arc::clone(&self.streams);
        let send_lists = async move {
            let mut sent = None;
            loop {
                let lists = Arc::clone(&updates.borrow_and_update());
                let list = device_list(&lists, &resource);
                // Sending a list would overwrite the rival's.
                let is_contested =
                    lists.resources.get(&resource).is_some_and(|listed| listed.is_contested);
                if sent.as_ref() != Some(&list) && !is_contested {
                    streams.record(&list);
                    // If the kubelet has closed the stream, `closed` below ends the loop.
                    sender.send(Ok(sent.insert(list).clone())).await.ok();
                }
                tokio::select! {
                    changed = updates.changed() => if changed.is_err() { break },
                    () = sender.closed() => return,
                }
            }
            drop(streams.refusals.write().await);
        };
        let streams = Arc::clone(&self.streams);
        tokio::spawn(async move { streams.track(send_lists).await });
        Ok(Response::new(ReceiverStream::new(stream)))
    }

    async fn get_preferred_allocation(
        &self,
        request: Request<api::PreferredAllocationRequest>,
    ) -> Reply<api::PreferredAllocationResponse> {
        let mut container_responses = Vec::new();
        for container in request.into_inner().container_requests {
            let available = &container.available_device_ids;
            let required = &container.must_include_device_ids;
            let size = usize::try_from(container.allocation_size).ok();
            let Some(count) = size.filter(|count| *count >= required.len()) else {
                return Err(Status::invalid_argument(
                    "the size is less than what must be included",
                ));
            };
            let request = ContainerRequest { resource: &self.resource, available, required, count };
            let device_ids = match self.context.allocator.prefer(request) {
                Ok(device_ids) => device_ids,
                Err(refusal) => return Err(self.refuse(refusal).await),
            };
            container_responses.push(api::ContainerPreferredAllocationResponse { device_ids });
        }
        Ok(Response::new(api::PreferredAllocationResponse { container_responses }))
    }

    async fn allocate(&self, request: Request<AllocateRequest>) -> Reply<AllocateResponse> {
        let mut updates = self.updates.clone();
        let provisioned = updates.wait_for(|lists| lists.provisioned.is_some());
        if !timeout(PROVISIONING_LIMIT, provisioned).await.is_ok_and(|lists| lists.is_ok()) {
            return Err(Status::unavailable("the GPUs' device nodes are not ready"));
        }
        let runtime = self.current_runtime().await;
        let allocate =
            |ids: &[String]| self.context.allocator.allocate(&self.resource, ids, runtime);
        let containers = request.into_inner().container_requests.into_iter();
        match containers.map(|container| allocate(&container.devices_ids).map(response)).collect() {
            Ok(container_responses) => Ok(Response::new(AllocateResponse { container_responses })),
            Err(refusal) => Err(self.refuse(refusal).await),
        }
    }

    async fn pre_start_container(
        &self,
        _: Request<api::PreStartContainerRequest>,
    ) -> Reply<api::PreStartContainerResponse> {
        Ok(Response::new(api::PreStartContainerResponse {}))
    }
}

fn device_list(lists: &DeviceLists, resource: &str) -> api::ListAndWatchResponse {
    let Some(resource) = lists.resources.get(resource) else { return Default::default() };
    let topology = |id: u32| api::TopologyInfo { nodes: vec![api::NumaNode { id: id.into() }] };
    let device = |(id, listed): (&String, &ListedShare)| api::Device {
        id: id.clone(),
        health: if lists.is_healthy(resource, *listed) { HEALTHY } else { "Unhealthy" }.into(),
        topology: lists.gpu_of(listed).and_then(|shared| shared.gpu.numa_node).map(topology),
    };
    api::ListAndWatchResponse { devices: resource.devices.iter().map(device).collect() }
}

fn response(edits: ContainerEdits) -> api::ContainerAllocateResponse {
    let ContainerEdits { variables, nodes, mounts, cdi_devices, annotations } = edits;
    let text = |path: &std::path::Path| path.to_string_lossy().into_owned();
    let mounts = mounts.iter().map(|mount| api::Mount {
        container_path: text(&mount.container),
        host_path: text(&mount.host),
        read_only: true,
    });
    let devices = nodes.iter().map(|(container, host)| api::DeviceSpec {
        container_path: text(container),
        host_path: text(host),
        permissions: "rw".into(),
    });
    api::ContainerAllocateResponse {
        envs: variables,
        annotations,
        mounts: mounts.collect(),
        devices: devices.collect(),
        cdi_devices: cdi_devices.into_iter().map(|name| api::CdiDevice { name }).collect(),
    }
}

#[cfg(test)]
mod tests;
