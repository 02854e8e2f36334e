//! Measures the largest node that the agent takes: 63 MI300X partitions with 520 shares each.

use std::path::Path;
use std::process::{Command, Stdio};
use std::thread::sleep;
use std::time::Duration;

use serde_json::json;

use crate::hosts::{Card, Host};
use crate::measure::{AGENT, Running, SOCKETS, agent, median, milliseconds, quiet, row, wait_for};
use crate::peers::{ApiServer, DeviceManager, Driver, Kubelet};

const BUILTIN: &str = "gpushare.io/amd";
const OUTPUTS: [&str; 3] = ["dev/gpushare", "var/lib/gpushare", "run"];
const VIEW: &str = "/var/lib/gpushare/plugins/rocm/amdgpu/drivers/pci:amdgpu";
const IDLE: Duration = Duration::from_secs(600);
const CALLS: usize = 101;
/// The time between two pods of a burst.
const PAUSE: Duration = Duration::from_millis(20);

#[derive(Clone, Copy)]
enum Size {
    Small,
    Large,
}

impl Size {
    fn host(self) -> Host {
        let host = Host::inside(Path::new("/dev/shm")).with_real_nodes_as_root();
        let (cards, shares) = match self {
            Self::Small => (Card::eight_mi300x(1)[..1].to_vec(), 16),
            Self::Large => (Card::eight_mi300x(8), 520),
        };
        cards.iter().for_each(|card| card.arrive(&host));
        let config = format!("shares = {shares}\nnode_name = '{}'", ApiServer::NODE);
        host.write("/etc/gpushare/config.toml", config);
        host
    }

    fn shares(self) -> usize {
        match self {
            Self::Small => 16,
            Self::Large => 32_760,
        }
    }
}

/// An agent that has made its shares, beside a kubelet that lists them all.
struct Node {
    agent: Running,
    manager: DeviceManager,
    kubelet: Kubelet,
    server: ApiServer,
    host: Host,
}

impl Node {
    fn start(size: Size, mode: &str) -> Self {
        let host = size.host();
        host.directory("/var/lib/kubelet/plugins_registry");
        let manager = DeviceManager::start(host.path(SOCKETS));
        let (kubelet, server) = (Kubelet::start(&host), ApiServer::start(&host));
        kubelet.follow(&manager);
        host.write("/etc/gpushare/config.d/metrics.toml", "metrics_listen = '127.0.0.1:0'");
        let agent = Running::start(agent(&host, &format!("--advertise {mode}")));
        wait_for(|| host.has("/run/cdi/gpushare.json"));
        match mode {
            "builtin" => wait_for(|| manager.healthy(BUILTIN).len() == size.shares()),
            "dra" => wait_for(|| !server.state().slices.is_empty()),
            _ => kubelet.offer("amd.com/gpu", host.names(VIEW)),
        }
        sleep(Duration::from_secs(5));
        Self { agent, manager, kubelet, server, host }
    }

    /// Like the kubelet, it then records the pod in a checkpoint that has every device.
    fn allocate(&self, call: usize) -> f64 {
        let (ids, pod) = (self.manager.healthy(BUILTIN), format!("job-{call}"));
        let id = &ids[call % 16];
        let time = milliseconds(|| drop(self.manager.allocate(BUILTIN, &[id]).unwrap()));
        self.kubelet.evict_all();
        self.kubelet.admit(&pod, BUILTIN, id);
        let entry = json!({"PodUID": pod, "ContainerName": "main", "ResourceName": BUILTIN, "DeviceIDs": {"0": [id]}});
        let data = json!({"PodDeviceEntries": [entry], "RegisteredDevices": {BUILTIN: ids}});
        let [draft, checkpoint] =
            [".draft", "kubelet_internal_checkpoint"].map(|name| format!("{SOCKETS}/{name}"));
        self.host.write(&draft, json!({"Data": data}).to_string());
        std::fs::rename(self.host.path(&draft), self.host.path(&checkpoint)).unwrap();
        sleep(PAUSE);
        time
    }

    fn prepare(&self, driver: &Driver, call: usize) -> f64 {
        let claim = format!("job-{call}");
        let slice = self.server.state().slices.values().next().cloned().unwrap();
        self.server.allocate(
            &claim,
            slice["spec"]["devices"][0]["name"].as_str().unwrap(),
            json!({}),
        );
        let time = milliseconds(|| assert!(driver.prepare([&claim])[0].is_ok()));
        sleep(PAUSE);
        driver.unprepare(&claim);
        sleep(PAUSE);
        time
    }
}

/// Returns a command's seconds of CPU, in the kernel too, and its peak memory in MiB.
fn cost(program: &str, arguments: impl FnOnce(&mut Command) -> &mut Command) -> [f64; 2] {
    let mut command = quiet("time");
    arguments(command.args(["-f", "%U %S %M", program])).stderr(Stdio::piped());
    let output = command.output().unwrap();
    assert!(output.status.success());
    let text = String::from_utf8(output.stderr).unwrap();
    let words = text.lines().last().unwrap().split(' ');
    let numbers: Vec<f64> = words.map(|word| word.parse().unwrap()).collect();
    [numbers[0] + numbers[1], numbers[2] / 1024.0]
}

pub fn once() {
    let round = |_| {
        let host = Size::Large.host();
        let once = || cost(AGENT, |time| time.arg("--root").arg(host.root()).arg("--once"));
        let (first, second) = (once(), once());
        assert_eq!(host.names("/dev/gpushare/shares").len(), Size::Large.shares());
        host.directory("/copy");
        let copy = cost("cp", |time| {
            time.current_dir(host.root()).args(["-a", "--parents"]).args(OUTPUTS).arg("copy")
        });
        [first, second, copy]
    };
    let rounds: Vec<_> = (0..5).map(round).collect();
    let figure = |run: usize, kind: usize| median(rounds.iter().map(|round| round[run][kind]));
    let copy = figure(2, 0);
    for (run, what) in ["a first `--once`", "a `--once` that changes nothing"].iter().enumerate() {
        let (cpu, peak) = (figure(run, 0), figure(run, 1));
        row(
            &format!("32,760 shares: CPU and peak memory of {what}"),
            format!("{cpu:.2} s, {peak:.0} MiB"),
            format!("`cp -a` of its output: {copy:.2} s; so {:.2} times", cpu / copy),
        );
    }
}

pub fn idle() {
    let modes = ["stock", "builtin", "dra"];
    let nodes = modes.map(|mode| Node::start(Size::Large, mode));
    let before = nodes.each_ref().map(|node| node.agent.cpu_milliseconds());
    sleep(IDLE);
    for ((mode, Node { agent, .. }), before) in modes.iter().zip(&nodes).zip(before) {
        let percent = (agent.cpu_milliseconds() - before) / IDLE.as_secs_f64() / 10.0;
        let [resident, peak] = ["VmRSS", "VmHWM"].map(|key| agent.mebibytes(key));
        row(
            &format!("32,760 shares: idle for ten minutes, `{mode}`"),
            format!("{percent:.2}% of a core; {resident:.0} MiB, after a peak of {peak:.0}"),
            String::new(),
        );
    }
}

pub fn calls() {
    let sizes = [Size::Small, Size::Large];
    let nodes = sizes.map(|size| Node::start(size, "builtin"));
    compare("Allocate", |node, call| nodes[node].allocate(call));
    drop(nodes);

    let nodes = sizes.map(|size| Node::start(size, "dra"));
    let drivers = nodes.each_ref().map(|node| Driver::connect(&node.host, "/var/lib/kubelet"));
    compare("a DRA prepare", |node, call| nodes[node].prepare(&drivers[node], call));
}

fn compare(what: &str, time: impl Fn(usize, usize) -> f64) {
    let rounds: Vec<_> = (0..CALLS).map(|call| [0, 1].map(|node| time(node, call))).collect();
    let [small, large] = [0, 1].map(|node| median(rounds.iter().map(|round| round[node])));
    let slowest = rounds.iter().map(|round| round[1]).fold(0.0, f64::max);
    row(
        &format!("32,760 shares: {what}, over gRPC"),
        format!("{large:.2} ms; the slowest {slowest:.0} ms"),
        format!("With 16 shares: {small:.2} ms; so {:.1} times", large / small),
    );
}
