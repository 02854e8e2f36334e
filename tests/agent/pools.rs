//! `node_selector`, and the watch of the Node behind it.

use serde_json::json;

use crate::hosts::{Card, Host};
use crate::support::{
    ApiServer, CONFIG, Daemon, KNOWN, NVIDIA_CONFIG, Run, SHARES, eventually, radeon, t4,
    wait_for_shares,
};

const POOLS: &str = "node_name = 'gpu-1'\nshares = 2\n\
    [[gpu]]\nmatch = { node_selector = { pool = 'inference', 'example.com/spot' = true }, vendor = 'nvidia' }\nshares = 12";

fn node(cards: &[&Card]) -> (Host, ApiServer) {
    let host = Host::with(cards);
    host.write(CONFIG, POOLS);
    let server = ApiServer::start(&host);
    server.set_label("pool", "inference");
    server.set_label("example.com/spot", "true");
    (host, server)
}

#[test]
fn a_relabelled_node_follows_by_one_watch_and_nothing_is_written() {
    let (host, server) = node(&[&t4()]);
    let agent = Daemon::start(&host, "");
    assert_eq!(host.names(SHARES).len(), 12);
    server.set_label("pool", "training");
    wait_for_shares(&host, 2);
    assert_eq!(host.ok("status").finding("rule-unmatched"), None);
    server.set_label("pool", "inference");
    wait_for_shares(&host, 12);
    assert_eq!(server.state().requests, ["GET", "GET"]);
    assert_eq!(server.state().watches, 1);

    host.write(CONFIG, "node_name = 'gpu-1'");
    agent.resync();
    eventually("the watch ends", || server.state().watches == 0);
    assert!(!host.read(KNOWN).unwrap().contains("inference"));
}

#[test]
fn the_last_known_labels_serve_through_an_outage_and_a_reboot_but_not_for_another_node() {
    let (host, server) = node(&[&t4()]);
    let agent = Daemon::start(&host, "");
    server.state().failing = Some(503);
    agent.logs("node-not-watched");
    drop(agent);
    host.reboot();
    t4().arrive(&host);
    let agent = Daemon::start(&host, "");
    let status = host.ok("status");
    assert_eq!(
        status.finds("node-not-watched", &["warning"]).column("gpus", "shares"),
        json!([12])
    );
    let mut renamed = host.command("--dry-run --output json");
    renamed.env("GPUSHARE_NODE_NAME", "gpu-2");
    Run::of(renamed).finds("node-labels-unknown", &["gpu-2"]);

    server.set_label("pool", "training");
    server.state().failing = None;
    wait_for_shares(&host, 2);
    agent.logs("resolved: node-not-watched");
}

#[test]
fn labels_that_were_never_known_hold_up_only_the_gpus_that_they_could_matter_for() {
    let (host, server) = node(&[&t4(), &radeon()]);
    server.state().failing = Some(503);
    let run = host.exits(1, "--once");
    assert_eq!(
        run.finds("node-labels-unknown", &["no shares yet"]).column("gpus", "vendor"),
        json!(["amd"])
    );
    assert!(!host.has(NVIDIA_CONFIG) && host.nvidia_links().is_empty());
    host.exits(1, "--once --wait 1s").finds("wait-timed-out", &["the Node's labels"]);
    host.ok("check").finds("rule-not-judged", &["config.toml:3", "not known"]);

    let agent = Daemon::start(&host, "");
    server.state().failing = None;
    wait_for_shares(&host, 14);
    // The labels are saved after the shares are made.
    agent.resync();
    assert_eq!(host.ok("check").finding("rule-not-judged"), None);
    server.set_label("pool", "training");
    wait_for_shares(&host, 4);
    agent.resync();
    host.ok("check").finds("rule-not-judged", &["config.toml:3", "other Nodes"]);
}

#[test]
fn a_first_selector_during_an_outage_takes_no_share_off_the_node() {
    let (host, server) = node(&[&t4()]);
    host.write(CONFIG, "shares = 5");
    let agent = Daemon::start(&host, "");
    assert!(server.state().requests.is_empty());
    server.state().failing = Some(403);
    host.write(CONFIG, POOLS);
    agent.logs("the last good settings stay in force");
    assert_eq!(host.names(SHARES).len(), 5);
    server.state().failing = None;
    wait_for_shares(&host, 12);
}

#[test]
fn a_bad_selector_names_its_fault() {
    let host = Host::with(&[&t4()]);
    for (selector, words) in [
        ("'pool=inference'", "a table of labels"),
        ("{}", "a table of labels"),
        ("{ example.pool = 'a' }", "in quotes"),
        ("{ pool = ['a', 'b'] }", "one value"),
        ("{ pool = 'infer*' }", "no glob"),
        ("{ 'gpushare.io/shares' = '4' }", "sets itself"),
    ] {
        host.write(CONFIG, format!("[[gpu]]\nmatch = {{ node_selector = {selector} }}"));
        host.exits(78, "check").finds("bad-config", &["config.toml:2", words]);
    }
}
