//! `make e2e`: the agent on a real kubelet and under a real systemd, with simulated GPUs.
//!
//! This executable starts a rig for each scenario, and runs again inside it.
#![allow(
    clippy::expect_used,
    clippy::indexing_slicing,
    clippy::panic,
    clippy::print_stdout,
    clippy::unwrap_used,
    reason = "that is how tests report and fail"
)]

#[path = "../hosts/mod.rs"]
mod hosts;

mod agent;
mod builtin;
mod busy;
mod cgroup_v2;
mod chart;
mod claims;
mod dra;
mod fake_host;
mod fleet;
mod hardware;
mod kubelet;
mod kubernetes;
mod large;
mod monitoring;
mod packages;
mod pods;
mod release;
mod runbooks;
mod shell;
mod soak;
mod stock;
mod tenants;
mod uninstall;
mod upgrades;
mod usage;
mod versions;
mod workload;

use std::panic::catch_unwind;
use std::process::{Command, ExitCode};
use std::sync::Mutex;
use std::time::Instant;
use std::{env, thread};

const INSIDE: &str = "--inside";
const SOAK: &str = "--soak";
const VM: &str = "--vm";
const PARALLEL_SCENARIOS: usize = 3;
/// A script whose output is printed after a failure on a node.
const DIAGNOSTICS: &str = "kubectl get pods -A -o wide; kubectl events -A --types Warning \
                         | grep -v ClusterDNS | tail -n 30; \
                         tail -n 30 /var/log/pods/*gpushare*/*/*.log /run/rig/log/agent.log || true";

/// Provides what a scenario needs, or returns the reason to skip it.
type Need = fn() -> Result<(), String>;

pub struct Scenario {
    name: &'static str,
    /// The Kubernetes node's feature gates. `None` for a scenario that needs no node.
    gates: Option<&'static str>,
    needs: &'static [Need],
    /// The directory in which the node's logs are kept afterwards.
    logs: Option<&'static str>,
    run: fn(),
}

impl Scenario {
    const fn on_node(name: &'static str, run: fn()) -> Self {
        Self { name, gates: Some(""), needs: &[], logs: None, run }
    }

    const fn needing(self, needs: &'static [Need]) -> Self {
        Self { needs, ..self }
    }

    const fn needing_dra(self) -> Self {
        self.needing(&[kubernetes::require_dra])
    }

    /// Every gate that a scenario sets is one of DRA's.
    const fn with_gates(self, gates: &'static str) -> Self {
        self.with_gates_if_dra(gates).needing_dra()
    }

    /// For a scenario that also runs without DRA, and then skips only a part.
    const fn with_gates_if_dra(self, gates: &'static str) -> Self {
        Self { gates: Some(gates), ..self }
    }

    const fn with_logs(self, directory: &'static str) -> Self {
        Self { logs: Some(directory), ..self }
    }

    const fn plain(name: &'static str, run: fn()) -> Self {
        Self { name, gates: None, needs: &[], logs: None, run }
    }

    /// Whether the scenario can run. If not, this prints why.
    fn meets_needs(&self) -> bool {
        let outcome = self.needs.iter().try_for_each(|need| need());
        outcome.inspect_err(|reason| println!("SKIPPED: {}\n    {reason}", self.name)).is_ok()
    }

    /// Runs the scenario in a new process, and prints its verdict. A failure also shows all output.
    fn start(&self) -> bool {
        let (this, started) = (env::current_exe().unwrap(), Instant::now());
        let mut command = Command::new(&this);
        if let Some(gates) = self.gates {
            command = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/e2e/rig/node"));
            if let Some(logs) = self.logs {
                std::fs::remove_dir_all(logs).ok();
                command.args(["--logs", logs]);
                println!("{}: the logs are in {logs}", self.name);
            }
            let gates = if kubernetes::has_dra() { gates } else { "" };
            command.args(["--feature-gates", gates]).arg(&this);
        }
        let output = command.args([INSIDE, self.name]).output().unwrap();
        let has_passed = output.status.success();
        let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        let is_shown = |line: &&str| {
            !has_passed || line.starts_with("measured") || line.starts_with("SKIPPED")
        };
        let shown: String =
            text.lines().filter(is_shown).map(|line| format!("\n    {line}")).collect();
        let verdict = if has_passed { "ok" } else { "FAILED" };
        println!("{verdict}: {} ({} s){shown}", self.name, started.elapsed().as_secs());
        has_passed
    }

    fn run_inside(&self) -> bool {
        let has_passed = catch_unwind(self.run).is_ok();
        if !has_passed && self.gates.is_some() {
            println!("{}", shell::try_sh(DIAGNOSTICS).unwrap_or_else(|error| error));
        }
        has_passed
    }
}

fn main() -> ExitCode {
    let all = [
        large::ALL,
        runbooks::ALL,
        versions::ALL,
        fleet::ALL,
        monitoring::ALL,
        upgrades::ALL,
        tenants::ALL,
        uninstall::ALL,
        claims::ALL,
        dra::ALL,
        builtin::ALL,
        hardware::ALL,
        usage::ALL,
        busy::ALL,
        packages::ALL,
        release::ALL,
        chart::ALL,
        stock::ALL,
    ];
    let all = all.into_iter().flatten();
    let argument = |position| env::args().nth(position).unwrap_or_default();
    let is_picked = |scenario: &&Scenario| scenario.name.contains(&argument(2));
    let has_passed = match argument(1).as_str() {
        stock::plugin::ARGUMENT => stock::plugin::serve(),
        INSIDE => all
            .chain(soak::ALL)
            .chain(packages::IN_VM)
            .chain(cgroup_v2::IN_VM)
            .find(|scenario| scenario.name == argument(2))
            .unwrap()
            .run_inside(),
        SOAK => start_all(soak::ALL.iter().filter(is_picked)),
        VM => start_all(packages::IN_VM.iter().chain(cgroup_v2::IN_VM).filter(is_picked)),
        filter => start_all(all.filter(|scenario| scenario.name.contains(filter))),
    };
    if has_passed { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

fn start_all<'a>(scenarios: impl Iterator<Item = &'a Scenario>) -> bool {
    // A need can take a build, whose load would make running scenarios time out.
    let (ready, skipped): (Vec<_>, Vec<_>) = scenarios.partition(|scenario| scenario.meets_needs());
    let queue = Mutex::new(ready.into_iter());
    let next = || queue.lock().unwrap().next();
    let work = || std::iter::from_fn(next).map(Scenario::start).collect::<Vec<_>>();
    let verdicts: Vec<_> = thread::scope(|scope| {
        let workers = [(); PARALLEL_SCENARIOS].map(|()| scope.spawn(work));
        workers.into_iter().flat_map(|worker| worker.join().unwrap()).collect()
    });
    let passed = verdicts.iter().filter(|has_passed| **has_passed).count();
    let (failed, skipped) = (verdicts.len() - passed, skipped.len());
    let version = &*kubernetes::VERSION;
    println!("e2e: {passed} passed, {failed} failed, {skipped} skipped, on Kubernetes {version}");
    passed + skipped > 0 && failed == 0
}
