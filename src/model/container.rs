//! What a container needs to use a GPU.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde_json::{Value, json};

use super::{Finding, Gpu, GpuId};

pub type Variables = BTreeMap<String, String>;

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct ContainerEdits {
    pub variables: Variables,
    /// The host's path for each path in the container.
    pub nodes: BTreeMap<PathBuf, PathBuf>,
    pub mounts: Vec<Mount>,
    pub cdi_devices: Vec<String>,
    pub annotations: BTreeMap<String, String>,
}

/// What is known of the kubelet's container runtime.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Runtime {
    pub is_cri_o: bool,
    /// Whether it applies CDI specs. `None` if that is unknown.
    pub has_cdi: Option<bool>,
    /// It gave no answer when last asked, so it may be starting with another configuration.
    pub is_in_doubt: bool,
}

impl Runtime {
    pub const CDI_FIX: &str = "set `enable_cdi = true` in the CRI plugin's table of containerd's \
                               configuration and restart containerd, which must be 1.7.2 or later";

    pub fn lacks_cdi(self) -> bool {
        self.has_cdi == Some(false)
    }
}

/// A bind mount, which is always read-only.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Mount {
    pub host: PathBuf,
    pub container: PathBuf,
}

impl Mount {
    pub fn for_cdi(&self) -> Value {
        let (host, container) = (self.host.to_string_lossy(), self.container.to_string_lossy());
        let options = ["rbind", "ro", "nosuid", "nodev"];
        json!({"hostPath": host, "containerPath": container, "options": options})
    }
}

/// The files of the host's drivers that containers need.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct DriverFiles {
    pub by_gpu: BTreeMap<GpuId, GpuFiles>,
    /// What is wrong with the files that these were read from.
    pub findings: Vec<Finding>,
}

/// What a container needs to use one GPU.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct GpuFiles {
    pub nodes: Vec<DeviceNode>,
    pub libraries: Libraries,
    /// The CDI hooks that this GPU needs beyond those of its libraries.
    pub hooks: Vec<Value>,
    /// Whether the host has the vendor's own container runtime, which can bring the libraries too.
    pub has_vendor_runtime: bool,
    /// The variable from which the vendor's own container runtime takes the UUIDs of the GPUs.
    pub runtime_variable: Option<&'static str>,
    /// Whether udev makes no symlinks in /dev/char for these nodes.
    pub needs_char_links: bool,
}

/// How the libraries that must match the kernel's driver get into a container.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub enum Libraries {
    /// The image has them, or the vendor's container runtime brings them.
    #[default]
    External,
    /// A driver container is up, and what brings its libraries to containers is still to come.
    Awaited,
    Mounts(Vec<Mount>),
    /// The variables, mounts and hooks that the vendor's own CDI spec has for every GPU.
    CdiEdits(Arc<Value>),
}

impl Libraries {
    pub fn are_brought_by_agent(&self) -> bool {
        matches!(self, Self::Mounts(_) | Self::CdiEdits(_))
    }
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
    pub const OPEN_NODES: &str = "/dev/gpushare/open";
    /// The role of the device nodes that are made on demand, and that computing does not need.
    pub const GRAPHICS: &str = "graphics";

    /// Returns a node that has the same path in the container as on the host.
    pub fn new(gpu: GpuId, role: &'static str, path: &Path) -> Self {
        Self { gpu, role, host: path.into(), container: path.into() }
    }

    /// The path of the world-accessible node, under a name that no reboot gives to another GPU.
    ///
    /// The kubelet replays an Allocate response for as long as its pod lives. A node that is made
    /// only on demand may be missing after the next boot, so it has no such path and goes through
    /// CDI alone.
    pub fn open_node(&self) -> Option<PathBuf> {
        let name = format!("{}-{}", self.gpu, self.role);
        (self.role != Self::GRAPHICS).then(|| Path::new(Self::OPEN_NODES).join(name))
    }
}

impl DriverFiles {
    /// A GPU that has vanished has no files.
    pub fn of(&self, gpu: &Gpu) -> &GpuFiles {
        static NONE: GpuFiles = GpuFiles::of_nodes(Vec::new());
        self.by_gpu.get(&gpu.id).unwrap_or(&NONE)
    }
}

impl GpuFiles {
    pub const fn of_nodes(nodes: Vec<DeviceNode>) -> Self {
        Self {
            nodes,
            libraries: Libraries::External,
            hooks: Vec::new(),
            has_vendor_runtime: false,
            runtime_variable: None,
            needs_char_links: false,
        }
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
}
