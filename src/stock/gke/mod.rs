//! GKE's device plugin, which takes its count from `gpu_config.json`.

mod edit;
mod json;
mod plan;
mod rewrite;

pub use plan::wants_links;
pub use rewrite::GkeConfigSeen;

use super::find::{has_deleted_directory, reads};
use super::nvidia::{RESOURCE, RESOURCES};
use super::{InputPlanner, Limit, StockPlugin, Tracer, trace};
use crate::config::Settings;
use crate::containers::Process;
use crate::host::Host;
use crate::model::{
    Change, Code, Device, DeviceName, Finding, InputKind, MigId, Offered, Output, Plugin,
    PluginInput, PluginProcess, PluginSpec, Plugins, SharedGpu, Snapshot, Vendor,
};

/// Only GKE's node images have this directory.
pub const NODE_MARK: &str = "/home/kubernetes/bin";
pub const USE_STOCK: &str =
    "use `--advertise stock`, with --adopt-links if the symlinks are someone else's";
const FILE: &str = "/etc/nvidia/gpu_config.json";

const INPUT: PluginInput =
    PluginInput { path: FILE, name: "GKE plugin config", kind: InputKind::ForeignFile };

pub const SPEC: Plugin = &PluginSpec {
    key: "gke",
    name: "GKE's device plugin",
    vendor: Some(Vendor::Nvidia),
    socket_prefix: "nvidiaGPU-",
    executable: Some("nvidia-gpu-device-plugin"),
    resource: Some(RESOURCE),
    input: Some(&INPUT),
    start_advice: "see why with `kubectl -n kube-system get pods -o wide`",
    stop_advice: "give the node pool the label gke-no-default-nvidia-gpu-device-plugin=true",
    mig_advice: "create the node pool with `gpu-partition-size`, which must then fit every GPU of the node",
    ..PluginSpec::DEFAULT
};

pub fn is_gke_node(host: &Host, sockets: &[String]) -> bool {
    sockets.iter().any(|name| name.starts_with(SPEC.socket_prefix)) || host.exists(NODE_MARK)
}

pub struct Gke;

impl StockPlugin for Gke {
    fn spec(&self) -> Plugin {
        SPEC
    }

    /// Its ids read `nvidia0`, `nvidia0/vgpu3` or `nvidia0/gi7/vgpu3`. The old plugin also makes ids of symlinks' names.
    fn trace(&self, name: &DeviceName, tracer: &Tracer) -> Option<Device> {
        RESOURCES.iter().find(|resource| **resource == name.resource)?;
        let rest = name.id.strip_prefix("nvidia")?;
        let number: u32 = rest.split('/').next()?.parse().ok()?;
        let (_, replica) = trace::split_replica(&name.id, "/vgpu");
        // The plugin offers only the first compute instance of a GPU instance.
        let instance = rest.split('/').find_map(|part| part.strip_prefix("gi")?.parse().ok());
        let instance = instance.map(|gpu_instance| MigId { gpu_instance, compute_instance: 0 });
        let node = format!("nvidia{number}");
        let gpu = tracer.find(|gpu| {
            gpu.id.mig() == instance && gpu.nodes.iter().any(|own| own.ends_with(&node))
        });
        let device = trace::device(SPEC, name, gpu, replica);
        let link = Some(number);
        Some(match (tracer.dev.foreign_links.get(&number), tracer.dev.own_links.get(&number)) {
            (Some(end), _) => {
                let gpu = tracer.find(|gpu| gpu.nodes.contains(end)).map(|gpu| gpu.id);
                Device { gpu, share: None, link, ..device }
            }
            (_, Some(&share)) if device.gpu.is_none() => {
                Device { gpu: Some(share.gpu), share: Some(share), link, ..device }
            }
            _ => device,
        })
    }

    fn is_expected(&self, plugins: &Plugins) -> bool {
        plugins.on_gke
    }

    fn inspect(&self, host: &Host, process: &Process, found: &mut PluginProcess) {
        let file = process.flag("gpu-config").unwrap_or(FILE.into());
        let is_read = reads(host, process, &file, FILE);
        found.reads_input = Some(is_read);
        found.has_stale_mount = !is_read && has_deleted_directory(process, &file);
    }

    fn plan(&self, planner: &mut InputPlanner) {
        plan::plan(planner);
    }

    /// The old plugin notices a new symlink by itself, but goes on listing one that has gone.
    fn loses_a_device_by(&self, change: &Change) -> bool {
        change.output == Output::NvidiaLinks && change.after.is_none()
    }

    fn patch_advice(&self, _: &Settings) -> Option<String> {
        Some("mount the host's /etc/nvidia into its pod, and drop any -gpu-config".into())
    }

    fn limit(&self, _: &[&SharedGpu]) -> Option<Limit> {
        let what = "refuses a container that asks for more than one shared GPU";
        Some(Limit { what, advice: format!("ask for `{RESOURCE}: 1`") })
    }

    /// Only the kubelet's device list distinguishes the old plugin from the new one.
    fn diagnose(&self, snapshot: &Snapshot, plugins: &Plugins, links: usize) -> Option<Finding> {
        let offered = Vec::from_iter(snapshot.allocations.offered.iter().flat_map(Offered::all));
        match offered.as_slice() {
            _ if !plugins.runs(SPEC) || links == 0 => None,
            [] => Some(Code::LinksUnusable.warning(
                "GKE's plugin can use the /dev/nvidiaN symlinks only if it is from before April 2025, \
                 and the kubelet does not tell whether it is",
                USE_STOCK,
            )),
            offered if offered.iter().any(|device| device.link.is_some()) => None,
            _ => Some(Code::LinksUnusable.error(
                "GKE's plugin lists none of the /dev/nvidiaN symlinks: since April 2025 it ignores them, \
                 and restarts its server every 10 s while they exist",
                USE_STOCK,
            )),
        }
    }
}
