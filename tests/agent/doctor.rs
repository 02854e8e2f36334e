//! `doctor`: each failure with its cause and its fix, and nothing called fine unseen.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::net::UnixListener;
use std::process::Command;

use serde_json::json;

use crate::hosts::{Card, Host};
use crate::support::{
    AMD, CONFIG, Kubelet, NVIDIA, NVIDIA_CONFIG, Nvml, Plugin, Run, radeon, skip, t4,
    two_nvidia_cards,
};

const GKE_SOCKET: Option<&str> = Some("nvidiaGPU-1.sock");

fn provisioned(host: Host, arguments: &str) -> (Host, Kubelet) {
    host.ok(&format!("--once {arguments}"));
    let kubelet = Kubelet::start(&host);
    (host, kubelet)
}

fn chmod(host: &Host, node: &str, mode: u32) {
    fs::set_permissions(host.path(node), Permissions::from_mode(mode)).unwrap();
}

fn verdict(run: &Run, step: &str) -> String {
    let json = run.json();
    let check = json["checks"].as_array().unwrap().iter().find(|check| check["step"] == step);
    check.unwrap()["verdict"].as_str().unwrap().into()
}

/// Returns the finding that says why this GPU does not have the count that is wanted.
fn mismatch(run: &Run, gpu: &str) -> String {
    let json = run.json();
    let mut findings = json["findings"].as_array().unwrap().iter().map(ToString::to_string);
    findings.find(|finding| finding.contains(&format!("GPU {gpu}: wanted"))).unwrap()
}

#[test]
fn a_sound_node_passes_every_step_and_nothing_is_disturbed() {
    let host = Host::with(&[&t4()]);
    chmod(&host, "/dev/nvidia0", 0o666);
    Nvml::install(&host, "/usr/lib64", "ok");
    let (host, kubelet) = provisioned(host, "");
    kubelet.offer(NVIDIA, (0..4).map(|k| format!("{}::{k}", t4().uuid())));
    let mut plugin = Plugin::nvidia(&host, Some(&host.path(NVIDIA_CONFIG)));
    let _nfd = Plugin::named(&host, "nfd-worker", &[]);
    let unwritten = || {
        let mut stamps = host.stamps();
        stamps.remove(&host.path("/nvml"));
        stamps
    };
    let before = unwritten();
    let run = host.run("doctor");
    insta::assert_snapshot!(run.stdout);
    assert_eq!((run.status, unwritten(), plugin.signals()), (Some(0), before, String::new()));

    let readme = include_str!("../../README.md");
    assert!(
        readme.contains(run.stdout.rsplit("\n\n").next().unwrap()),
        "the README is out of date"
    );
    for (replica, pod) in ["notebook", "trainer"].into_iter().enumerate() {
        kubelet.admit(pod, NVIDIA, &format!("{}::{replica}", t4().uuid()));
    }
    let status = host.run("status").stdout;
    assert!(readme.contains(&status), "the README should show:\n{status}");
}

#[test]
fn what_cannot_be_checked_is_not_called_fine() {
    let host = Host::with(&[&t4()]);
    chmod(&host, "/dev/nvidia0", 0o666);
    host.ok("--once --advertise links");
    let run = host.ok("doctor");
    let verdicts =
        ["ok", "ok", "ok", "ok", "not-checked", "not-checked", "warning", "not-checked", "ok"];
    assert_eq!(run.column("checks", "verdict"), json!(verdicts));
    run.finds("not-checked", &["warning"]);
    run.finds("labels-not-carried", &["kubectl label", "gpushare.io/shares=4"]);

    host.ok("--once --advertise builtin");
    let text = host.run("doctor").stdout;
    assert!(text.contains("see nvidia-incomplete; also, NVML did not tell"), "{text}");
}

#[test]
fn the_chain_stops_where_the_gpu_does() {
    let host = Host::with(&[]);
    t4().plug(&host);
    let verdicts = |run: Run| ["drivers", "device nodes", "plugin"].map(|step| verdict(&run, step));
    assert_eq!(verdicts(host.ok("doctor")), ["warning", "warning", "not-checked"]);
    t4().bind(&host);
    assert_eq!(verdicts(host.ok("doctor")), ["ok", "warning", "not-checked"]);
    t4().make_nodes(&host);
    let run = host.exits(1, "doctor");
    assert_eq!(
        verdict(run.finds("not-applied", &["error", "--once"]), "aliases and inputs"),
        "failed"
    );
}

#[test]
fn no_plugin_at_all() {
    let (host, _kubelet) = provisioned(Host::with(&[&t4()]), "--shares 16");
    let words = ["error", "wanted 16, but advertised 0", "is not running", "kubectl apply"];
    host.exits(1, "doctor").finds("advertised-differs", &words).finds("no-plugin", &[]);
    host.ok("status").finds("advertised-differs", &["warning"]);
}

#[test]
fn a_plugin_that_lacks_the_patch_advertises_one() {
    let (host, kubelet) = provisioned(Host::with(&[&t4()]), "--shares 16");
    let _plugin = Plugin::nvidia(&host, None);
    kubelet.offer(NVIDIA, [t4().uuid()]);
    let words = ["wanted 16, but advertised 1", "does not read", "patch daemonset", "CONFIG_FILE"];
    host.exits(1, "doctor").finds("advertised-differs", &words);

    let (host, kubelet) = provisioned(Host::with(&[&radeon()]), "");
    let _plugin = Plugin::rocm(&host, false);
    kubelet.offer(AMD, [radeon().pci]);
    let fix = host.exits(1, "doctor").finding("plugin-not-patched").unwrap();
    let patch: serde_json::Value = fix.rsplit('\'').nth(1).unwrap().parse().unwrap();
    assert_eq!(
        patch["spec"]["template"]["spec"]["volumes"][0]["hostPath"]["path"],
        "/var/lib/gpushare/plugins/rocm"
    );
}

#[test]
fn a_count_that_waits_for_a_pod_is_given_as_the_cause() {
    let (host, kubelet) = provisioned(Host::with(&[&t4(), &radeon()]).on_gke(), "--shares 1");
    kubelet.offer(NVIDIA, ["nvidia0"]);
    kubelet.admit("job", NVIDIA, "nvidia0");
    host.ok("--once --shares 16");
    let run = host.exits(1, "doctor");
    assert!(mismatch(&run, "0000-00-04-0").contains("team/job"), "{}", run.stdout);
    assert!(mismatch(&run, "0000-0b-00-0").contains("is not running"), "{}", run.stdout);
}

#[test]
fn two_plugins_on_one_resource_name() {
    let (host, _kubelet) = provisioned(Host::with(&[&t4(), &radeon()]).on_gke(), "");
    let _first = Plugin::gke(&host, GKE_SOCKET);
    assert_eq!(host.exits(1, "doctor").finding("plugin-conflict"), None);
    let rivals: [fn(&Host) -> Plugin; 2] =
        [|host| Plugin::nvidia(host, None), |host| Plugin::gke(host, None)];
    for rival in rivals {
        let _rival = rival(&host);
        host.exits(1, "doctor").finds("plugin-conflict", &["error", "nvidia.com/gpu", "GKE's"]);
    }
    let _rocm = Plugin::rocm(&host, true);
    let _generic = UnixListener::bind(
        host.path("/var/lib/kubelet/device-plugins/gdp-YW1kLmNvbS9ncHU=-1.sock"),
    );
    host.exits(1, "doctor")
        .finds("plugin-conflict", &["amd.com/gpu", "generic-device-plugin", "ROCm's"]);
}

#[test]
fn links_on_a_gke_plugin_that_cannot_use_them() {
    let (host, kubelet) =
        provisioned(Host::with(&[&t4()]).on_gke(), "--advertise links --shares 2");
    let _plugin = Plugin::gke(&host, GKE_SOCKET);
    kubelet.offer(NVIDIA, ["nvidia0"]);
    let run = host.exits(1, "doctor");
    run.finds("links-unusable", &["error", "--advertise stock"])
        .finds("advertised-differs", &["April 2025"]);
    kubelet.offer(NVIDIA, ["nvidia0", "nvidia1"]);
    assert_eq!(host.ok("doctor").finding("links-unusable"), None);
}

#[test]
fn one_count_for_all_and_an_ignored_gpu_that_the_kubelet_lists() {
    let [first, second] = two_nvidia_cards();
    let host = Host::with(&[&first, &second]).on_gke();
    host.write(CONFIG, "shares = 2\n[[gpu]]\nmatch = { model = '*4090' }\nshares = 8");
    let (host, kubelet) = provisioned(host, "");
    let _plugin = Plugin::gke(&host, GKE_SOCKET);
    kubelet.offer(NVIDIA, ["nvidia0/vgpu0", "nvidia0/vgpu1", "nvidia1/vgpu0", "nvidia1/vgpu1"]);
    let run = host.exits(1, "doctor");
    run.finds("advertised-differs", &["wanted 8, but advertised 2", "one count for all"]);
    run.finds("plugin-limit", &["more than one"]);

    host.write(CONFIG, "shares = 2\n[[gpu]]\nmatch = { pci = '0000-01-00-0' }\nignore = true");
    host.exits(1, "--once").finds("ignored-gpu-offered", &["error", &first.pci]);
    kubelet.offer(NVIDIA, ["nvidia0/vgpu0", "nvidia0/vgpu1"]);
    assert_eq!(host.ok("doctor").finding("ignored-gpu-offered"), None);
}

#[test]
fn intels_flag_is_compared() {
    let host = Host::with(&[&Card::intel("0000:03:00.0", 0)]);
    host.ok("--once --shares 10");
    for (arguments, set) in [(&[][..], "=1,"), (&["-shared-dev-num", "4"], "=4,")] {
        let _plugin = Plugin::intel(&host, arguments);
        host.exits(1, "doctor").finds("intel-count-differs", &[set, "put -shared-dev-num=10"]);
    }
    let _plugin = Plugin::intel(&host, &["-shared-dev-num=10"]);
    assert_eq!(verdict(&host.ok("doctor"), "plugin"), "ok");
}

#[test]
fn the_compute_mode_is_asked_afresh() {
    let host = Host::with(&[&t4()]);
    let nvml = Nvml::install(&host, "/usr/lib64", "ok");
    host.ok("--once");
    nvml.set("exclusive");
    host.exits(1, "doctor")
        .finds("compute-mode", &["error", "nvidia-smi -i 0000:00:04.0 -c DEFAULT"]);
    nvml.set("crash");
    chmod(&host, "/dev/nvidia0", 0o666);
    assert_eq!(verdict(&host.ok("doctor"), "containers"), "not-checked");
}

#[test]
fn the_group_that_a_non_root_pod_lacks_is_named() {
    let host = Host::with(&[&radeon()]);
    host.ok("--once");
    let nodes = ["/dev/kfd", "/dev/dri/renderD128"];
    nodes.iter().for_each(|node| chmod(&host, node, 0o660));
    let group = fs::metadata(host.path("/dev/kfd")).unwrap().gid();
    host.ok("doctor")
        .finds("render-group", &[&nodes.join(", "), &format!("supplementalGroups: [{group}]")]);
    nodes.iter().for_each(|node| chmod(&host, node, 0o666));
    assert_eq!(verdict(&host.ok("doctor"), "containers"), "ok");
}

#[test]
fn a_missing_host_pid() {
    let in_a_pod = ["--pid", "--fork", "--mount-proc"];
    if !Command::new("unshare")
        .args(in_a_pod)
        .arg("true")
        .output()
        .is_ok_and(|output| output.status.success())
    {
        return skip("a private PID namespace needs root");
    }
    let host = Host::with(&[&t4()]);
    host.directory("/home/kubernetes/bin");
    let mut plugin = Plugin::gke(&host, GKE_SOCKET);
    let run = |arguments: &str| {
        Run::of(host.wrapped("unshare", &in_a_pod, &format!("{arguments} --output json")))
    };
    run("--once").finds("plugin-not-reloaded", &["hostPID"]);
    let doctor = run("doctor");
    doctor.finds("no-host-pid", &["\"hostPID\":true"]);
    assert_eq!(
        (verdict(&doctor, "labels"), doctor.finding("no-plugin")),
        ("not-checked".into(), None)
    );
    assert_eq!(plugin.signals(), "");
    host.ok("--once");
    assert_eq!(plugin.signals(), "TERM");
}

#[test]
fn the_cause_of_a_low_count_is_the_first_that_bears_on_that_gpu() {
    let host = Host::with(&[&t4(), &radeon()]);
    host.write(CONFIG, "nvidia_config_label = true");
    host.write("/dev/kmsg", "3,1,1,-;amdgpu 0000:0b:00.0: amdgpu: device lost from bus!\n");
    let (host, kubelet) = provisioned(host, "");
    let _plugin = Plugin::nvidia(&host, None);
    kubelet.offer(NVIDIA, [t4().uuid()]);
    let cause = || mismatch(&host.exits(1, "doctor"), "0000-00-04-0");
    assert!(cause().contains("nothing carries the labels"), "{}", cause());
    host.write(CONFIG, "nvidia_config_label = true\nshares = 7");
    host.ok("--once");
    assert!(cause().contains("no entry for 7 shares"), "{}", cause());

    host.write(CONFIG, "advertise = 'builtin'");
    host.run("--once --output json")
        .finds("plugin-conflict", &["nvidia.com/gpu.deploy.device-plugin=false"]);
}
