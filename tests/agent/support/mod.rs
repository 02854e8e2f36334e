mod api_server;
mod daemon;
mod fakes;
mod kubelet;
mod run;

use std::collections::BTreeMap;
use std::io::Write;
use std::path::PathBuf;
use std::time::{Duration, Instant};

pub use api_server::ApiServer;
pub use daemon::Daemon;
pub use fakes::{Nvml, Plugin};
pub use kubelet::{AMD, Kubelet, NVIDIA};
pub use run::Run;

use crate::hosts::{Card, Host};

pub const CONFIG: &str = "/etc/gpushare/config.toml";
pub const GKE_CONFIG: &str = "/etc/nvidia/gpu_config.json";
pub const LABELS: &str = "/etc/kubernetes/node-feature-discovery/features.d/gpushare";
pub const LEDGER: &str = "/var/lib/gpushare/state.json";
pub const NVIDIA_CONFIG: &str = "/var/lib/gpushare/plugins/nvidia/config.yaml";
pub const ROCM_ENTRIES: &str = "/var/lib/gpushare/plugins/rocm/amdgpu/drivers/pci:amdgpu";
pub const SHARES: &str = "/dev/gpushare/shares";

pub fn t4() -> Card {
    Card::t4("0000:00:04.0", 0)
}

pub fn radeon() -> Card {
    Card::radeon("0000:0b:00.0", 0)
}

/// Minors run against the PCI order, as they can.
pub fn two_nvidia_cards() -> [Card; 2] {
    [Card::rtx_4090("0000:01:00.0", 1), Card::t4("0000:05:00.0", 0)]
}

impl Host {
    /// Like [`Host::contents`], by paths below the root, to compare hosts.
    pub fn portable_contents(&self) -> BTreeMap<PathBuf, String> {
        let below_root = |(path, content): (PathBuf, _)| {
            (path.strip_prefix(self.root()).unwrap().into(), content)
        };
        self.contents().into_iter().map(below_root).collect()
    }

    /// The count in GKE's file, if it is set.
    pub fn gke_count(&self) -> Option<u64> {
        let config: serde_json::Value = self.read(GKE_CONFIG)?.parse().ok()?;
        config["GPUSharingConfig"]["MaxSharedClientsPerGPU"].as_u64()
    }
}

/// The limit only ends a test that has failed. It is below the resync's minute, so that an event
/// must have done the waking.
#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let limit = Instant::now() + Duration::from_secs(40);
    while !holds() {
        assert!(Instant::now() < limit, "never happened: {what}");
        std::thread::sleep(Duration::from_millis(2));
    }
}

#[track_caller]
pub fn reaches(host: &Host, shares: usize) {
    eventually(&format!("{shares} shares"), || host.names(SHARES).len() == shares);
}

/// Goes around the test harness, which hides the output of a test that passes.
pub fn skip(why: &str) {
    let test = std::thread::current();
    let line = format!("SKIPPED {}: {why}\n", test.name().unwrap_or_default());
    std::io::stderr().write_all(line.as_bytes()).unwrap();
}
