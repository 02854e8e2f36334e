//! Finding the stock plugins' processes, and whether they read what the agent writes.
//!
//! A socket is only connected to and closed. A request could disturb the plugin.

use std::path::{Path, PathBuf};

use base64::prelude::{BASE64_STANDARD, Engine};
use strum::VariantArray;

use super::checkpoint::CHECKPOINT;
use super::pod_resources::{self, USUAL_ROOTS};
use super::process::Process;
use super::socket::connect;
use crate::host::Host;
use crate::model::{PLUGIN_SOCKETS, PluginProcess, PluginSocket, Plugins, StockPlugin};

/// Only GKE's node images have this folder.
pub const GKE_MARK: &str = "/home/kubernetes/bin";

/// How its socket's name starts, and its executable's name.
fn marks(plugin: StockPlugin) -> (&'static str, &'static str) {
    match plugin {
        StockPlugin::Gke => ("nvidiaGPU-", "nvidia-gpu-device-plugin"),
        StockPlugin::Nvidia => ("nvidia-gpu.", "nvidia-device-plugin"),
        StockPlugin::Rocm => ("amd.com_", "k8s-device-plugin"),
        StockPlugin::Intel => ("gpu.intel.com-", "intel_gpu_device_plugin"),
    }
}

/// How the paths start that change when a kubelet or a plugin comes or goes, or a pod is given a
/// device.
pub fn telling_paths() -> impl Iterator<Item = PathBuf> {
    let sockets = StockPlugin::VARIANTS.iter().map(|plugin| marks(*plugin).0);
    let names = sockets.chain([CHECKPOINT]).map(|name| Path::new(PLUGIN_SOCKETS).join(name));
    names.chain(USUAL_ROOTS.map(|root| Path::new(root).join(pod_resources::SOCKET)))
}

pub fn find_plugins(host: &Host) -> Plugins {
    let sockets = host.list(PLUGIN_SOCKETS).unwrap_or_default();
    let has_gke_socket = sockets.iter().any(|name| name.starts_with(marks(StockPlugin::Gke).0));
    let listening: Vec<_> = sockets.iter().filter_map(|name| listener(host, name)).collect();
    let proc = host.locate("/proc").unwrap_or_default();
    let processes = Process::all(host);

    let mut running = Vec::new();
    for &plugin in StockPlugin::VARIANTS {
        let peers = listening.iter().filter(|it| it.plugin == Some(plugin)).map(|it| it.pid);
        let serving = peers.clone().map(|pid| match Process::new(&proc, pid) {
            process if process.id().is_some() => process,
            _ => Process::in_own_namespace(pid),
        });
        // A plugin that waits for its driver has no socket yet.
        let named =
            processes.iter().filter(|(name, it)| name == marks(plugin).1 && it.is_trusted());
        let mut found = Vec::new();
        for process in serving.chain(named.map(|(_, process)| process.clone())) {
            found.extend(describe(host, plugin, &process).filter(|it| !found.contains(it)));
        }
        if found.is_empty() && peers.clone().any(|pid| pid == 0) {
            let (id, reads_input, own_count) = (None, None, None);
            found.push(PluginProcess { plugin, id, reads_input, filters_gpus: false, own_count });
        }
        running.append(&mut found);
    }
    Plugins { on_gke: has_gke_socket || host.exists(GKE_MARK), running, listening }
}

/// `None` for a socket that is dead, or is no known plugin's.
fn listener(host: &Host, socket: &str) -> Option<PluginSocket> {
    let plugin = StockPlugin::VARIANTS.iter().copied().find(|it| socket.starts_with(marks(*it).0));
    let name = socket.trim_end_matches(".sock");
    let resource = match plugin {
        Some(StockPlugin::Gke) => "nvidia.com/gpu".into(),
        Some(StockPlugin::Nvidia) => name.replacen("nvidia-", "nvidia.com/", 1),
        Some(StockPlugin::Rocm) => name.replacen('_', "/", 1),
        Some(StockPlugin::Intel) => name.replacen('-', "/", 1),
        None => {
            let (encoded, _started) = name.strip_prefix("gdp-")?.rsplit_once('-')?;
            String::from_utf8(BASE64_STANDARD.decode(encoded).ok()?).ok()?
        }
    };
    let pid = connect(host, &Path::new(PLUGIN_SOCKETS).join(socket)).ok()?.peer;
    Some(PluginSocket { resource, name: socket.into(), plugin, pid })
}

fn describe(host: &Host, plugin: StockPlugin, process: &Process) -> Option<PluginProcess> {
    let id = process.id()?;
    let (reads_input, filters_gpus) = match plugin {
        StockPlugin::Gke => {
            let file = process.flag("gpu-config").unwrap_or(StockPlugin::GKE_INPUT.into());
            (Some(reads(host, process, &file, StockPlugin::GKE_INPUT)), false)
        }
        StockPlugin::Nvidia => {
            let file = process.flag("config-file").map(Some).or(process.variable("CONFIG_FILE"));
            let is_ours = |file: String| reads(host, process, &file, StockPlugin::NVIDIA_INPUT);
            let visible = process.variable("NVIDIA_VISIBLE_DEVICES");
            let sees_all = visible.is_some_and(|it| it.is_none_or(|gpus| gpus == "all"));
            (file.map(|file| file.is_some_and(is_ours)), !sees_all)
        }
        StockPlugin::Rocm => {
            let view = host.locate(Path::new(StockPlugin::ROCM_INPUT).join("amdgpu/drivers")).ok();
            let drivers = Path::new("/sys/module/amdgpu/drivers");
            let is_mounted = view.is_some_and(|view| process.sees(drivers, &view));
            (process.has_own_root().map(|_| is_mounted), false)
        }
        StockPlugin::Intel => {
            (Some(false), ["allow-ids", "deny-ids"].iter().any(|it| process.flag(it).is_some()))
        }
    };
    let own_count = match process.flag("shared-dev-num") {
        _ if plugin != StockPlugin::Intel => None,
        flag => flag.map_or(Some(1), |count| count.parse().ok()),
    };
    Some(PluginProcess { plugin, id: Some(id), reads_input, filters_gpus, own_count })
}

/// Folders are compared, not files: a file that is mounted by itself never shows a rename.
fn reads(host: &Host, process: &Process, theirs: &str, ours: &str) -> bool {
    let (theirs, ours) = (Path::new(theirs), Path::new(ours));
    let (Some(their_folder), Some(our_folder)) = (theirs.parent(), ours.parent()) else {
        return false;
    };
    let is_mounted = host.locate(our_folder).is_ok_and(|place| process.sees(their_folder, &place));
    (is_mounted && theirs.file_name() == ours.file_name())
        || (theirs == ours && process.has_own_root() != Some(true))
}
