//! `kubectl gpushare`, over stand-in agents that serve what a real one has served.

use std::process::Command;

use serde_json::{Value, json};

use crate::hosts::Host;
use crate::hosts::processes::Container;
use crate::peers::fleet::Fleet;
use crate::support::{CONFIG, Daemon, Kubelet, OWN_AMD, Run, radeon, radeon_share};

/// Of three pods, one is over its budget, one is idle, and one has no share.
fn real_status() -> Value {
    let host = Host::with(&[&radeon()]);
    host.write(CONFIG, "metrics_listen = '127.0.0.1:0'\nadvertise = 'builtin'");
    let kubelet = Kubelet::start(&host);
    host.run_pod(&kubelet, "greedy", OWN_AMD, &radeon_share(0));
    host.run_pod(&kubelet, "idle", OWN_AMD, &radeon_share(1));
    kubelet.admit_plain("stranger");
    Container::main("greedy").start(&host, 40).use_radeon(4096);
    Container::main("stranger").start(&host, 41).use_radeon(512);
    let agent = Daemon::start(&host, "");
    let status: Value = agent.get("/status").parse().unwrap();
    assert_eq!(status["gpus"], host.ok("status").json()["gpus"]);
    status
}

fn fleet(statuses: &[(&str, &Value)]) -> Fleet {
    let body = |status: &Value| (!status.is_null()).then(|| status.to_string());
    Fleet::start(statuses.iter().map(|(node, status)| (node.to_string(), body(status))).collect())
}

#[test]
fn the_tables_show_every_node_and_what_cannot_be_known() {
    let mut plain = real_status();
    plain["findings"] = json!([]);
    let mut odd = plain.clone();
    odd["watches_node"] = true.into();
    odd["gpus"][0]["cordoned"] = true.into();
    odd["gpus"][0]["model"] = "\u{1b}[2J\u{9b}".into();
    odd["gpus"][0]["holders"] = Value::Null;
    odd["gpus"][0]["users"] = Value::Null;
    let fleet = fleet(&[
        ("a", &plain),
        ("b", &odd),
        ("garbled", &json!("hello")),
        ("silent", &Value::Null),
    ]);
    let outputs =
        ["", "pods", "-o json"].map(|arguments| Run::of(fleet.kubectl_gpushare(arguments)));
    insta::assert_snapshot!(format!("{}\n{}", outputs[0].stdout, outputs[1].stdout));
    assert_eq!(outputs[2].json()["nodes"][1]["status"], odd);
    assert!(
        outputs
            .iter()
            .all(|run| run.status == Some(0) && !run.stdout.contains(['\u{1b}', '\u{9b}']))
    );
}

#[test]
fn doctor_groups_findings_that_differ_only_in_the_nodes_name_and_fails_on_an_error() {
    let status = |level, node| {
        let finding = json!({"level": level, "code": "c", "message": format!("Node {node} has a fault"), "fix": "f"});
        json!({"gpus": [], "skipped": [], "findings": [finding]})
    };
    let (first, second) = (status("warning", "n-1"), status("warning", "n-2"));
    let run = Run::of(fleet(&[("n-1", &first), ("n-2", &second)]).kubectl_gpushare("doctor"));
    assert!(
        run.stdout.ends_with("warning[c]: Node NODE has a fault\n  on:  n-1, n-2\n  fix: f\n"),
        "{run:?}"
    );
    assert_eq!(run.status, Some(0));
    let run = Run::of(
        fleet(&[("n-1", &first), ("n-2", &status("error", "n-2"))])
            .kubectl_gpushare("doctor -o json"),
    );
    assert_eq!((run.column("findings", "nodes"), run.status), (json!([["n-2"], ["n-1"]]), Some(1)));
}

#[test]
fn a_cordon_that_would_do_nothing_is_refused() {
    let deaf = real_status();
    let mut stock = deaf.clone();
    stock["gpus"][0]["advertise"] = "stock".into();
    let fleet = fleet(&[("deaf", &deaf), ("stock", &stock), ("silent", &Value::Null)]);
    for (arguments, words) in [
        ("cordon node/deaf --request-timeout 0", "watchNode=true"),
        ("drain stock", "a stock plugin"),
        ("cordon deaf 0", "it has 0000-0b-00-0"),
        ("drain silent", "kubectl annotate --overwrite node silent gpushare.io/cordon=all"),
        ("uncordon", "name a Node"),
        ("--context absent", "--context"),
    ] {
        let run = Run::of(fleet.kubectl_gpushare(arguments));
        assert!(run.status == Some(1) && run.stderr.contains(words), "{arguments}: {run:?}");
    }
}

#[test]
fn it_is_not_linked_with_libudev() {
    if crate::peers::emulated().is_some() {
        return crate::support::skip("ldd cannot read another architecture");
    }
    let libraries = |binary| {
        String::from_utf8(Command::new("ldd").arg(binary).output().unwrap().stdout).unwrap()
    };
    assert!(libraries(env!("CARGO_BIN_EXE_gpushare-agent")).contains("libudev"));
    assert!(!libraries(env!("CARGO_BIN_EXE_kubectl-gpushare")).contains("libudev"));
}
