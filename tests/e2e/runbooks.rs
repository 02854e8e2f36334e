//! Runs the commands of `docs/runbooks.md` as they are written.

use serde_json::json;

use crate::Scenario;
use crate::agent::allocatable;
use crate::chart::{self, KUBECTL};
use crate::dra::EXTENDED;
use crate::fake_host::{install_gke_driver, mount_fake_host};
use crate::fleet::{FIRST, OWN, SECOND, two_t4, wait_for_live_pods};
use crate::hosts::Card;
use crate::kubernetes::{can_run_in_dra, has_dra};
use crate::pods::{fingerprint, gpus_of, running};
use crate::shell::{sh, wait_for_output};
use crate::stock::plugin;
use crate::workload::{Spec, object, try_create};

pub const ALL: &[Scenario] = &[
    Scenario::on_node("runbooks: from a stock plugin to builtin and to dra, and back", modes)
        .with_gates_if_dra(EXTENDED),
    Scenario::on_node("runbooks: replacing a GPU, and upgrading the driver", hardware),
];

/// What the runbook says to leave out "for `builtin` alone".
const FOR_DRA: [&str; 2] = [
    "--set dra=true,extendedResources.nvidia=nvidia.com/gpu",
    "[[gpu]]\nmatch = { node_selector = { gpu-mode = \"dra\" }, vendor = \"nvidia\" }\nadvertise = \"dra\"\n",
];

/// Returns a function for each block of commands under `heading`.
fn steps<const N: usize>(heading: &str) -> [impl Fn(); N] {
    let mut sections = include_str!("../../docs/runbooks.md").split("\n## ");
    let blocks =
        sections.find(|section| section.starts_with(heading)).unwrap().split("```sh\n").skip(1);
    let blocks = Vec::from_iter(blocks.map(|block| block.split("```").next().unwrap()));
    <[_; N]>::try_from(blocks).unwrap().map(|block| {
        let left_out = FOR_DRA.iter().filter(|_| !has_dra());
        let block = left_out.fold(block.to_owned(), |block, text| block.replace(text, ""));
        move || {
            println!(
                "{}",
                sh(&format!(
                    "chart=packaging/chart NODE=rig GPU={FIRST} PLUGIN=stock-plugin\n{block}"
                ))
            );
        }
    })
}

fn hardware() {
    let (host, cards) = two_t4();
    chart::install("--set shares=2,advertise=builtin,watchNode=true");
    allocatable(OWN, 4);
    try_create([Spec::asking_for(OWN, 1).deployment("web", 2)]).unwrap();
    wait_for_live_pods(2, 0);
    let health =
        "kubectl gpushare -o json | jq -c '[.nodes[].status.gpus[] | [.healthy, .cordoned]]'";

    let [drain, bring_back] = steps("Replacing a GPU");
    drain();
    cards[0].unplug(host);
    chart::wake_agent();
    wait_for_output(health, "[[false,true],[true,false]]");
    cards[0].arrive(host);
    chart::wake_agent();
    wait_for_output(health, "[[true,true],[true,false]]");
    wait_for_live_pods(2, 0);
    assert!(running().iter().all(|pod| gpus_of(pod) == SECOND));
    bring_back();
    allocatable(OWN, 4);

    let [drain, bring_back] = steps("Upgrading the GPU driver");
    drain();
    wait_for_live_pods(0, 2);
    cards.iter().for_each(|card| card.unbind(host));
    chart::wake_agent();
    wait_for_output(health, "[[false,true],[false,true]]");
    cards.iter().for_each(|card| card.arrive(host));
    chart::wake_agent();
    bring_back();
    wait_for_live_pods(2, 0);
}

/// Runs the stand-in for GKE's plugin in the node's own file system.
fn deploy_plugin() {
    let mut spec = Spec::idle(0);
    let command = json!([
        "nsenter",
        "-t",
        "1",
        "-m",
        "--",
        std::env::current_exe().unwrap(),
        plugin::ARGUMENT
    ]);
    spec.0["hostPID"] = true.into();
    spec.0["containers"][0]["command"] = command;
    spec.0["containers"][0]["securityContext"] = json!({"privileged": true});
    let labels = json!({"app": "stock-plugin"});
    let spec = json!({"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": spec.0}});
    let daemon_set = object("apps/v1", "DaemonSet", "stock-plugin", &spec);
    sh(&format!("{KUBECTL} create --validate=false -f - <<'END'\n{daemon_set}\nEND"));
}

fn modes() {
    mount_fake_host(&[&Card::t4("0000:15:00.0", 0)]).make_node("/dev/nvidia-uvm", 0);
    install_gke_driver();
    deploy_plugin();
    chart::install("--set shares=8,gke=true,watchNode=true");
    allocatable("nvidia.com/gpu", 8);
    let [prepare, to_builtin, to_dra, back] = steps("From a stock plugin");
    let add_pod = |name, count| {
        try_create([Spec::asking_for("nvidia.com/gpu", 1).deployment(name, 1)]).unwrap();
        wait_for_live_pods(count, 0);
    };
    let runs_in = |mode, count| {
        let held =
            r#".nodes[].status.gpus[] | "\(.advertise) \(.advertised) \(.holders | length)""#;
        wait_for_output(
            &format!("kubectl gpushare -o json | jq -r '{held}'"),
            format!("{mode} 8 {count}"),
        );
        wait_for_live_pods(count, 0);
        wait_for_output(
            "kubectl gpushare doctor -o json | jq -c '.findings | map(select(.level == \"error\"))'",
            "[]",
        );
    };
    add_pod("first", 1);
    let (first, before) = (running().remove(0), fingerprint());
    prepare();
    chart::refresh_config();
    to_builtin();
    runs_in("builtin", 1);
    assert_eq!(fingerprint(), before);
    add_pod("second", 2);
    assert!(running().contains(&first));
    if std::env::var_os("QUICK").is_some() {
        println!("SKIPPED the move to dra, which waits five minutes: QUICK is set");
    } else if can_run_in_dra("the move to dra") {
        to_dra();
        runs_in("dra", 2);
    }
    back();
    runs_in("stock", 2);
}
