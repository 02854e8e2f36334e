//! `helm uninstall` either refuses early or finishes.

use serde_json::json;

use crate::Scenario;
use crate::agent::allocatable;
use crate::chart::{self, HELM, KUBECTL, LINKS, OUR_LABELS, assert_clean, label};
use crate::dra::{self, CONSUMABLE, SLICES, one_gpu};
use crate::fake_host::mount_fake_host;
use crate::hosts::Card;
use crate::kubernetes::can_run_in_dra;
use crate::pods::{fingerprint, wait_for_pods};
use crate::shell::{sh, try_sh, wait_for_output};
use crate::workload::{Spec, create};

pub const ALL: &[Scenario] = &[
    Scenario::on_node("uninstall: it is refused under a claim, and the release works on", refused)
        .with_gates(CONSUMABLE),
    Scenario::on_node("uninstall: it is refused under a share, unless forced", forced),
    Scenario::on_node("uninstall: the agents come back if a node cannot be cleaned", unfinished),
    Scenario::on_node("uninstall: dead nodes are named, and do not hold it up", dead_nodes),
    Scenario::on_node("uninstall: no label outlives the release", labels),
];

const ALL_LABELS: &str = "kubectl get nodes -o json | jq -c '[.items[].metadata.labels | keys[] \
                          | select(test(\"gpushare|nvidia\"))]'";

/// Uninstalls, and returns Helm's output. A refusal comes well within the time limit, and a timeout
/// names no pod.
fn uninstall() -> Result<String, String> {
    try_sh(&format!("{HELM} uninstall gpushare-agent --timeout 100s 2>&1"))
}

/// Runs the command that follows `words` in a `message`.
#[track_caller]
fn follow_advice(message: &str, words: &str) {
    let (_, rest) = message.split_once(words).expect(message);
    sh(rest.split('`').nth(1).expect(message));
}

fn refused() {
    dra::install(&dra::cards()[..1], 4);
    one_gpu("holder");
    wait_for_pods(1, 0);
    let before = fingerprint();
    let message = uninstall().unwrap_err();
    assert!(message.contains("rig: ") && message.contains("default/holder"), "{message}");
    assert_eq!(fingerprint(), before);

    one_gpu("next");
    wait_for_pods(2, 0);
    follow_advice(&message, "To keep the release");
    chart::upgrade("--set shares=8");
    wait_for_output(&label("shares"), 8);
    sh("kubectl delete pods --all --timeout 1m");
    chart::uninstall();
}

fn forced() {
    mount_fake_host(&[&Card::radeon("0000:01:00.0", 0)]);
    chart::install("--set shares=4,advertise=builtin");
    allocatable("gpushare.io/amd", 4);
    create([Spec::asking_for("gpushare.io/amd", 1).pod("holder")]);
    wait_for_pods(1, 0);
    let message = uninstall().unwrap_err();
    assert!(message.contains("default/holder"), "{message}");

    follow_advice(&message, "To go ahead");
    let message = uninstall().unwrap();
    assert!(message.contains("takes a device from these pods: default/holder"), "{message}");
    assert_clean();
}

fn unfinished() {
    mount_fake_host(&[&Card::t4("0000:00:04.0", 0)]);
    chart::install("--set shares=4,nodeLabels=true");
    wait_for_output(&label("shares"), 4);
    // The check cannot foresee that this file will not go.
    let file = "/run/cdi/gpushare.json";
    sh(&format!("mount --bind {file} {file}"));
    let message = uninstall().unwrap_err();
    assert!(message.contains(file) && message.contains("the agents run on"), "{message}");
    wait_for_output(LINKS, 3);
    wait_for_output(&label("shares"), 4);

    sh(&format!("umount {file}; {KUBECTL} delete pods {}", chart::AGENTS));
    chart::uninstall();
}

fn dead_nodes() {
    let has_slices = can_run_in_dra("the slices of a dead node");
    if has_slices {
        dra::install(&dra::cards()[..1], 4);
    } else {
        mount_fake_host(&[&dra::cards()[0]]);
        chart::install("--set shares=4,nodeLabels=true");
    }
    // The dead Nodes copy the live one's status, so that they have room for the Job's pod too.
    let status = sh("kubectl get node rig -o json | jq -c '.status | {allocatable, capacity}'");
    for (name, shares) in [("dead-with-gpu", Some("4")), ("dead-without", None)] {
        let mut labels = json!({"kubernetes.io/os": "linux", "gpushare.io/shares": shares});
        labels.as_object_mut().unwrap().retain(|_, value| !value.is_null());
        let mut status: serde_json::Value = status.parse().unwrap();
        status["conditions"] = json!([{"type": "Ready", "status": "Unknown"}]);
        let metadata = json!({"name": name, "labels": labels});
        create([
            json!({"apiVersion": "v1", "kind": "Node", "metadata": metadata, "status": status}),
        ]);
    }
    let is_dead = r#"any(.spec.taints[]?; .key == "node.kubernetes.io/unreachable")"#;
    wait_for_output(
        &format!("kubectl get nodes -o json | jq '[.items[] | select({is_dead})] | length'"),
        2,
    );
    if has_slices {
        sh(r#"kubectl get resourceslices -o json | jq '.items[0] | .metadata = {name: "dead"}
              | .spec.nodeName = "dead-with-gpu" | .spec.pool.name = "dead"' | kubectl create -f -"#);
    }

    let message = uninstall().unwrap();
    for words in ["dead-with-gpu: passed over", "dead-without: passed over", "Cleaned 1 node."] {
        assert!(message.contains(words), "{message}");
    }
    assert_eq!(sh(ALL_LABELS), "[]");
    if has_slices {
        assert_eq!(sh(SLICES), "0");
    }
    // No kubelet is there to confirm the end of their pods.
    sh(&format!("{KUBECTL} delete pods --field-selector spec.nodeName!=rig --force"));
    assert_clean();
}

fn labels() {
    mount_fake_host(&[&Card::t4("0000:00:04.0", 0)]);
    chart::install("--set shares=4,nodeLabels=true,config='nvidia_config_label = true'");
    let nvidias = r#"kubectl get node rig -o json | jq -r '.metadata.labels."nvidia.com/device-plugin.config"'"#;
    wait_for_output(nvidias, "gpushare-4");
    chart::upgrade("--set shares=8,nodeLabels=false");
    wait_for_output(OUR_LABELS, "{}");
    wait_for_output(nvidias, "gpushare-8");
    chart::uninstall();
    assert_eq!(sh(ALL_LABELS), "[]");
}
