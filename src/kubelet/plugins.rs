//! Finding the stock plugins' processes, and whether they read what the agent writes.
//!
//! A socket is only connected to and closed. A request could disturb the plugin.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use nix::fcntl::OFlag;
use nix::sys::socket::sockopt::PeerCredentials;
use nix::sys::socket::{AddressFamily, SockFlag, SockType, UnixAddr, connect, getsockopt, socket};
use strum::VariantArray;

use super::process::Process;
use crate::host::Host;
use crate::model::{PluginProcess, Plugins, StockPlugin};

/// The kubelet's `--root-dir` does not move this folder.
const SOCKET_FOLDER: &str = "/var/lib/kubelet/device-plugins";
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

/// How the paths of the stock plugins' sockets start.
pub fn socket_prefixes() -> impl Iterator<Item = PathBuf> {
    StockPlugin::VARIANTS.iter().map(|plugin| Path::new(SOCKET_FOLDER).join(marks(*plugin).0))
}

pub fn find_plugins(host: &Host) -> Plugins {
    let sockets = host.list(SOCKET_FOLDER).unwrap_or_default();
    let sockets_of = |plugin| sockets.iter().filter(move |name| name.starts_with(marks(plugin).0));
    let on_gke = host.exists(GKE_MARK) || sockets_of(StockPlugin::Gke).next().is_some();
    let proc = host.locate("/proc").unwrap_or_default();
    let pids = host.list("/proc").unwrap_or_default();
    let named: Vec<_> = (pids.iter().filter_map(|name| name.parse().ok()))
        .filter_map(|pid| Some((pid, Process::new(&proc, pid).executable_name()?)))
        .collect();

    let mut running = Vec::new();
    for &plugin in StockPlugin::VARIANTS {
        let peers: Vec<_> = sockets_of(plugin).filter_map(|name| peer(host, name)).collect();
        // A plugin that waits for its driver has no socket yet.
        let waiting = named.iter().filter(|(_, name)| name == marks(plugin).1);
        let waiting = waiting.map(|(pid, _)| Process::new(&proc, *pid)).filter(Process::is_trusted);
        let serving = peers.iter().map(|&pid| match Process::new(&proc, pid) {
            process if process.id().is_some() => process,
            _ => Process::in_own_namespace(pid),
        });
        for process in serving.chain(waiting) {
            running.extend(describe(host, plugin, &process).filter(|it| !running.contains(it)));
        }
        if peers.contains(&0) && running.iter().all(|it: &PluginProcess| it.plugin != plugin) {
            running.push(PluginProcess {
                plugin,
                id: None,
                reads_input: None,
                filters_gpus: false,
            });
        }
    }
    Plugins { on_gke, running }
}

/// The process that listens on a socket: 0 if it is outside our PID namespace, `None` if dead.
fn peer(host: &Host, name: &str) -> Option<i32> {
    // Through a descriptor, because under a long root the path would not fit a socket address.
    let mut options = File::options();
    options.read(true).custom_flags((OFlag::O_PATH | OFlag::O_NOFOLLOW).bits());
    let file = options.open(host.locate(Path::new(SOCKET_FOLDER).join(name)).ok()?).ok()?;
    let address = UnixAddr::new(format!("/proc/self/fd/{}", file.as_raw_fd()).as_str()).ok()?;
    let flags = SockFlag::SOCK_NONBLOCK | SockFlag::SOCK_CLOEXEC;
    let stream = socket(AddressFamily::Unix, SockType::Stream, flags, None).ok()?;
    connect(stream.as_raw_fd(), &address).ok()?;
    Some(getsockopt(&stream, PeerCredentials).ok()?.pid())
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
    Some(PluginProcess { plugin, id: Some(id), reads_input, filters_gpus })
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
