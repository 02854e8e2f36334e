//! What it takes for a container to use a GPU.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde_json::Value;

use super::{Gpu, GpuId, Vendor};

pub type Variables = BTreeMap<String, String>;

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct ContainerEdits {
    pub variables: Variables,
    /// The host's path for each path in the container.
    pub nodes: BTreeMap<PathBuf, PathBuf>,
    pub mounts: Vec<Mount>,
    pub cdi_devices: Vec<String>,
}

/// Always read-only.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Mount {
    pub host: PathBuf,
    pub container: PathBuf,
}

/// What a node has for its GPUs, besides their own device nodes.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Fittings {
    /// Those that exist, each with its role.
    pub nvidia_controls: Vec<(&'static str, PathBuf)>,
    pub nvidia_libraries: Libraries,
}

/// How NVIDIA's libraries, which must match the kernel's driver, get into a container.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub enum Libraries {
    /// The toolkit's runtime brings them, if it is there and the container runs under it.
    #[default]
    Runtime,
    /// GKE's driver folder.
    Mounts(Vec<Mount>),
    /// The variables, mounts and hooks that the toolkit's CDI spec has for every GPU.
    ToolkitSpec(Value),
}

/// One device node, as a container gets it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct DeviceNode {
    pub gpu: GpuId,
    pub role: &'static str,
    pub host: PathBuf,
    pub container: PathBuf,
}

impl DeviceNode {
    pub const TWINS: &str = "/dev/gpushare/open";
    pub const MODESET: &str = "modeset";

    /// A node that any user can open, under a name that no reboot gives to another GPU.
    ///
    /// The kubelet replays an answer for as long as its pod lives. So a node that is made only on
    /// demand, and may be missing after the next boot, has no twin and goes through CDI alone.
    pub fn twin(&self) -> Option<PathBuf> {
        let name = format!("{}-{}", self.gpu, self.role);
        (self.role != Self::MODESET).then(|| Path::new(Self::TWINS).join(name))
    }
}

impl Fittings {
    pub fn nodes(&self, gpu: &Gpu) -> Vec<DeviceNode> {
        let node = |role, host: &Path| {
            // A driver container keeps NVIDIA's nodes under its own root.
            let container = match gpu.vendor {
                Vendor::Nvidia => Path::new("/dev").join(host.file_name().unwrap_or_default()),
                Vendor::Amd | Vendor::Intel => host.into(),
            };
            DeviceNode { gpu: gpu.id, role, host: host.into(), container }
        };
        let roles =
            if gpu.vendor == Vendor::Nvidia { &["nvidia"][..] } else { &["render", "card"] };
        let own: Vec<_> = roles.iter().zip(&gpu.nodes).map(|(role, it)| node(role, it)).collect();
        let by_path = |own: &DeviceNode| DeviceNode {
            container: format!("/dev/dri/by-path/pci-{}-{}", gpu.id.pci, own.role).into(),
            ..own.clone()
        };
        let more = match gpu.vendor {
            Vendor::Nvidia => self.nvidia_controls.iter().map(|it| node(it.0, &it.1)).collect(),
            Vendor::Amd => vec![node("kfd", "/dev/kfd".as_ref())],
            // Intel's compute runtime opens these names.
            Vendor::Intel => own.iter().map(by_path).collect(),
        };
        [own, more].concat()
    }
}

/// The names of the agent's CDI devices.
pub mod cdi {
    use std::fmt::Display;

    pub const GPU_KIND: &str = "gpushare.io/gpu";
    pub const CLAIM_KIND: &str = "gpushare.io/claim";
    pub const ALL: &str = "all";

    pub fn gpu(name: impl Display) -> String {
        format!("{GPU_KIND}={name}")
    }

    /// The name, without its kind, of a claim's device number `position`.
    pub fn claimed(uid: &str, position: usize) -> String {
        format!("{uid}-{position}")
    }
}
