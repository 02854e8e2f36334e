//! What the kubelet says, in its own terms.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum KubeletReply {
    /// No pod-resources socket was found.
    Absent,
    Silent {
        root: PathBuf,
        cause: String,
        /// It took the connection, so it is up and its pods are running.
        is_stalled: bool,
    },
    Answered(Listing),
}

impl KubeletReply {
    /// The kubelet's `--root-dir`, as far as it is known.
    pub fn root(&self) -> &Path {
        match self {
            Self::Absent => "/var/lib/kubelet".as_ref(),
            Self::Silent { root, .. } | Self::Answered(Listing { root, .. }) => root,
        }
    }

    pub fn is_stalled(&self) -> bool {
        matches!(self, Self::Silent { is_stalled: true, .. })
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Listing {
    pub root: PathBuf,
    pub held: BTreeSet<Holding>,
    /// The healthy devices of all plugins. `None` if the kubelet would not say.
    pub offered: Option<BTreeSet<DeviceName>>,
    /// When this kubelet made its socket.
    pub started: SystemTime,
    /// A kubelet answers before it has learnt of its pods again.
    pub may_be_incomplete: bool,
    /// False from a PID namespace that hides the node's processes.
    pub is_visible: bool,
}

/// For DRA, the driver's name and `<claim>/<device>`.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct DeviceName {
    pub resource: String,
    pub id: String,
}

/// The default is one that only the agent's own answer to the kubelet tells of.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Container {
    pub namespace: String,
    pub pod: String,
    pub name: String,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Holding {
    pub container: Container,
    pub device: DeviceName,
}
