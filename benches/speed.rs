//! `make bench`: the release build on made-up hosts with one GPU and no NVML.
//!
//! The hosts are made in `TMPDIR`, so that variable picks the file system.
#![allow(
    clippy::print_stdout,
    clippy::unwrap_used,
    reason = "a report, which cannot go on after a failure"
)]

#[path = "../tests/hosts/mod.rs"]
mod hosts;

use std::fs;
use std::process::{Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use hosts::{Card, Host};

const ROUNDS: usize = 101;
const LN_LOOP: &str = "for i in {1..15}; do ln -sf /dev/nvidia0 \"$0/dev/nvidia$i\"; done";

fn main() {
    // Taken in turns, so that a busy moment of the machine hits all alike.
    let rounds: Vec<_> = (0..ROUNDS).map(|_| [ln_loop(), once(), arrival()]).collect();
    let [ln_loop, once, arrival] = [0, 1, 2].map(|column| {
        let mut times: Vec<_> =
            rounds.iter().filter_map(|round| round.get(column).copied()).collect();
        times.sort();
        [ROUNDS / 2, ROUNDS - 1].map(|rank| times.get(rank).unwrap().as_secs_f64() * 1000.0)
    });
    println!("| Milliseconds, {ROUNDS} rounds | Median | Slowest |\n| --- | --- | --- |");
    for (what, [median, slowest]) in [
        ("A bash loop of 15 `ln -sf`", ln_loop),
        ("`--once --shares 16`", once),
        ("From a GPU's node to its 15 links", arrival),
    ] {
        println!("| {what} | {median:.1} | {slowest:.1} |");
    }
    let ([baseline, _], [agent, _]) = (ln_loop, once);
    println!("\n`--once` is {:.1} times as fast as the loop.", baseline / agent);
    endurance();
}

/// Memory and descriptors through a burst of events and many hot-plug cycles.
fn endurance() {
    let radeon = Card::radeon("0000:0b:00.0", 0);
    let host = Host::with(&[&radeon]);
    let mut agent = quiet(&mut agent(&host)).spawn().unwrap();
    let reaches = |shares| wait_for(|| host.names("/dev/gpushare/shares").len() == shares);
    let row = |when: &str| {
        sleep(Duration::from_millis(200));
        let process = format!("/proc/{}", agent.id());
        let status = fs::read_to_string(format!("{process}/status")).unwrap();
        let resident = status.split("VmRSS:").nth(1).unwrap().split_whitespace().next().unwrap();
        println!(
            "| {when} | {resident} | {} |",
            fs::read_dir(format!("{process}/fd")).unwrap().count()
        );
    };
    println!("\n| A running agent | Resident KiB | Descriptors |\n| --- | --- | --- |");
    reaches(16);
    row("After its first pass");
    for _ in 0..5000 {
        fs::write(host.path("/dev/dri/noise"), "").unwrap();
        fs::remove_file(host.path("/dev/dri/noise")).unwrap();
    }
    row("After 10,000 events in /dev");
    for cycle in 1..=1000 {
        radeon.unplug(&host);
        reaches(0);
        radeon.arrive(&host);
        reaches(16);
        if [100, 1000].contains(&cycle) {
            row(&format!("After {cycle} hot-plug cycles"));
        }
    }
    agent.kill().unwrap();
    agent.wait().unwrap();
}

fn t4() -> Card {
    Card::t4("0000:00:04.0", 0)
}

fn agent(host: &Host) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_gpushare-agent"));
    command.arg("--root").arg(host.root()).args(["--shares", "16"]);
    command
}

/// cargo's library path would slow down every program's start, and so flatter the agent.
fn quiet(command: &mut Command) -> &mut Command {
    command.env_remove("LD_LIBRARY_PATH").stdout(Stdio::null()).stderr(Stdio::null())
}

fn time(host: &Host, command: &mut Command) -> Duration {
    let start = Instant::now();
    assert!(quiet(command).status().unwrap().success());
    let elapsed = start.elapsed();
    assert_eq!(host.nvidia_links().len(), 15);
    elapsed
}

fn ln_loop() -> Duration {
    let host = Host::with(&[&t4()]);
    time(&host, Command::new("bash").args(["-c", LN_LOOP]).arg(host.root()))
}

fn once() -> Duration {
    let host = Host::with(&[&t4()]);
    time(&host, agent(&host).arg("--once"))
}

fn arrival() -> Duration {
    let host = Host::with(&[]);
    t4().plug(&host);
    let mut agent = quiet(&mut agent(&host)).spawn().unwrap();
    wait_for(|| host.has("/run/gpushare/memory.json"));
    sleep(Duration::from_millis(50));
    t4().bind(&host);

    let start = Instant::now();
    t4().make_nodes(&host);
    wait_for(|| (1..=15).all(|number| host.has(&format!("/dev/nvidia{number}"))));
    let elapsed = start.elapsed();
    agent.kill().unwrap();
    agent.wait().unwrap();
    elapsed
}

fn wait_for(holds: impl Fn() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < Duration::from_secs(30), "the agent did not react");
        sleep(Duration::from_micros(100));
    }
}
