//! Paths, cards and waiting functions that the tests share.

mod daemon;
mod disk;
mod fakes;
mod node;
mod run;

use std::collections::BTreeMap;
use std::io::Write;
use std::path::PathBuf;
use std::time::{Duration, Instant};

pub use crate::peers::Driver;
pub use daemon::Daemon;
pub use disk::SmallDisk;
pub use fakes::{Nvml, Plugin};
pub use node::Node;
pub use run::Run;

pub use crate::hosts::processes::pod_uid;
use crate::hosts::{Card, Host};
pub use crate::peers::kubelet::{AMD, NVIDIA};
pub use crate::peers::{ApiServer, DeviceManager, Kubelet, device_manager};

pub const CDI: &str = "/run/cdi/gpushare.json";
pub const CONFIG: &str = "/etc/gpushare/config.toml";
pub const DRA: &str = "advertise = 'dra'\nnode_name = 'gpu-1'\n";
pub const GKE_CONFIG: &str = "/etc/nvidia/gpu_config.json";
pub const KNOWN: &str = "/var/lib/gpushare/known.json";
pub const LABELS: &str = "/etc/kubernetes/node-feature-discovery/features.d/gpushare";
pub const LEDGER: &str = "/var/lib/gpushare/state.json";
pub const NVIDIA_CONFIG: &str = "/var/lib/gpushare/plugins/nvidia/config.yaml";
pub const OWN_NVIDIA: &str = "gpushare.io/nvidia";
pub const OWN_AMD: &str = "gpushare.io/amd";
/// The id of [`radeon`].
pub const RADEON: &str = "0000-0b-00-0";
pub const ROCM_ENTRIES: &str = "/var/lib/gpushare/plugins/rocm/amdgpu/drivers/pci:amdgpu";
pub const SOCKETS: &str = "/var/lib/kubelet/device-plugins";
pub const OPEN_NODES: &str = "/dev/gpushare/open";
pub const SHARES: &str = "/dev/gpushare/shares";

pub fn t4() -> Card {
    Card::t4("0000:00:04.0", 0)
}

pub fn radeon() -> Card {
    Card::radeon("0000:0b:00.0", 0)
}

pub fn radeon_share(index: u32) -> String {
    format!("{RADEON}-s{index}")
}

pub fn split_h100() -> Card {
    Card::h100("0000:ca:00.0", 0)
}

/// A host with NVML, a plain H100, and [`split_h100`] in four MIG instances.
pub fn mig_host() -> Host {
    let host = Host::with(&[&Card::h100("0000:17:00.0", 1), &split_h100()]);
    Nvml::install(&host, "/usr/lib", "ok");
    split_h100().split(&host, &crate::hosts::mig::ONE_LARGE_THREE_SMALL);
    host
}

/// Two cards whose minors are in the reverse of their PCI order, as can happen.
pub fn two_nvidia_cards() -> [Card; 2] {
    [Card::rtx_4090("0000:01:00.0", 1), Card::t4("0000:05:00.0", 0)]
}

impl Host {
    /// Like [`Host::contents`], but keyed by paths relative to the root, to compare two hosts.
    pub fn portable_contents(&self) -> BTreeMap<PathBuf, String> {
        let below_root = |(path, content): (PathBuf, _)| {
            (path.strip_prefix(self.root()).unwrap().into(), content)
        };
        self.contents().into_iter().map(below_root).collect()
    }

    /// Starts a device manager, and the agent in `builtin` mode with `config`. Returns once `count`
    /// devices of `resource` are healthy.
    #[track_caller]
    pub fn serve(&self, config: &str, resource: &str, count: usize) -> (DeviceManager, Daemon) {
        self.write(CONFIG, format!("advertise = 'builtin'\n{config}"));
        let both = (DeviceManager::start(self.path(SOCKETS)), Daemon::start(self, ""));
        wait_for_healthy(&both.0, resource, count);
        both
    }

    /// Configures `dra` mode with `config`, and gives the host an API server and the kubelet's
    /// plugin registry.
    pub fn set_up_dra(&self, config: &str) -> ApiServer {
        self.write(CONFIG, format!("{DRA}{config}"));
        self.directory("/var/lib/kubelet/plugins_registry");
        ApiServer::start(self)
    }

    pub fn start_driver(&self) -> (Daemon, Driver) {
        (Daemon::start(self, ""), Driver::connect(self, "/var/lib/kubelet"))
    }

    /// The `containerEdits` of each device in a CDI spec.
    pub fn cdi_devices(&self, file: &str) -> BTreeMap<String, serde_json::Value> {
        let spec: serde_json::Value =
            self.read(file).map_or_else(Default::default, |text| text.parse().unwrap());
        let devices = spec["devices"].as_array().into_iter().flatten();
        let mut by_name = BTreeMap::new();
        for device in devices {
            let name = device["name"].as_str().unwrap();
            let earlier = by_name.insert(name.into(), device["containerEdits"].clone());
            assert_eq!(earlier, None, "a runtime drops a spec that has {name} twice");
        }
        by_name
    }

    /// The paths that a container gets for one of the agent's CDI devices.
    pub fn cdi_nodes(&self, name: &str) -> String {
        let edits = self.cdi_devices(CDI).remove(name).unwrap_or_default();
        let nodes = edits["deviceNodes"].as_array().into_iter().flatten();
        nodes.map(|node| node["path"].as_str().unwrap()).collect::<Vec<_>>().join(" ")
    }

    /// The count in GKE's file, if it is set.
    pub fn gke_count(&self) -> Option<u64> {
        let config: serde_json::Value = self.read(GKE_CONFIG)?.parse().ok()?;
        config["GPUSharingConfig"]["MaxSharedClientsPerGPU"].as_u64()
    }
}

/// Waits until `holds` is true. The time limit only ends a test that has failed. It is below the
/// resync interval of one minute, so that an event must have woken the agent.
#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let limit = Instant::now() + Duration::from_secs(40);
    while !holds() {
        assert!(Instant::now() < limit, "never happened: {what}");
        std::thread::sleep(Duration::from_millis(2));
    }
}

#[track_caller]
pub fn wait_for_shares(host: &Host, shares: usize) {
    eventually(&format!("{shares} shares"), || host.names(SHARES).len() == shares);
}

#[track_caller]
pub fn wait_for_healthy(manager: &DeviceManager, resource: &str, count: usize) {
    eventually(&format!("{count} of {resource}"), || manager.healthy(resource).len() == count);
}

/// A host whose device nodes are real. Without the right to make them, this reports the test as
/// skipped and returns `None`.
pub fn host_with_real_nodes(cards: &[&Card]) -> Option<Host> {
    let host = Host::with(&[]).with_real_nodes();
    let mut mknod = std::process::Command::new("mknod");
    if !mknod.arg(host.path("/null")).args(["c", "1", "3"]).output().unwrap().status.success() {
        skip("device nodes cannot be made here");
        return None;
    }
    cards.iter().for_each(|card| card.arrive(&host));
    Some(host)
}

/// Reports a skipped test. It writes to stderr directly, because the test harness hides the output
/// of a test that passes.
pub fn skip(why: &str) {
    let test = std::thread::current();
    let line = format!("SKIPPED {}: {why}\n", test.name().unwrap_or_default());
    std::io::stderr().write_all(line.as_bytes()).unwrap();
}

/// Gives this thread a namespace of its own, which needs root.
pub fn unshare(namespace: rustix::thread::UnshareFlags) -> rustix::io::Result<()> {
    #[expect(deprecated, reason = "only unsharing the file table is unsound")]
    rustix::thread::unshare(namespace)
}
