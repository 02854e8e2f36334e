//! A client of the kubelet's pod-resources API: which devices it advertises, and who holds them.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{sleep, timeout};
use tonic::transport::Channel;
use tonic::{Code, Response, Status};

use super::socket::{Connection, channel, connect};
use crate::containers::Process;
use crate::host::Host;
use crate::model::{
    self, Container, DOMAIN, DeviceName, Finding, Holding, KubeletReply, ListedDevice, Listing,
};

mod api {
    include!(concat!(env!("OUT_DIR"), "/v1.rs"));
}

type Client = api::pod_resources_lister_client::PodResourcesListerClient<Channel>;

/// The kubelet's root directories: the default, then those of k0s, MicroK8s and early k3s.
pub const USUAL_ROOTS: [&str; 4] = [
    "/var/lib/kubelet",
    "/var/lib/k0s/kubelet",
    "/var/snap/microk8s/common/var/lib/kubelet",
    "/var/lib/rancher/k3s/agent/kubelet",
];
pub const SOCKET: &str = "pod-resources/kubelet.sock";
const TIME_LIMIT: Duration = Duration::from_secs(3);
const MAX_REPLY_BYTES: usize = 32 << 20;

/// Tries the `configured` root, the usual ones, and then a running kubelet's `--root-dir`. So a
/// mistake in the setting does not leave the pods unprotected.
pub async fn ask_kubelet(host: &Host, configured: Option<&Path>, node: &str) -> KubeletReply {
    let known = configured.map(Into::into).into_iter().chain(USUAL_ROOTS.map(PathBuf::from));
    let searched = std::iter::once_with(|| roots_in_use(host)).flatten();
    let mut reply = KubeletReply::Absent;
    for root in known.chain(searched) {
        match connect(host, &root.join(SOCKET)) {
            Ok(connection) => {
                let cause = match timeout(TIME_LIMIT, query(connection, &root, node)).await {
                    Ok(Ok(listing)) => return KubeletReply::Answered(listing),
                    Ok(Err(error)) => error.to_string(),
                    Err(_) => format!("no answer in {} s", TIME_LIMIT.as_secs()),
                };
                return KubeletReply::Unreachable { root, cause, is_stalled: true };
            }
            // Only the first failure is reported.
            Err(_) if reply != KubeletReply::Absent => {}
            Err(error) if error.kind() == ErrorKind::NotFound && configured.is_none() => {}
            Err(error) => {
                reply =
                    KubeletReply::Unreachable { root, cause: error.to_string(), is_stalled: false }
            }
        }
    }
    reply
}

pub fn kubelet_finding(reply: &KubeletReply) -> Option<Finding> {
    let KubeletReply::Unreachable { root, cause, .. } = reply else { return None };
    let message = format!(
        "the kubelet does not answer at {}/pod-resources/kubelet.sock ({cause}), so the pods in \
         its checkpoint and those that it listed last still count as holders",
        root.display()
    );
    let fix = "run as root, and check the kubelet and any `kubelet_root`; before it has started, \
               this is normal";
    Some(model::Code::KubeletUnreachable.warning(message, fix))
}

fn roots_in_use(host: &Host) -> Vec<PathBuf> {
    let kubelets = Process::all(host).into_iter().filter(|(name, _)| name == "kubelet");
    let trusted = kubelets.filter(|(_, process)| process.is_trusted());
    trusted.filter_map(|(_, process)| process.flag("root-dir")).map(Into::into).collect()
}

async fn query(connection: Connection, root: &Path, node: &str) -> io::Result<Listing> {
    let channel = channel(connection.stream).await?;
    let client = Client::new(channel).max_decoding_message_size(MAX_REPLY_BYTES);

    let get_allocatable = |mut client: Client| async move {
        client.get_allocatable_resources(api::AllocatableResourcesRequest {}).await
    };
    let allocatable = call(&client, get_allocatable).await;
    // The pods are listed last, so that they are as fresh as possible for the reconcile.
    let list =
        |mut client: Client| async move { client.list(api::ListPodResourcesRequest {}).await };
    let pods = call(&client, list).await?.pod_resources;
    Ok(Listing {
        root: root.into(),
        held: pods.iter().flat_map(holdings).collect(),
        pods: pods.iter().map(|pod| format!("{}/{}", pod.namespace, pod.name)).collect(),
        containers: pods
            .iter()
            .flat_map(|pod| pod.containers.iter().map(|own| named(pod, own)))
            .collect(),
        // The kubelet ends a static pod's name with the Node's.
        has_api_pods: pods.iter().any(|pod| !pod.name.ends_with(&format!("-{node}"))),
        // The pods are of use even if the other request has failed.
        offered: allocatable.ok().map(|response| Arc::new(names(&response.devices).collect())),
        started: connection.socket_created,
        is_visible: connection.peer != 0,
    })
}

/// The kubelet limits the rate of all its clients together, so a refusal is tried again.
async fn call<T, F>(client: &Client, request: impl Fn(Client) -> F) -> io::Result<T>
where
    F: Future<Output = Result<Response<T>, Status>>,
{
    loop {
        let status = match request(client.clone()).await {
            Ok(response) => return Ok(response.into_inner()),
            Err(status) => status,
        };
        if status.code() != Code::ResourceExhausted {
            return Err(io::Error::other(format!("{:?}: {}", status.code(), status.message())));
        }
        sleep(Duration::from_millis(50)).await;
    }
}

fn holdings(pod: &api::PodResources) -> impl Iterator<Item = Holding> {
    pod.containers.iter().flat_map(|container| {
        let from_plugins = names(&container.devices).map(ListedDevice::Plugin);
        let devices = from_plugins.chain(container.dynamic_resources.iter().flat_map(claimed));
        devices.map(|device| Holding { container: named(pod, container), device })
    })
}

fn named(pod: &api::PodResources, container: &api::ContainerResources) -> Container {
    Container {
        namespace: pod.namespace.clone(),
        pod: pod.name.clone(),
        name: container.name.clone(),
    }
}

fn names(groups: &[api::ContainerDevices]) -> impl Iterator<Item = DeviceName> {
    groups.iter().flat_map(|group| {
        let ids = group.device_ids.iter().cloned();
        ids.map(|id| DeviceName { resource: group.resource_name.clone(), id })
    })
}

fn claimed(claim: &api::DynamicResource) -> impl Iterator<Item = ListedDevice> {
    let ours = claim.claim_resources.iter().filter(|resource| resource.driver_name == DOMAIN);
    let devices = ours.map(|resource| resource.device_name.clone());
    devices.map(|device| ListedDevice::Claimed { claim: claim.claim_name.clone(), device })
}
