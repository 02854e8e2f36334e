//! A model of the kubelet: its pods, and the traces that they leave.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use serde_json::json;

use super::hosts::Host;
use crate::model::{Container, DOMAIN, DeviceName, Holding, KubeletReply, Listing};

const CHECKPOINT: &str = "/var/lib/kubelet/device-plugins/kubelet_internal_checkpoint";
const CGROUPS: &str = "/sys/fs/cgroup/kubepods";
/// A pod from the API server that has no GPU.
const BYSTANDER: &str = "dns";

#[derive(Debug, Clone)]
pub struct Pod {
    /// The pod's name, which is also its UID and its claim's UID.
    pub name: String,
    pub gpu: usize,
    pub device: DeviceName,
    /// Whether only an init container holds the device. Pod-resources does not list such a device.
    pub is_init_only: bool,
    /// The host's paths in the response to Allocate.
    pub nodes: Vec<PathBuf>,
}

impl Pod {
    pub fn has_claim(&self) -> bool {
        self.device.resource == DOMAIN
    }
}

/// The kubelet admits one pod at a time.
#[derive(Debug)]
pub enum Admission {
    Picked(Pod),
    /// Allocate has answered, and the kubelet has yet to record that.
    Answered(Pod),
}

/// A device in the built-in plugin's device list.
pub struct Listed {
    pub gpu: usize,
    pub is_healthy: bool,
}

#[derive(Default)]
pub struct Kubelet {
    pub is_up: bool,
    pub has_synced_pods: bool,
    starts: u64,
    /// Pods that hold a device.
    pub pods: Vec<Pod>,
    /// Pods whose claims are not prepared yet.
    pub unprepared: Vec<Pod>,
    /// The claims of pods that have ended, until the driver has unprepared them.
    pub ended_claims: Vec<String>,
    pub admission: Option<Admission>,
    /// The last device list that has arrived from the built-in plugin.
    pub devices: BTreeMap<DeviceName, Listed>,
    pub admitted: usize,
}

impl Kubelet {
    pub fn start(&mut self, host: &Host) {
        self.stop();
        (self.is_up, self.starts) = (true, self.starts + 1);
        host.directory(CGROUPS);
    }

    pub fn stop(&mut self) {
        (self.is_up, self.has_synced_pods, self.admission) = (false, false, None);
        self.devices.clear();
    }

    pub fn can_admit(&self) -> bool {
        self.has_synced_pods && self.admission.is_none()
    }

    pub fn is_held(&self, device: &DeviceName) -> bool {
        self.pods.iter().any(|pod| pod.device == *device)
    }

    /// Records an admitted pod. Only now do the pods that have ended leave the checkpoint.
    pub fn record(&mut self, host: &Host, pod: Pod) {
        self.admitted += 1;
        self.pods.push(pod);
        let entry = |Pod { name, device, .. }: &Pod| {
            let DeviceName { resource, id } = device;
            json!({"PodUID": name, "ContainerName": "main", "ResourceName": resource, "DeviceIDs": {"-1": [id]}})
        };
        let entries: Vec<_> = self.pods.iter().filter(|pod| !pod.has_claim()).map(entry).collect();
        host.write(CHECKPOINT, json!({"Data": {"PodDeviceEntries": entries}}).to_string());
    }

    pub fn make_cgroups(&self, host: &Host) {
        self.names().for_each(|name| host.directory(&format!("{CGROUPS}/pod{name}")));
    }

    pub fn end(&mut self, host: &Host, position: usize) {
        let pod = match position.checked_sub(self.pods.len()) {
            None => self.pods.remove(position),
            Some(position) => self.unprepared.remove(position),
        };
        host.remove(&format!("{CGROUPS}/pod{}", pod.name));
        self.ended_claims.extend(pod.has_claim().then_some(pod.name));
    }

    fn names(&self) -> impl Iterator<Item = &str> {
        self.pods.iter().chain(&self.unprepared).map(|pod| pod.name.as_str()).chain([BYSTANDER])
    }

    pub fn reply(&self) -> KubeletReply {
        let root = KubeletReply::Absent.root().to_owned();
        if !self.is_up {
            return KubeletReply::Unreachable { root, cause: "refused".into(), is_stalled: false };
        }
        let holding = |pod: &Pod| Holding {
            container: Container {
                namespace: "team".into(),
                pod: pod.name.clone(),
                name: "main".into(),
            },
            device: pod.device.clone().into(),
        };
        let listed = self.pods.iter().filter(|pod| self.has_synced_pods && !pod.is_init_only);
        let pods = self.names().filter(|_| self.has_synced_pods);
        let healthy = self.devices.iter().filter(|(_, listed)| listed.is_healthy);
        KubeletReply::Answered(Listing {
            containers: Default::default(),
            root,
            held: listed.map(holding).collect(),
            pods: pods.map(|name| format!("team/{name}")).collect(),
            has_api_pods: self.has_synced_pods,
            offered: Some(BTreeSet::from_iter(healthy.map(|(device, _)| device.clone())).into()),
            started: SystemTime::UNIX_EPOCH + Duration::from_secs(self.starts),
            is_visible: true,
        })
    }
}
