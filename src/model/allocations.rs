//! Who holds which device according to the kubelet, traced to GPUs and shares.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;

use super::{
    Advertise, Code, Container, DeviceName, Finding, Gpu, GpuId, Level, Plugin, ShareId, SharedGpu,
};

/// How many claims each GPU can serve, by the ResourceSlices that the API server holds.
pub type Published = BTreeMap<GpuId, usize>;

#[derive(Debug, Clone, Default)]
pub struct Allocations {
    pub holders: Vec<Holder>,
    /// The containers that see a GPU, or all of them, and use no share.
    pub monitors: Vec<Holder>,
    /// False if the kubelet did not respond, so that `holders` are only the last known ones.
    pub is_current: bool,
    /// False while the kubelet's response is pending, when any device may have an unlisted holder.
    pub is_complete: bool,
    pub offered: Option<Offered>,
    /// Every container that the kubelet lists, with or without a device.
    pub listed: BTreeSet<Container>,
    /// All of the checkpoint: also the devices that a container has in common with its pod's init
    /// containers, and those of pods that are just ending.
    pub recorded: Vec<Holder>,
    pub published: Option<Published>,
    /// The memory of each claimed GPU's claims, or `None` if one of them has no counted memory.
    pub claimed_memory: BTreeMap<GpuId, Option<u64>>,
}

/// The devices that the kubelet has as healthy, by their GPU.
#[derive(Debug, Clone)]
pub struct Offered(Arc<BTreeMap<Option<GpuId>, Vec<Device>>>);

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Holder {
    pub container: Container,
    pub device: Device,
    pub source: Source,
}

/// Who has handed a device out, and under which name.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Origin {
    /// A device plugin other than the agent's.
    OtherPlugin(DeviceName),
    /// The agent's built-in device plugin.
    Builtin(DeviceName),
    /// The agent's DRA driver. The request is unknown for a claim that is not prepared.
    Claim {
        claim: String,
        request: Option<String>,
        /// The request's memory on the GPU, all of which its first share carries.
        memory_bytes: Option<u64>,
        mig_profile: Option<String>,
    },
}

/// What shows that a device is held.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Source {
    /// The built-in plugin's Allocate response, which the kubelet has yet to record.
    Grant,
    /// The kubelet's pod-resources API.
    PodResources,
    /// The checkpoint file of the kubelet's device manager.
    Checkpoint { pod_uid: String },
    /// A prepared claim that the kubelet lists for no container.
    Claim,
}

/// A plugin's or a claim's device that is, or may be, a GPU's.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Device {
    pub origin: Origin,
    /// The stock plugin that made the id, or `None` for a plugin that is no vendor's.
    pub issuer: Option<Plugin>,
    pub gpu: Option<GpuId>,
    pub share: Option<ShareId>,
    /// The K of `nvidia0/vgpuK` or `GPU-…::K`. `None` for an id of an unshared GPU.
    pub replica: Option<u32>,
    /// The N of the `/dev/nvidiaN` symlink that the container was given.
    pub link: Option<u32>,
}

/// The names in /dev that a plugin may have made its ids from.
#[derive(Debug, Clone, Default)]
pub struct DevNames {
    pub own_links: BTreeMap<u32, ShareId>,
    /// Other people's `/dev/nvidiaN` symlinks, with the device node that each resolves to.
    pub foreign_links: BTreeMap<u32, PathBuf>,
    pub aliases: BTreeSet<ShareId>,
}

impl Allocations {
    /// Counts the GPU's advertised shares. Returns `None` if the kubelet has not reported them, or
    /// lists only untraced devices that may be this GPU's.
    pub fn advertised(&self, shared: &SharedGpu) -> Option<usize> {
        let SharedGpu { gpu, advertise, .. } = shared;
        let resource = shared.resource().filter(|_| advertise.is_own());
        if *advertise == Advertise::Dra {
            return Some(self.published.as_ref()?.get(&gpu.id).copied().unwrap_or(0));
        }
        let offered = self.offered.as_ref()?;
        // An id that is still held under a former resource name serves no pod that asks for the new.
        let is_renamed = |device: &&Device| matches!((&device.origin, &resource), (Origin::Builtin(name), Some(new)) if name.resource != *new);
        let count = offered.of(Some(gpu.id)).iter().filter(|device| !is_renamed(device)).count();
        (count > 0 || !offered.of(None).iter().any(|device| device.may_be_of(gpu))).then_some(count)
    }

    /// The resource name under which the kubelet lists the GPU.
    pub fn resource(&self, gpu: &Gpu) -> Option<&str> {
        let device = self.offered.as_ref()?.of(Some(gpu.id)).first()?;
        Some(&device.name()?.resource)
    }

    pub fn holders_of(&self, gpu: &Gpu) -> Option<Vec<&Holder>> {
        let holders = self.holders.iter().filter(|holder| holder.device.gpu == Some(gpu.id));
        let holders: Vec<_> = holders.collect();
        let may_hold = |holder: &Holder| holder.device.may_be_of(gpu);
        let is_unsure = holders.is_empty() && self.holders.iter().any(may_hold);
        (self.is_current && !is_unsure).then_some(holders)
    }

    /// The memory that the scheduler has allocated, or `None` where it counts no memory.
    pub fn memory_claimed(&self, shared: &SharedGpu) -> Option<u64> {
        shared.counted_memory()?;
        match (self.claimed_memory.get(&shared.gpu.id), shared.advertise) {
            (Some(claimed), _) => *claimed,
            (None, Advertise::Dra) => Some(0),
            (None, _) => shared.share_bytes?.checked_mul(self.in_use(&shared.gpu)? as u64),
        }
    }

    /// Counts distinct devices, since a pod's containers can hold the same one, such as the device
    /// of an init container.
    pub fn in_use(&self, gpu: &Gpu) -> Option<usize> {
        let devices = self.holders_of(gpu)?.into_iter().map(|holder| &holder.device);
        Some(devices.collect::<BTreeSet<_>>().len())
    }
}

impl Offered {
    pub fn new(devices: impl Iterator<Item = Device>) -> Self {
        let mut by_gpu: BTreeMap<_, Vec<_>> = BTreeMap::new();
        devices.for_each(|device| by_gpu.entry(device.gpu).or_default().push(device));
        by_gpu.values_mut().for_each(Vec::shrink_to_fit);
        Self(Arc::new(by_gpu))
    }

    /// `None` asks for the untraced devices.
    pub fn of(&self, gpu: Option<GpuId>) -> &[Device] {
        self.0.get(&gpu).map_or(&[], Vec::as_slice)
    }

    pub fn gpus(&self) -> impl Iterator<Item = GpuId> {
        self.0.keys().flatten().copied()
    }

    pub fn all(&self) -> impl Iterator<Item = &Device> {
        self.0.values().flatten()
    }
}

impl Device {
    pub fn new(origin: Origin) -> Self {
        Self { origin, issuer: None, gpu: None, share: None, replica: None, link: None }
    }

    pub fn untraced(name: DeviceName) -> Self {
        Self::new(Origin::OtherPlugin(name))
    }

    /// Returns `None` for a claim's device.
    pub fn name(&self) -> Option<&DeviceName> {
        match &self.origin {
            Origin::OtherPlugin(name) | Origin::Builtin(name) => Some(name),
            Origin::Claim { .. } => None,
        }
    }

    /// Whether the agent handed it out, as device plugin or as DRA driver.
    pub fn is_own(&self) -> bool {
        !matches!(self.origin, Origin::OtherPlugin(_))
    }

    /// Whether `mode` hands out such devices. `stock` and `links` both go through other plugins.
    pub fn is_of(&self, mode: Advertise) -> bool {
        match self.origin {
            Origin::OtherPlugin(_) => !mode.is_own(),
            Origin::Builtin(_) => mode == Advertise::Builtin,
            Origin::Claim { .. } => mode == Advertise::Dra,
        }
    }

    /// Whether it is untraced, and nothing rules out this GPU.
    pub fn may_be_of(&self, gpu: &Gpu) -> bool {
        self.gpu.is_none()
            && self.issuer.is_none_or(|plugin| {
                plugin.has_uuid_ids && plugin.vendor == Some(gpu.vendor) && gpu.uuid.is_none()
            })
    }
}

impl Holder {
    /// Names the pod for a message, as `namespace/pod` where that is known.
    pub fn pod(&self) -> String {
        let Container { namespace, pod, .. } = &self.container;
        match &self.source {
            _ if !pod.is_empty() => format!("{namespace}/{pod}"),
            Source::Checkpoint { pod_uid } => format!("the pod with UID {pod_uid}"),
            _ => format!("the holder of {}", self.share()),
        }
    }

    /// The share's id where it has one, and else the plugin's id of the device.
    pub fn share(&self) -> String {
        match (self.device.share, &self.device.origin) {
            (Some(share), _) => share.to_string(),
            (None, Origin::OtherPlugin(name) | Origin::Builtin(name)) => name.id.clone(),
            (None, Origin::Claim { claim, .. }) => {
                let gpu = self.device.gpu.map(|gpu| gpu.to_string()).unwrap_or_default();
                format!("{claim}/{gpu}")
            }
        }
    }
}

/// The finding for work that is held back for pods.
pub fn waiting_for(pods: &BTreeSet<String>, what: &str, level: Level) -> Finding {
    let pods = joined(pods);
    let message = format!("{what} waits, because it would take a device from these pods: {pods}");
    let fix = "wait until enough of them have ended, or delete them: a running agent then finishes \
               the change. Under a stock plugin, `kubectl cordon` keeps new pods off. To go ahead \
               at the pods' cost, use --force or `force = true`";
    Code::WaitingForPods.at(level, message, fix)
}

/// The finding for work that is held back until the kubelet reports its allocations.
pub fn waiting_for_kubelet(what: &str, level: Level) -> Finding {
    Code::WaitingForPods.at(
        level,
        format!("{what} waits, because it may take devices from pods and the kubelet does not say which"),
        "try again once the kubelet answers, as a running agent does by itself; --force goes ahead now",
    )
}

/// The finding for work that would have waited, but for `force`.
pub fn overridden(pods: &BTreeSet<String>) -> Option<Finding> {
    let message = format!("`force` takes a device from these pods: {}", joined(pods));
    let fix = "delete them soon, since they may fail at their next restart";
    (!pods.is_empty()).then(|| Code::PodsOverridden.warning(message, fix))
}

fn joined(pods: &BTreeSet<String>) -> String {
    pods.iter().map(String::as_str).collect::<Vec<_>>().join(", ")
}
