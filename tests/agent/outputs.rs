//! The exact inputs of the stock plugins, the aliases and the labels.

use serde_json::json;

use crate::hosts::{Card, Host};
use crate::support::{
    CONFIG, LABELS, NVIDIA_CONFIG, ROCM_ENTRIES, SHARES, radeon, t4, two_nvidia_cards,
};

#[test]
fn nvidias_plugin_gets_replicas_or_a_bare_version() {
    let host = Host::with(&[&t4()]);
    host.ok("--once --shares 16");
    insta::assert_snapshot!(host.read(NVIDIA_CONFIG).unwrap(), @"
    version: v1
    sharing:
      timeSlicing:
        resources:
          - name: nvidia.com/gpu
            replicas: 16
    ");
    host.ok("--once --shares 1");
    assert_eq!(host.read(NVIDIA_CONFIG).unwrap(), "version: v1\n");
}

#[test]
fn nvidias_plugin_gets_the_smallest_of_unequal_counts() {
    let [first, second] = two_nvidia_cards();
    let host = Host::with(&[&first, &second]);
    host.write(CONFIG, "shares = 8\n[[gpu]]\nmatch = { model = '*t4' }\nshares = 2");
    host.ok("--once").finds("unequal-shares", &["warning", "0000-01-00-0 wants 8", "builtin"]);
    assert!(host.read(NVIDIA_CONFIG).unwrap().ends_with("replicas: 2\n"));
}

#[test]
fn the_config_label_is_only_set_to_a_listed_count() {
    let host = Host::with(&[&t4()]);
    host.write(CONFIG, "nvidia_config_label = true");
    host.ok("--once --shares 16");
    assert!(host.read(LABELS).unwrap().ends_with("nvidia.com/device-plugin.config=gpushare-16\n"));
    host.ok("--once --shares 17").finds("label-count-unlisted", &["17"]);
    assert!(host.read(LABELS).unwrap().ends_with("device-plugin.config=gpushare-16\n"));
}

#[test]
fn rocms_view_has_an_entry_for_every_share() {
    let cards: Vec<_> =
        (0..8).map(|number| Card::mi300x(&format!("0000:{number}5:00.0"), number, 1)).collect();
    let host = Host::with(&cards.iter().collect::<Vec<_>>());
    host.ok("--once --shares 16").finds("plugin-limit", &["fills one GPU", "builtin"]);
    assert_eq!(host.names(ROCM_ENTRIES).len(), 128);
    for entry in ["0000:75:00.0", "0000:75:00.0-share1", "0000:75:00.0-share15"] {
        assert_eq!(host.target(&format!("{ROCM_ENTRIES}/{entry}")), Some(cards[7].directory()));
    }
    assert_eq!(host.read("/var/lib/gpushare/plugins/rocm/boot_id").unwrap(), "first-boot\n");
}

#[test]
fn rocms_view_adds_the_partitions_that_the_plugin_does_not_find_itself() {
    let card = Card::mi300x("0000:05:00.0", 0, 2);
    let dotted = Card { xcp_separator: '.', ..Card::mi300x("0000:06:00.0", 2, 2) };
    let host = Host::with(&[&card, &dotted]);
    host.ok("--once --shares 2");
    insta::assert_snapshot!(host.names(ROCM_ENTRIES).join("\n"), @"
    0000:05:00.0
    0000:05:00.0-amdgpu_xcp_1-share1
    0000:05:00.0-share1
    0000:06:00.0
    0000:06:00.0-amdgpu_xcp.3-share0
    0000:06:00.0-amdgpu_xcp.3-share1
    0000:06:00.0-share1
    ");
    let target =
        |name| host.target(&format!("{ROCM_ENTRIES}/0000:05:00.0-amdgpu_xcp_1-share1/{name}"));
    assert_eq!(target("drm").unwrap(), "/sys/devices/platform/amdgpu_xcp_1/drm");
    // The plugin mounts only the directory above the entries.
    let entry = host.target(&format!("{ROCM_ENTRIES}/0000:05:00.0-amdgpu_xcp_1-share1"));
    assert_eq!(entry.unwrap(), "../partitions/0000:05:00.0-amdgpu_xcp_1");
    for name in ["numa_node", "current_compute_partition", "current_memory_partition"] {
        assert_eq!(target(name), Some(format!("{}/{name}", card.directory())));
    }
}

#[test]
fn links_mode_makes_aliases_and_labels_alone() {
    let host = Host::with(&[&radeon()]);
    let dri = host.names("/dev/dri");
    host.ok("--once --shares 16 --advertise links");
    assert_eq!(host.names(SHARES).len(), 16);
    for share in host.names(SHARES) {
        assert_eq!(host.names(&format!("{SHARES}/{share}")), ["card0", "renderD128"]);
        let target = host.target(&format!("{SHARES}/{share}/renderD128"));
        assert_eq!(target.unwrap(), "../../../dri/renderD128");
    }
    assert!(host.has(LABELS) && !host.has("/var/lib/gpushare/plugins"));
    assert_eq!(host.names("/dev/dri"), dri);
}

#[test]
fn labels_are_totals_with_the_smallest_of_what_differs() {
    let mi300x = Card::mi300x("0000:05:00.0", 1, 1);
    let host = Host::with(&[&t4(), &radeon(), &mi300x]);
    host.write(CONFIG, "[[gpu]]\nmatch = { model = '*MI300X*' }\nshare_memory = '24GiB'");
    host.ok("--once");
    let file = host.read(LABELS).unwrap();
    insta::assert_snapshot!(file, @"
    gpushare.io/amd.count=2
    gpushare.io/amd.driver=amdgpu
    gpushare.io/amd.memory-mib=12272
    gpushare.io/amd.model=mixed
    gpushare.io/amd.shares=12
    gpushare.io/amd.shares-per-gpu=4
    gpushare.io/nvidia.count=1
    gpushare.io/nvidia.driver=550.90.07
    gpushare.io/nvidia.model=Tesla-T4
    gpushare.io/nvidia.shares=4
    gpushare.io/nvidia.shares-per-gpu=4
    gpushare.io/shares=16
    ");
    assert_eq!(host.run("labels").stdout, file);
    assert_eq!(host.run("labels --format kubelet").stdout, file.trim().replace('\n', ",") + "\n");
    assert_eq!(host.ok("labels").json()["gpushare.io/shares"], "16");
}

#[test]
fn an_ignored_gpu_gets_no_share_symlink_or_label() {
    let apu = Card { graphics_version: 90012, ..Card::radeon("0000:0c:00.0", 1) };
    let host = Host::with(&[&radeon(), &apu]);
    host.write(CONFIG, "[[gpu]]\nmatch = { integrated = true }\nignore = true");
    let run = host.ok("--once --shares 2");
    assert_eq!(run.json()["skipped"], json!([{"pci": apu.pci, "reason": "ignored"}]));
    assert_eq!(host.names(SHARES), ["0000-0b-00-0-s0", "0000-0b-00-0-s1"]);
    assert_eq!(host.names(ROCM_ENTRIES), ["0000:0b:00.0", "0000:0b:00.0-share1"]);
    assert!(host.read(LABELS).unwrap().contains("amd.count=1\n"));
}

#[test]
fn one_output_that_fails_does_not_stop_the_others() {
    let host = Host::with(&[&t4()]);
    host.write("/etc/kubernetes", "not a directory");
    host.exits(1, "--once").finds("write-failed", &["error", "labels file", "/etc/kubernetes"]);
    assert!(host.has(NVIDIA_CONFIG) && host.nvidia_links().len() == 3);
    host.remove("/etc/kubernetes");
    host.ok("--once");
    assert!(host.has(LABELS));
}
