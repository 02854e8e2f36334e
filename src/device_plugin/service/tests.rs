//! Tests of the gRPC service, with a fake allocator.

use std::collections::BTreeMap;

use tokio_stream::StreamExt;
use tonic::Code;

use super::*;
use crate::device_plugin::{Allocator, ListInputs, Provisioned, allocate, prefer, update};
use crate::host::Host;
use crate::model::{Advertise, Allocations, Gpu, SharedGpu, Shares, Vendor};

const RESOURCE: &str = "gpushare.io/amd";
const GPU: &str = "0000-03-00-0";

/// This allocator decides as the agent's state does, and records nothing.
impl Allocator for watch::Sender<Arc<DeviceLists>> {
    fn lists(&self) -> Arc<DeviceLists> {
        Arc::clone(&self.borrow())
    }

    fn prefer(&self, request: ContainerRequest) -> Result<Vec<String>, Refusal> {
        prefer(&self.borrow(), request)
    }

    fn allocate(
        &self,
        resource: &str,
        ids: &[String],
        runtime: Runtime,
    ) -> Result<ContainerEdits, Refusal> {
        allocate(&self.borrow(), resource, ids, runtime)
    }
}

struct Fixture {
    service: Service,
    lists: watch::Sender<Arc<DeviceLists>>,
}

impl Fixture {
    fn with_count(count: u32) -> Self {
        let lists = watch::Sender::<Arc<DeviceLists>>::default();
        let context = Context {
            host: Host::new(&std::env::temp_dir()).unwrap(),
            allocator: Arc::new(lists.clone()),
            events: mpsc::unbounded_channel().0,
            stream_changes: Arc::default(),
        };
        let streams = Arc::new(Streams::new(&context.stream_changes));
        let service =
            Service { resource: RESOURCE.into(), updates: lists.subscribe(), streams, context };
        let fixture = Self { service, lists };
        fixture.set_count(count);
        fixture
    }

    fn set_count(&self, count: u32) {
        let gpu = Gpu::example(Vendor::Amd, GPU, "/dev/dri/renderD128");
        let shared_gpus = vec![SharedGpu::new(gpu, count, Advertise::Builtin)];
        let inputs = ListInputs {
            shares: Shares { shared_gpus, ..Shares::default() },
            ..ListInputs::default()
        };
        self.edit(|lists| {
            let next =
                update(&inputs, &Allocations::default(), &BTreeMap::new(), lists, Duration::ZERO);
            *lists = DeviceLists { provisioned: Some(Provisioned::default()), ..next };
        });
    }

    fn edit(&self, change: impl FnOnce(&mut DeviceLists)) {
        self.lists.send_modify(|lists| change(Arc::make_mut(lists)));
    }

    async fn watch(&self) -> ReceiverStream<Result<api::ListAndWatchResponse, Status>> {
        self.service.list_and_watch(Request::new(api::Empty {})).await.unwrap().into_inner()
    }

    async fn allocate(&self, index: u32) -> Result<api::AllocateResponse, Status> {
        let devices_ids = vec![format!("{GPU}-s{index}")];
        let container_requests = vec![api::ContainerAllocateRequest { devices_ids }];
        let request = Request::new(api::AllocateRequest { container_requests });
        self.service.allocate(request).await.map(Response::into_inner)
    }
}

/// Returns `None` if no list comes, however long one waits.
async fn next_health(
    stream: &mut ReceiverStream<Result<api::ListAndWatchResponse, Status>>,
) -> Option<Vec<bool>> {
    let list = timeout(Duration::from_secs(3600), stream.next()).await.ok()?.unwrap().unwrap();
    Some(list.devices.iter().map(|device| device.health == HEALTHY).collect())
}

#[tokio::test(start_paused = true)]
async fn a_list_is_sent_only_when_it_differs_and_no_rival_has_the_name() {
    let fixture = Fixture::with_count(2);
    let mut stream = fixture.watch().await;
    assert_eq!(next_health(&mut stream).await, Some(vec![true, true]));
    fixture.set_count(2);
    assert_eq!(next_health(&mut stream).await, None);
    fixture.set_count(1);
    assert_eq!(next_health(&mut stream).await, Some(vec![true, false]));
    fixture.set_count(3);
    fixture.edit(|lists| lists.resources.get_mut(RESOURCE).unwrap().is_contested = true);
    assert_eq!(next_health(&mut stream).await, None);
}

#[tokio::test(start_paused = true)]
async fn a_refusal_waits_for_the_nodes_status_only_after_the_list_has_shrunk() {
    let (fixture, start) = (Fixture::with_count(2), Instant::now());
    assert!(fixture.allocate(7).await.unwrap_err().message().contains("has no device"));
    fixture.set_count(1);
    assert!(fixture.allocate(0).await.is_ok());
    assert_eq!(start.elapsed(), Duration::ZERO);
    assert!(fixture.allocate(1).await.unwrap_err().message().contains("is retiring"));
    assert_eq!(start.elapsed(), NODE_STATUS_DELAY);
}

#[tokio::test(start_paused = true)]
async fn allocate_waits_for_the_device_nodes_but_not_for_ever() {
    let (fixture, start) = (Fixture::with_count(1), Instant::now());
    fixture.edit(|lists| lists.provisioned = None);
    assert_eq!(fixture.allocate(0).await.unwrap_err().code(), Code::Unavailable);
    assert_eq!(start.elapsed(), PROVISIONING_LIMIT);

    let provision = async {
        tokio::time::sleep(Duration::from_secs(1)).await;
        fixture.set_count(1);
    };
    let (response, ()) = tokio::join!(fixture.allocate(0), provision);
    assert_eq!(response.unwrap().container_responses[0].envs["GPUSHARE_GPU_IDS"], GPU);
}

#[tokio::test(start_paused = true)]
async fn a_stream_that_the_kubelet_closes_is_noticed_once() {
    let fixture = Fixture::with_count(1);
    let (streams, mut stream) = (&fixture.service.streams, fixture.watch().await);
    next_health(&mut stream).await;
    assert!(streams.are_open() && !streams.take_closing());
    drop(stream);
    tokio::time::sleep(Duration::from_secs(1)).await;
    assert!(!streams.are_open() && streams.take_closing() && !streams.take_closing());
}
