//! Changes of the chart's values under running pods.

use serde_json::json;

use crate::Scenario;
use crate::agent::allocatable;
use crate::chart::{self, HELM, KUBECTL, OUR_LABELS, agent_query, wait_for_clean_doctor};
use crate::dra::{self, CONSUMABLE, SLICES, one_gpu};
use crate::fake_host::{install_gke_driver, mount_fake_host};
use crate::hosts::Card;
use crate::kubernetes::{can_run_in_dra, has_dra};
use crate::pods::{fingerprint, opened_by, wait_for_pods};
use crate::shell::{fails, sh, wait_for_output};
use crate::stock::plugin::Supervisor;
use crate::workload::{Spec, create, template};

pub const ALL: &[Scenario] = &[
    Scenario::on_node("upgrades: through all four modes, with a pod across each step", all_modes)
        .with_gates_if_dra(CONSUMABLE),
    Scenario::on_node("upgrades: from dra to builtin, the pod of a claim can end", under_a_claim)
        .with_gates(CONSUMABLE),
    Scenario::on_node("upgrades: from dra with no pod, and by a rollback, doctor is clean", idle)
        .with_gates(CONSUMABLE),
    Scenario::on_node("upgrades: a node is left out only without pods, and is cleaned", left_out)
        .with_gates_if_dra(CONSUMABLE),
];

/// A script that prints the Node's labels, annotations and spec, and every file in the directories
/// that the agent writes to.
const NODE_AND_HOST: &str =
    "kubectl get node rig -o json | jq -cS '[.metadata | .labels, .annotations], .spec'
    find /dev /etc/{cdi,gpushare,kubernetes,nvidia} /run/{cdi,gpushare} /var/lib/gpushare \
      ! -type d ! -path '/dev/pts/*' 2>/dev/null | sort || true";

fn all_modes() {
    let host = mount_fake_host(&[&Card::t4("0000:00:04.0", 0)]);
    host.make_node("/dev/nvidia-uvm", 0);
    install_gke_driver();
    let before = sh(NODE_AND_HOST);
    let mut plugin = Some(Supervisor::start());
    chart::install("--set shares=4,gke=true,nodeLabels=true");
    allocatable("nvidia.com/gpu", 4);
    let mut modes = vec!["stock", "links", "builtin", "stock"];
    if can_run_in_dra("the steps to and from dra") {
        modes.insert(3, "dra");
        let requests = json!([{"name": "gpu", "exactly": {"deviceClassName": "gpushare.io"}}]);
        create([template("gpu", requests)]);
    }

    for &[mode, next] in modes.array_windows() {
        let spec = match mode {
            "builtin" => Spec::asking_for("gpushare.io/nvidia", 1),
            "dra" => Spec::with_claim("gpu"),
            _ => Spec::asking_for("nvidia.com/gpu", 1),
        };
        create([spec.pod(mode)]);
        wait_for_pods(1, 0);
        let running = fingerprint();

        chart::upgrade(&format!("--set advertise={next}"));
        wait_for_output(&agent_query("status", ".gpus[0].advertise"), format!("\"{next}\""));
        match next {
            "builtin" => plugin = None,
            "stock" => plugin = Some(Supervisor::start()),
            _ => {}
        }
        assert_eq!(fingerprint(), running, "from {mode} to {next}");
        // The container would not start again without its device nodes.
        crate::pods::kill_containers();
        wait_for_output(
            "kubectl get pods -o json | jq '.items[].status.containerStatuses[] | select(.ready).restartCount'",
            1,
        );
        opened_by(mode);

        sh(&format!("kubectl delete pod {mode} --timeout 1m"));
        let is_settled = r#"[.gpus[0].advertised, any(.findings[]; .code == "waiting-for-pods")]"#;
        wait_for_output(&agent_query("status", is_settled), "[4,false]");
    }
    wait_for_clean_doctor();
    chart::uninstall();
    allocatable("nvidia.com/gpu", 1);
    assert_eq!(sh(NODE_AND_HOST), before);
    drop(plugin);
}

fn under_a_claim() {
    dra::install(&dra::cards()[2..], 4);
    one_gpu("holder");
    wait_for_pods(1, 0);
    chart::upgrade("--set advertise=builtin");
    allocatable("gpushare.io/amd", 3);
    sh("kubectl delete pod holder --timeout 1m");
    allocatable("gpushare.io/amd", 4);
}

fn idle() {
    mount_fake_host(&[&dra::cards()[2]]);
    chart::install("--set shares=4,advertise=builtin");
    let problems = r#"[.findings[].code] - ["labels-not-carried"]"#;
    for way_back in [
        "rollback gpushare-agent 1",
        "upgrade gpushare-agent packaging/chart --reuse-values --set advertise=builtin",
    ] {
        chart::upgrade("--set advertise=dra");
        wait_for_output(SLICES, 1);
        sh(&format!("{HELM} {way_back}; {KUBECTL} rollout status daemonset/gpushare-agent"));
        chart::refresh_config();
        allocatable("gpushare.io/amd", 4);
        wait_for_output(SLICES, 0);
        wait_for_output(&agent_query("doctor", problems), "[]");
    }
    chart::uninstall();
}

fn left_out() {
    dra::install_with_holder();
    sh("kubectl label node rig pool=a cores=2; kubectl taint node rig dedicated=a:NoSchedule");
    let upgrade = |values: &str| {
        format!(
            "{HELM} upgrade gpushare-agent packaging/chart --reuse-values --set-json '{values}'"
        )
    };
    let affinity = |operator: &str, key: &str, value: &str| {
        let terms =
            json!([{"matchExpressions": [{"key": key, "operator": operator, "values": [value]}]}]);
        let required =
            json!({"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}});
        format!("affinity={}", json!({"nodeAffinity": required}))
    };
    let tolerating = |value| format!(r#"tolerations=[{{"key": "dedicated", "value": "{value}"}}]"#);
    let in_pool = |pool| format!(r#"nodeSelector.pool="{pool}""#);
    for (values, is_left_out) in [
        (in_pool("a"), false),
        (in_pool("b"), true),
        (affinity("In", "pool", "a"), false),
        (affinity("NotIn", "pool", "a"), true),
        (affinity("Gt", "cores", "1"), false),
        (affinity("Lt", "cores", "1"), true),
        (tolerating("a"), false),
        (tolerating("b"), true),
    ] {
        let rendered = sh(&format!("{} --dry-run=server", upgrade(&values)));
        assert_eq!(rendered.contains("hook: pre-upgrade"), is_left_out, "{values}");
    }

    fails(&format!("{} 2>&1", upgrade(&in_pool("b"))), "default/holder");
    sh("kubectl delete pod holder --timeout 1m");
    sh(&upgrade(&in_pool("b")));
    assert_eq!([sh(OUR_LABELS), sh("find /run/{cdi,gpushare} -type f")], ["{}", ""]);
    if has_dra() {
        assert_eq!(sh(SLICES), "0");
    }
    chart::uninstall();
}
