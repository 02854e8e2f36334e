//! The DRA driver from the chart, on a real API server, scheduler and kubelet.

use crate::Scenario;
use crate::chart::{self, KUBECTL};
use crate::fake_host::{mount_fake_host, start_driver_container};
use crate::hosts::{Card, Host};
use crate::kubernetes::can_run_in_dra;
use crate::pods::{self, apply, exec, gpus_of, opened_by, wait_for_pods};
use crate::shell::{fails, sh, wait_for_output};
use crate::workload::{Spec, create};

pub const CONSUMABLE: &str = "DRAConsumableCapacity=true";
pub const EXTENDED: &str = "DRAConsumableCapacity=true,DRAExtendedResource=true";

pub const ALL: &[Scenario] = &[
    Scenario::on_node("dra: outages cost no pod, with consumable capacity", outages)
        .with_gates(CONSUMABLE),
    Scenario::on_node("dra: outages cost no pod, without it", outages).needing_dra(),
    Scenario::on_node(
        "dra: 63 partitions and an idle minute, with consumable capacity",
        partitions,
    )
    .with_gates(CONSUMABLE),
    Scenario::on_node("dra: 63 partitions and an idle minute, without it", partitions)
        .needing_dra(),
    Scenario::on_node("dra: sidecar, selection and admin, with consumable capacity", claims)
        .with_gates(CONSUMABLE),
    Scenario::on_node("dra: sidecar, selection and admin, without it", claims).needing_dra(),
    Scenario::on_node("dra: memory, shares and distinct GPUs", capacity).with_gates(CONSUMABLE),
];

pub const T4: &str = "0000-15-00-0";
pub const RTX: &str = "0000-24-00-0";
const RADEON: &str = "0000-30-00-0";
pub const SLICES: &str = "kubectl get resourceslices -o name | wc -l";
const DOCTOR: &str = "exec daemonset/gpushare-agent -- gpushare-agent doctor --output json";

/// A T4, an RTX 4090 and a Radeon. The stand-in for NVML gives the RTX 4090 24 GiB.
pub fn cards() -> [Card; 3] {
    [
        Card::t4("0000:15:00.0", 0),
        Card::rtx_4090("0000:24:00.0", 1),
        Card::radeon("0000:30:00.0", 2),
    ]
}

pub fn install(cards: &[Card], shares: u32) -> &'static Host {
    let host = mount_fake_host(&cards.iter().collect::<Vec<_>>());
    host.make_node("/dev/nvidia-uvm", 0);
    start_driver_container();
    chart::install(&format!("--set advertise=dra,nodeLabels=true,shares={shares}"));
    wait_for_output(SLICES, cards.iter().map(|card| card.partitions).sum::<u32>());
    host
}

fn is_consumable() -> bool {
    sh("cat /run/rig/feature-gates") == CONSUMABLE
}

/// Installs in `dra`, or in `builtin` on a Kubernetes without it, and starts the pod `holder`.
pub fn install_with_holder() {
    let radeon = &cards()[2..];
    if can_run_in_dra("the claim, for which a share in builtin stands in") {
        install(radeon, 4);
        one_gpu("holder");
    } else {
        mount_fake_host(&[&radeon[0]]);
        chart::install("--set advertise=builtin,nodeLabels=true,shares=4");
        create([Spec::asking_for("gpushare.io/amd", 1).pod("holder")]);
    }
    wait_for_pods(1, 0);
}

pub fn one_gpu(name: &str) {
    apply("dra-sidecar", &format!("s/\\(name\\|Name\\): sidecar}}/\\1: {name}}}/"));
}

fn memory(size: &str, name: &str) {
    apply("dra-memory", &format!("s/memory-10gi/{name}/; s/10Gi/{size}/"));
}

fn claims() {
    install(&cards(), 1);
    apply("dra-select", "");
    assert_eq!([gpus_of("select"), opened_by("select")], [RTX, "nvidia-uvm nvidia1 nvidiactl"]);
    apply("dra-sidecar", "s/Name: gpushare.io/Name: amd.gpushare.io/");
    for container in ["sidecar -c main", "sidecar -c sidecar"] {
        assert_eq!([gpus_of(container), opened_by(container)], [RADEON, "card2 renderD130 kfd"]);
    }
    one_gpu("third");
    assert_eq!([gpus_of("third -c main"), gpus_of("third -c sidecar")], [T4, T4]);
    one_gpu("fourth");
    wait_for_pods(3, 1);

    apply("dra-admin", "");
    let admin = "-n gpu-monitoring admin";
    assert_eq!(gpus_of(admin), [T4, RTX, RADEON].join(","));
    assert_eq!(opened_by(admin), "card2 renderD130 kfd nvidia-uvm nvidia0 nvidia1 nvidiactl");
    let summary = "jq -c '[.findings, [.gpus[] | .advertised, (.holders | map(.pod) | unique)[]]]'";
    wait_for_output(
        &format!("{KUBECTL} {DOCTOR} | {summary}"),
        r#"[[],[1,"third",1,"select",1,"sidecar"]]"#,
    );

    chart::edit_config("shares = 2");
    if is_consumable() {
        wait_for_output(&format!("{KUBECTL} {DOCTOR} | jq -c '[.gpus[].advertised]'"), "[2,2,2]");
    } else {
        wait_for_output(
            &format!("{KUBECTL} logs daemonset/gpushare-agent | grep -c dra-unshared"),
            1,
        );
        fails(&format!("{KUBECTL} {DOCTOR}"), "serves one claim at a time");
        wait_for_pods(3, 1);
    }
    may_change_only_its_own_slices();
}

fn may_change_only_its_own_slices() {
    let agent = chart::kubectl_as_the_agent();
    for (name, change) in
        [("a", ".spec.nodeName = \"other\""), ("b", ".spec.driver = \"other.example.com\"")]
    {
        let slice = format!(
            "kubectl get resourceslices -o json | jq '.items[0] | .metadata = {{name: \"{name}\"}} | {change}'"
        );
        fails(&format!("{slice} | {agent} create -f -"), "only its own slices");
        fails(
            &format!("{slice} | kubectl create -f -; {agent} delete resourceslice {name}"),
            "only its own slices",
        );
    }
    fails(&format!("{agent} get resourceclaims"), "forbidden");
}

fn capacity() {
    let host = install(&cards()[..1], 4);
    apply("dra-memory", "");
    memory("5Gi", "five");
    wait_for_pods(2, 0);
    assert_eq!(exec("five", "echo $GPUSHARE_MEMORY_BYTES"), (5_u64 << 30).to_string());
    memory("1Gi", "small-1");
    wait_for_pods(2, 1);
    sh("kubectl delete pod memory-10gi");
    wait_for_pods(2, 0);
    (2..=4).for_each(|number| memory("1Gi", &format!("small-{number}")));
    wait_for_pods(4, 1);

    sh("kubectl delete pods --all");
    cards()[1].arrive(host);
    wait_for_output(SLICES, 2);
    memory("20Gi", "large");
    assert_eq!(gpus_of("large"), RTX);
    sh("kubectl delete pod large");
    apply("dra-two-gpus", "");
    assert_eq!(opened_by("two-gpus"), "nvidia-uvm nvidia0 nvidia1 nvidiactl");
    let memory = "echo $GPUSHARE_MEMORY_BYTES_0000_15_00_0 $GPUSHARE_MEMORY_BYTES_0000_24_00_0";
    assert_eq!(exec("two-gpus", memory), format!("{} {}", (15_u64 << 30) / 4, (24_u64 << 30) / 4));
}

fn outages() {
    let host = install(&cards()[1..], 4);
    apply("dra-select", "");
    wait_for_pods(1, 0);
    apply("dra-sidecar", "s/Name: gpushare.io/Name: amd.gpushare.io/");
    wait_for_pods(2, 0);
    let before = pods::fingerprint();

    let agent =
        format!("{KUBECTL} get pods -o json | jq -r '.items[0].status.containerStatuses[0]");
    sh(&format!("ctr tasks kill --signal KILL $({agent}.containerID[13:]')"));
    wait_for_output(&format!("{agent} | select(.ready).restartCount'"), 1);
    sh("SIGNAL=KILL restart-kubelet");
    wait_for_output(SLICES, 2);

    // While the API server is down, the Radeon returns with other minors and a third GPU arrives.
    let outage = std::thread::spawn(|| sh("restart-api-server sleep 60"));
    wait_for_output("kubectl get --raw /readyz || echo down", "down");
    cards()[2].unplug(host);
    Card { minor: 3, ..cards()[2].clone() }.arrive(host);
    cards()[0].arrive(host);
    outage.join().unwrap();
    wait_for_output(SLICES, 3);
    wait_for_pods(2, 0);
    assert_eq!(pods::fingerprint(), before);

    pods::kill_containers();
    wait_for_output(
        "kubectl get pods -o json | jq '[.items[].status.containerStatuses[] | select(.ready).restartCount] | add'",
        3,
    );
    assert_eq!(opened_by("sidecar -c main"), "card3 renderD131 kfd");

    sh("kubectl delete pods --all");
    wait_for_output(
        "ls /run/cdi; jq -c .claims /var/lib/gpushare/claims.json",
        "gpushare.json\n{}",
    );
    chart::uninstall();
}

fn partitions() {
    install(&Card::eight_mi300x(8), 16);
    let writes = "kubectl get --raw /metrics | grep -E '^apiserver_request_total.*resource=\"resourceslices\"' \
                  | grep -vE 'verb=\"(GET|LIST|WATCH)\"|dry_run=\"All\"'";
    let before = sh(writes);
    assert!(before.contains("POST"), "{before}");

    // This claim is allocated by hand, since the scheduler allocates only what is published.
    sh(
        r#"kubectl create -f - <<<'{"apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaim", "metadata": {"name": "lost"},
          "spec": {"devices": {"requests": [{"name": "gpu", "exactly": {"deviceClassName": "gpushare.io"}}]}}}'
          kubectl patch resourceclaim lost --subresource status --type merge -p '{"status": {"allocation": {"devices": {"results":
          [{"request": "gpu", "driver": "gpushare.io", "pool": "rig/0000-ff-00-0", "device": "0000-ff-00-0"}]}}}}'"#,
    );
    apply("dra-sidecar", "s/resourceClaimTemplateName: sidecar/resourceClaimName: lost/");
    one_gpu("sound");
    assert_eq!(gpus_of("sound -c main").len(), "0000-05-00-0-p0".len());
    wait_for_output(
        "kubectl events --for pod/sidecar | grep -o 'this node offers no device.*' | sort -u",
        "this node offers no device 0000-ff-00-0",
    );

    sh("sleep 65");
    assert_eq!(sh(writes), before);
    println!("measured: {}", sh("grep VmRSS /proc/$(pidof gpushare-agent)/status | xargs"));
}
