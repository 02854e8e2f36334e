//! What the kubelet reports, in its own terms.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use super::DOMAIN;

/// The kubelet's `--root-dir` does not move this directory.
pub const PLUGIN_SOCKETS: &str = "/var/lib/kubelet/device-plugins";

/// One observation of every source that shows who holds a device.
#[derive(Debug, Clone, Default)]
pub struct KubeletObservation {
    /// The time since boot at which the observation began.
    pub began: Duration,
    /// The UIDs of the pods that had a cgroup before the kubelet was asked. `None` if the pods'
    /// cgroups cannot be seen.
    pub pod_cgroups: Option<BTreeSet<String>>,
    pub reply: KubeletReply,
    /// The checkpoint, read after the reply. `None` if it is absent or unreadable.
    pub checkpoint: Option<Checkpoint>,
    /// The checkpoint's pods that were admitted too late to show in the reply and the cgroups.
    pub new_pods: BTreeSet<String>,
    /// The checkpoint's pods whose directory under the kubelet's root is known to be absent.
    pub deleted_pods: BTreeSet<String>,
}

/// The devices that the kubelet has recorded, by the pod's UID. It has every pod that holds one,
/// and keeps a pod that has ended until it is next written.
pub type Checkpoint = BTreeMap<String, BTreeSet<Allocation>>;

/// One device of one container, which may be an init container.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Allocation {
    pub container: String,
    pub device: DeviceName,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub enum KubeletReply {
    /// No pod-resources socket was found.
    #[default]
    Absent,
    /// The request is still open.
    Late { root: PathBuf },
    /// The connection or the request failed, or timed out.
    Unreachable {
        root: PathBuf,
        cause: String,
        /// The kubelet accepted the connection, so it is up and its pods are running.
        is_stalled: bool,
    },
    /// The kubelet listed its pods.
    Answered(Listing),
}

impl KubeletReply {
    /// The kubelet's `--root-dir`, as far as it is known.
    pub fn root(&self) -> &Path {
        match self {
            Self::Absent => "/var/lib/kubelet".as_ref(),
            Self::Late { root } | Self::Unreachable { root, .. } => root,
            Self::Answered(listing) => &listing.root,
        }
    }

    pub fn listing(&self) -> Option<&Listing> {
        match self {
            Self::Answered(listing) => Some(listing),
            Self::Absent | Self::Late { .. } | Self::Unreachable { .. } => None,
        }
    }

    /// Whether the kubelet is up, and has not reported what its pods hold.
    pub fn is_overdue(&self) -> bool {
        matches!(self, Self::Late { .. } | Self::Unreachable { is_stalled: true, .. })
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Listing {
    pub root: PathBuf,
    /// The devices that containers hold, except for those of ordinary init containers.
    pub held: BTreeSet<Holding>,
    /// Every pod, with or without a device, as `namespace/name`.
    pub pods: BTreeSet<String>,
    /// Their containers, except for ordinary init containers.
    pub containers: BTreeSet<Container>,
    /// Whether any pod is from the API server. A kubelet responds before it has reached the server.
    pub has_api_pods: bool,
    /// The healthy devices of all plugins. `None` if the kubelet did not report them.
    pub offered: Option<Arc<BTreeSet<DeviceName>>>,
    /// When this kubelet made its socket. It only serves to detect a restart.
    pub started: SystemTime,
    /// False if the agent runs in a PID namespace that hides the node's processes.
    pub is_visible: bool,
}

/// One device of a device plugin.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct DeviceName {
    pub resource: String,
    pub id: String,
}

/// A container's names. An unknown name is empty.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Container {
    pub namespace: String,
    pub pod: String,
    pub name: String,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Holding {
    pub container: Container,
    pub device: ListedDevice,
}

/// The boot state stores a claim's device as the id `<claim>/<device>` under the driver's name.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(from = "DeviceName", into = "DeviceName")]
pub enum ListedDevice {
    /// A device of any device plugin.
    Plugin(DeviceName),
    /// A device of the agent's DRA driver, with the name of its claim.
    Claimed { claim: String, device: String },
}

impl ListedDevice {
    pub fn of_plugin(&self) -> Option<&DeviceName> {
        match self {
            Self::Plugin(name) => Some(name),
            Self::Claimed { .. } => None,
        }
    }
}

impl From<DeviceName> for ListedDevice {
    fn from(name: DeviceName) -> Self {
        match name.id.split_once('/').filter(|_| name.resource == DOMAIN) {
            Some((claim, device)) => Self::Claimed { claim: claim.into(), device: device.into() },
            None => Self::Plugin(name),
        }
    }
}

impl From<ListedDevice> for DeviceName {
    fn from(listed: ListedDevice) -> Self {
        match listed {
            ListedDevice::Plugin(name) => name,
            ListedDevice::Claimed { claim, device } => {
                Self { resource: DOMAIN.into(), id: format!("{claim}/{device}") }
            }
        }
    }
}
