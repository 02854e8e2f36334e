//! The agent's behaviour when NVML is present, missing, failing or hanging.

use std::path::Path;

use serde_json::json;

use crate::hosts::{Card, Host};
use crate::peers::emulated;
use crate::support::{CONFIG, Daemon, LABELS, Nvml, Plugin, eventually, t4};

const LIB: &str = "/usr/lib64";

fn has_memory_label(host: &Host) -> bool {
    host.read(LABELS).is_some_and(|labels| labels.contains("nvidia.memory-mib=15360\n"))
}

#[test]
fn nvml_reports_the_memory_wherever_the_driver_is_installed() {
    for directory in [LIB, "/home/kubernetes/bin/nvidia/lib64", "/run/nvidia/driver/usr/lib64"] {
        let host = Host::with(&[&t4()]);
        host.write(&t4().information_file(), "GPU UUID: GPU-????????\nDevice Minor: 0\n");
        host.write(CONFIG, "share_memory = '5GiB'");
        Nvml::install(&host, directory, "ok");
        let run = host.ok("--once");
        let gpu = &run.json()["gpus"][0];
        assert_eq!([&gpu["memory_bytes"], &gpu["shares"]], [15_u64 << 30, 3]);
        assert_eq!(
            (gpu["uuid"].as_str(), run.finding("nvml-unavailable")),
            (Some(&*t4().uuid()), None)
        );
    }
}

/// A GH200 or a GB10 also has its GPU in a PCI domain other than 0.
#[test]
fn nvml_is_found_in_debians_directory_for_the_agents_own_architecture() {
    let own = if emulated().is_some() { "aarch64" } else { std::env::consts::ARCH };
    for machine in ["x86_64", "aarch64"] {
        for below in ["", "/nvidia/current"] {
            let host = Host::with(&[&Card::t4("0009:01:00.0", 0)]);
            Nvml::install(&host, &format!("/usr/lib/{machine}-linux-gnu{below}"), "ok");
            assert_eq!(host.ok("--once").column("gpus", "pci"), json!(["0009:01:00.0"]));
            assert_eq!(has_memory_label(&host), machine == own, "{machine}{below}");
        }
    }
}

#[test]
fn nvml_is_probed_once_per_binding_and_only_while_bound() {
    let host = Host::with(&[&t4()]);
    let nvml = Nvml::install(&host, LIB, "ok");
    ["--once", "--once", "status"].iter().for_each(|command| drop(host.ok(command)));
    t4().unbind(&host);
    host.ok("--once");
    assert_eq!(nvml.callers().len(), 1);
    t4().bind(&host);
    host.ok("--once");
    assert_eq!(nvml.callers().len(), 2);
}

#[test]
fn read_only_commands_do_not_load_nvml_while_device_nodes_are_missing() {
    let host = Host::with(&[&t4()]);
    let nvml = Nvml::install(&host, LIB, "ok");
    assert_eq!(host.ok("status").column("gpus", "memory_bytes"), json!([15_u64 << 30]));
    host.remove("/dev/nvidia0");
    ["status", "check", "labels", "--dry-run", "clean"]
        .iter()
        .for_each(|command| drop(host.ok(command)));
    assert_eq!(nvml.callers().len(), 1);
    host.ok("--once");
    assert_eq!(nvml.callers().len(), 2);
}

#[test]
fn without_nvml_shares_are_made_and_a_finding_says_what_is_unknown() {
    for (mode, cause) in [
        (None, "the host has no libnvidia-ml.so.1"),
        (Some("fail"), "version mismatch"),
        (Some("crash"), "exit status: 3"),
        (Some("hang"), "no answer in 10 s"),
    ] {
        let host = Host::with(&[&t4()]);
        let nvml = mode.map(|mode| Nvml::install(&host, LIB, mode));
        for command in ["--once --shares 16", "status"] {
            let words = ["warning", cause, "the memory of 0000:00:04.0 is unknown"];
            host.ok(command).finds("nvml-unavailable", &words);
        }
        assert_eq!(host.nvidia_links().len(), 15);
        assert!(nvml.is_none_or(|nvml| nvml.callers().len() == 1));
    }
}

#[test]
fn a_hang_holds_up_neither_the_shares_nor_a_stop() {
    let host = Host::with(&[&t4()]);
    let nvml = Nvml::install(&host, LIB, "hang");
    let mut agent = Daemon::start(&host, "");
    eventually("NVML is loaded", || !nvml.callers().is_empty());
    assert_eq!((host.nvidia_links().len(), agent.stop()), (3, Some(0)));
    assert!(!agent.log().contains("no answer"));
    let maps = Path::new("/proc").join(nvml.callers()[0].to_string()).join("maps");
    eventually("the child has ended", || std::fs::read(&maps).unwrap_or_default().is_empty());
}

#[test]
fn a_failure_is_retried_on_a_timer_and_not_by_each_reconcile() {
    let host = Host::with(&[&t4()]);
    let nvml = Nvml::install(&host, LIB, "fail");
    let agent = Daemon::start(&host, "");
    agent.logs("version mismatch");
    (0..10).for_each(|_| agent.resync());
    assert!(nvml.callers().len() < 10);
    nvml.set("ok");
    eventually("the memory is known", || has_memory_label(&host));
}

#[test]
fn a_failure_after_a_rebind_does_not_lower_a_count_by_memory() {
    let host = Host::with(&[&t4()]);
    host.write(CONFIG, "share_memory = '5GiB'");
    let nvml = Nvml::install(&host, LIB, "ok");
    host.ok("--once");
    nvml.set("fail");
    t4().unbind(&host);
    t4().bind(&host);
    let run = host.ok("--once");
    assert_eq!(
        run.finds("nvml-unavailable", &["earlier answers"]).column("gpus", "shares"),
        json!([3])
    );
}

#[test]
fn a_count_by_memory_is_not_first_written_as_one() {
    let host = Host::with(&[&t4()]).on_gke();
    host.write(CONFIG, "share_memory = '5GiB'");
    Nvml::install(&host, LIB, "ok");
    let mut plugin = Plugin::gke(&host, None);
    let agent = Daemon::start(&host, "");
    assert_eq!((host.gke_count(), plugin.signals().as_str()), (Some(3), "TERM"));
    assert!(!agent.log().contains("share-memory-unmet"));
}

#[test]
fn doctor_names_mig_without_instances() {
    let host = Host::with(&[&t4()]);
    Nvml::install(&host, "/usr/lib", "mig");
    host.exits(1, "doctor").finds("compute-mode", &["MIG on", "-mig 0"]);
}
