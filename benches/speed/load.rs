//! Measures the daemon when idle, on a large node, and after many events.

use std::fs;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Command;
use std::thread::sleep;
use std::time::Duration;

use serde_json::json;

use crate::hosts::{Card, Host};
use crate::measure::{AGENT, Running, SOCKETS, agent, median, milliseconds, row, wait_for};
use crate::peers::nri::Nri;
use crate::peers::{ApiServer, DeviceManager, Driver, Kubelet};

const AMD: &str = "gpushare.io/amd";

fn radeon() -> Card {
    Card::radeon("0000:0b:00.0", 0)
}

fn host_with(cards: &[Card]) -> Host {
    let host = Host::with(&[]).with_real_nodes_as_root();
    cards.iter().for_each(|card| card.arrive(&host));
    host
}

pub const MODES: [&str; 3] = ["stock", "builtin", "dra"];

/// Runs the agent until it has nothing left to do, and hands it to `then`.
pub fn settle<T>(
    host: &Host,
    mode: &str,
    start: impl FnOnce(Command) -> Running,
    then: impl FnOnce(Running) -> T,
) -> T {
    host.write("/etc/gpushare/config.toml", format!("node_name = '{}'", ApiServer::NODE));
    host.directory("/var/lib/kubelet/plugins_registry");
    let manager = DeviceManager::start(host.path(SOCKETS));
    let (_kubelet, server) = (Kubelet::start(host), ApiServer::start(host));
    let agent = start(agent(host, &format!("--shares 16 --advertise {mode}")));
    match mode {
        "builtin" => {
            wait_for(|| manager.healthy(AMD).len() == 16);
            (0..16).for_each(|_| drop(manager.admit(AMD, 1).unwrap()));
        }
        "dra" => wait_for(|| !server.state().slices.is_empty()),
        _ => wait_for(|| host.has("/run/gpushare/memory.json")),
    }
    // The driver waits 10 s for a registration that this kubelet does not make.
    sleep(Duration::from_secs(if mode == "dra" { 12 } else { 2 }));
    then(agent)
}

pub fn idle() {
    for mode in MODES {
        let host = host_with(&[radeon()]);
        let figures = settle(&host, mode, Running::start, |agent| {
            let before = agent.sleeps();
            sleep(Duration::from_secs(10));
            let [resident, anonymous] = ["VmRSS", "RssAnon"].map(|key| agent.mebibytes(key));
            let wakeups = agent.sleeps() - before;
            format!(
                "{resident:.1} MiB, {anonymous:.1} of them anonymous; {wakeups} wake-ups in 10 s"
            )
        });
        row(&format!("Idle, `{mode}`, 16 shares"), figures, String::new());
    }
    let size = fs::metadata(AGENT).unwrap().len() as f64 / 1e6;
    row("Stripped binary", format!("{size:.1} MB"), String::new());
}

/// Returns the resident MiB of an idle agent with all its features on, once each has been used.
pub fn resident_with_every_feature() -> f64 {
    let host = host_with(&[radeon(), Card::radeon("0000:0c:00.0", 1), Card::t4("0000:00:04.0", 0)]);
    let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let config = format!(
        "shares = 16\nenforce = 'kill'\nmonitor = true\nnode_labels = true\nwatch_node = true\n\
         node_name = '{}'\nmetrics_listen = '{address}'\n\
         [[gpu]]\nmatch = {{ pci = '0000:0b:00.0' }}\nadvertise = 'builtin'\n\
         [[gpu]]\nmatch = {{ pci = '0000:0c:00.0' }}\nadvertise = 'dra'",
        ApiServer::NODE
    );
    host.write("/etc/gpushare/config.toml", config);
    host.directory("/var/lib/kubelet/plugins_registry");
    let (manager, nri) = (DeviceManager::start(host.path(SOCKETS)), Nri::listen(&host));
    let (_kubelet, server) = (Kubelet::start(&host), ApiServer::start(&host));
    let agent = Running::start(agent(&host, ""));
    let _plugin = nri.accept();
    wait_for(|| manager.healthy(AMD).len() == 16 && server.state().watches > 0);
    manager.admit(AMD, 1).unwrap();
    server.allocate("job", "0000-0c-00-0", json!({}));
    assert!(Driver::connect(&host, "/var/lib/kubelet").prepare(["job"])[0].is_ok());
    let (mut scrape, mut metrics) = (TcpStream::connect(address).unwrap(), String::new());
    scrape.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").unwrap();
    scrape.read_to_string(&mut metrics).unwrap();
    assert!(metrics.contains("gpushare_shares_wanted"));
    sleep(Duration::from_secs(12));
    agent.mebibytes("VmRSS")
}

pub fn placement() {
    let host = host_with(&Card::eight_mi300x(8));
    let manager = DeviceManager::start(host.path(SOCKETS));
    let _agent = Running::start(agent(&host, "--shares 100 --advertise builtin"));
    wait_for(|| host.has("/run/gpushare/memory.json"));
    sleep(Duration::from_secs(2));
    let available = manager.healthy(AMD);
    assert_eq!(available.len(), 6300);
    let ask =
        |ids| milliseconds(|| assert_eq!(manager.prefer(AMD, ids, vec![], 8).unwrap().len(), 8));
    let time = median((0..101).map(|_| ask(available.clone())));
    row(
        "Preferred allocation of 8 among 6,300 shares, over gRPC",
        format!("{time:.1} ms"),
        String::new(),
    );
}

pub fn endurance() {
    let host = host_with(&[radeon()]);
    let agent = Running::start(agent(&host, "--shares 16"));
    let reaches = |shares| wait_for(|| host.names("/dev/gpushare/shares").len() == shares);
    let state = || {
        reaches(16);
        sleep(Duration::from_millis(200));
        format!("{:.1} MiB, {} descriptors", agent.mebibytes("VmRSS"), agent.descriptors())
    };
    let before = state();
    for _ in 0..5000 {
        fs::write(host.path("/dev/dri/noise"), "").unwrap();
        fs::remove_file(host.path("/dev/dri/noise")).unwrap();
    }
    for _ in 0..1000 {
        reaches(16);
        radeon().unplug(&host);
        reaches(0);
        radeon().arrive(&host);
    }
    row(
        "After 10,000 events in /dev and 1,000 hot-plug cycles",
        state(),
        format!("Before: {before}"),
    );
}
