//! Files that earlier releases stored. Ledger and claims formats are in `undo.rs` and `dra.rs`.

use std::os::unix::fs::MetadataExt;

use serde_json::{Value, json};

use crate::hosts::{Card, Host};
use crate::support::{
    CONFIG, Daemon, DeviceManager, KNOWN, Kubelet, OWN_AMD, ROCM_ENTRIES, SOCKETS, eventually,
    radeon, radeon_share, t4,
};

const KNOWN_FORMAT_1: &str = include_str!("ledgers/known-format-1.json");

/// The earlier release had listed a pod with share 1, allocated share 2, and seen a T4 fault.
#[test]
fn an_upgrade_within_one_boot_keeps_holders_grants_faults_and_settings() {
    let host = Host::with(&[&t4(), &radeon()]);
    let mut boot_state: Value = include_str!("ledgers/memory-1d624c5.json").parse().unwrap();
    // A fault lasts only while these files keep their inode and modification time.
    let stamps = &mut boot_state["recall"]["bindings"]["0000:00:04.0"]["stamps"];
    for (key, path) in
        [("driver_link", t4().directory() + "/driver"), ("file", t4().information_file())]
    {
        let found = host.path(&path).symlink_metadata().unwrap();
        stamps[key] =
            json!({"inode": found.ino(), "modified": [found.mtime(), found.mtime_nsec()]});
    }
    host.write("/run/gpushare/memory.json", boot_state.to_string());
    let status = host.ok("status");
    assert_eq!(status.column("gpus", "shares"), json!([3, 4]));
    assert_eq!(status.column("gpus", "healthy"), json!([false, true]));

    host.write(CONFIG, "advertise = 'builtin'\nshares = 1");
    let manager = DeviceManager::start(host.path(SOCKETS));
    let _agent = Daemon::start(&host, "");
    eventually("the held shares are listed", || {
        manager.healthy(OWN_AMD) == [1, 2].map(radeon_share)
    });
}

/// The earlier release made a directory for each share of a partition.
#[test]
fn an_earlier_rocm_view_keeps_its_held_entries() {
    let host = Host::with(&[&Card::mi300x("0000:05:00.0", 0, 2)]);
    let entries = [1, 2].map(|index| format!("0000:05:00.0-amdgpu_xcp_1-share{index}"));
    let drm = |entry: &String| format!("{ROCM_ENTRIES}/{entry}/drm");
    let target = "/sys/devices/platform/amdgpu_xcp_1/drm";
    entries.iter().for_each(|entry| host.link(&drm(entry), target));
    let kubelet = Kubelet::start(&host);
    host.run_pod(&kubelet, "job", "amd.com/gpu", &entries[1]);

    host.ok("--once --shares 2").finds("waiting-for-pods", &["team/job"]);
    for entry in &entries {
        assert!(host.target(&format!("{ROCM_ENTRIES}/{entry}")).is_some());
        assert_eq!(host.target(&drm(entry)).unwrap(), target);
    }
}

#[test]
fn a_known_json_of_format_1_opens_with_nothing_lost() {
    let host = Host::with(&[&Card::t4("0000:15:00.0", 0), &Card::t4("0000:24:00.0", 1)]);
    host.write(KNOWN, KNOWN_FORMAT_1);
    host.write(CONFIG, "shars = 2");
    let _agent = Daemon::start_checked(&host);
    let links = host.nvidia_links().into_values();
    assert!(links.eq(["nvidia1", "nvidia0", "nvidia0", "nvidia1"]));

    let [before, after] =
        [KNOWN_FORMAT_1, &host.read(KNOWN).unwrap()].map(|text| text.parse::<Value>().unwrap());
    for key in ["gpus", "links"] {
        assert_eq!(after[key], before[key]);
    }
    for key in ["sizing", "advertise", "rules", "node_name"] {
        assert_eq!(after["settings"][key], before["settings"][key]);
    }
}

#[test]
fn a_garbled_or_newer_record_is_left_alone_and_the_shares_are_made() {
    for content in ["{", r#"{"version": 2}"#] {
        let host = Host::with(&[&t4()]);
        host.write(KNOWN, content);
        host.ok("--once").finds("known-unusable", &[KNOWN]);
        assert_eq!((host.nvidia_links().len(), host.read(KNOWN).unwrap().as_str()), (3, content));
    }
}
