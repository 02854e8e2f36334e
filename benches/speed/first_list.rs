//! Times the agent and its peers from the plugin's start to its first complete device list.

use std::io::{Read, Write};
use std::process::Stdio;
use std::thread::sleep;
use std::time::{Duration, Instant};

use crate::hosts::{Card, Host};
use crate::load;
use crate::measure::{AGENT, Running, SOCKETS, agent, median, quiet, row};
use crate::peers::DeviceManager;

const ROUNDS: usize = 31;

/// A peer has no `--root`. So each plugin gets the made-up host on the real paths, in a private
/// namespace, and the clock starts once that is ready.
const IN_NAMESPACE: &str = r#"
    cd "$0"
    mkdir -p etc run var/lib proc/driver sys/module
    cp /etc/ld.so.cache etc/
    touch dev/null && mount --bind /dev/null dev/null
    for folder in dev etc run sys var/lib proc/driver; do mount -n --rbind $folder /$folder; done
    [ ! -d var/lib/gpushare/plugins/rocm ] || mount -n --bind var/lib/gpushare/plugins/rocm /sys/module
    echo && read -r _ && eval "$1" >/dev/null
"#;

struct Contender {
    /// The other plugin's name, or `None` for the agent.
    peer: Option<String>,
    is_amd: bool,
    command: String,
}

pub fn rows() {
    if !rustix::process::geteuid().is_root() {
        return row("Start to first device list", "SKIPPED: needs root".into(), String::new());
    }
    let peers = std::env::var("PEERS").unwrap_or_default();
    let peers = peers.split(';').filter_map(|peer| peer.trim().split_once(' '));
    let mut contenders: Vec<_> =
        peers.map(|(vendor, command)| Contender::peer(vendor, command)).collect();
    let command = format!("exec '{AGENT}' --advertise builtin");
    contenders.extend([false, true].map(|is_amd| Contender {
        peer: None,
        is_amd,
        command: command.clone(),
    }));

    for shares in [16, 128] {
        let round = |_| {
            contenders.iter().map(|contender| contender.run(shares, false).0).collect::<Vec<_>>()
        };
        let rounds: Vec<_> = (0..ROUNDS).map(round).collect();
        let times =
            (0..contenders.len()).map(|index| median(rounds.iter().map(|round| round[index])));
        compare(&format!("Start to first device list, {shares} shares"), &contenders, times, "ms");
    }
    let size = |contender: &Contender| match contender.peer {
        Some(_) => contender.run(16, true).1,
        None => load::resident_with_every_feature(),
    };
    compare(
        "Resident when idle, with every feature on",
        &contenders,
        contenders.iter().map(size),
        "MiB",
    );
}

/// Prints a row that compares the agent with its peers. The agent's figure is that of its worse
/// vendor.
fn compare(what: &str, contenders: &[Contender], values: impl Iterator<Item = f64>, unit: &str) {
    let (peers, own): (Vec<_>, Vec<_>) =
        contenders.iter().zip(values).partition(|(contender, _)| contender.peer.is_some());
    let own = own.into_iter().map(|(_, value)| value).fold(0.0, f64::max);
    let peer = |(contender, value): &(&Contender, f64)| {
        format!(
            "{}: {value:.1} {unit} ({:.1} times)",
            contender.peer.clone().unwrap_or_default(),
            value / own
        )
    };
    row(what, format!("{own:.1} {unit}"), peers.iter().map(peer).collect::<Vec<_>>().join("; "));
}

impl Contender {
    fn peer(vendor: &str, command: &str) -> Self {
        assert!(["amd", "nvidia"].contains(&vendor), "each of PEERS starts with amd or nvidia");
        let (settings, rest) = command.split_at(command.find(" /").unwrap_or(0));
        let name = rest.split_whitespace().next().and_then(|program| program.rsplit('/').next());
        Self {
            peer: name.map(Into::into),
            is_amd: vendor == "amd",
            command: format!("{settings} exec {rest}"),
        }
    }

    /// Returns the milliseconds to the first complete list, and the resident memory in MiB.
    fn run(&self, shares: usize, settles: bool) -> (f64, f64) {
        let cards = match self.is_amd {
            true => Card::eight_mi300x(1)[..shares / 16].to_vec(),
            false => vec![Card::t4("0000:00:04.0", 0)],
        };
        let host = Host::with(&[]).with_real_nodes().on_gke();
        cards.iter().for_each(|card| card.arrive(&host));
        host.make_node("/dev/nvidia-uvm", 0);
        host.write("/etc/gpushare/config.toml", format!("shares = {}", shares / cards.len()));
        // A peer finds its input ready, while the agent starts on an untouched host.
        assert!(self.peer.is_none() || agent(&host, "--once").status().unwrap().success());
        let manager = DeviceManager::start(host.path(SOCKETS));

        let mut command = quiet("unshare");
        command.args(["--mount", "sh", "-ec", IN_NAMESPACE]).arg(host.root());
        command.arg(&self.command).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut plugin = Running::start(command);
        plugin.0.stdout.take().unwrap().read_exact(&mut [0]).unwrap();
        let start = Instant::now();
        plugin.0.stdin.take().unwrap().write_all(b"\n").unwrap();
        loop {
            sleep(Duration::from_millis(if settles { 2000 } else { 20 }));
            let state = manager.state();
            let mut lists = state.plugins.values().flat_map(|plugin| &plugin.lists);
            if let Some((at, _)) = lists.find(|(_, devices)| devices.len() == shares) {
                return ((*at - start).as_secs_f64() * 1000.0, plugin.mebibytes("VmRSS"));
            }
            assert!(start.elapsed().as_secs() < 30, "no list of {shares} from: {}", self.command);
        }
    }
}
