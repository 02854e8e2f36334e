//! What it takes for a container to use a GPU.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde_json::Value;

use super::{Gpu, GpuId, Vendor};

/// Where the GPU Operator's driver container shows its own root, nodes included.
pub const DRIVER_CONTAINER_ROOT: &str = "/run/nvidia/driver";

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
    /// The nodes in /dev/dri, where nvidia-drm is loaded.
    pub nvidia_drm: BTreeMap<GpuId, Vec<PathBuf>>,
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
    /// The role of the NVIDIA nodes that CUDA does not need.
    pub const GRAPHICS: &str = "graphics";

    /// A node that any user can open, under a name that no reboot gives to another GPU.
    ///
    /// The kubelet replays an answer for as long as its pod lives. So a node that is made only on
    /// demand, and may be missing after the next boot, has no twin and goes through CDI alone.
    pub fn twin(&self) -> Option<PathBuf> {
        let name = format!("{}-{}", self.gpu, self.role);
        (self.role != Self::GRAPHICS).then(|| Path::new(Self::TWINS).join(name))
    }
}

impl Fittings {
    pub fn nodes(&self, gpu: &Gpu) -> Vec<DeviceNode> {
        let node = |role, host: &Path| {
            // A driver container keeps NVIDIA's nodes under its own root.
            let container =
                Path::new("/").join(host.strip_prefix(DRIVER_CONTAINER_ROOT).unwrap_or(host));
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
            Vendor::Nvidia => {
                let drm = self.nvidia_drm.get(&gpu.id).into_iter().flatten();
                let controls = self.nvidia_controls.iter().map(|(role, it)| node(role, it));
                controls.chain(drm.map(|it| node(DeviceNode::GRAPHICS, it))).collect()
            }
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
