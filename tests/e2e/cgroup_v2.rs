//! Scenarios of `make e2e` in a virtual machine that has only cgroup v2, whichever this machine has.

use std::env::current_exe;

use crate::Scenario;
use crate::shell::sh;

pub const IN_VM: &[Scenario] = &[
    Scenario::plain("vm: on cgroup v2, four pods share a GPU", || run("four restricted pods")),
    Scenario::plain("vm: on cgroup v2, NRI comes first", || run("NRI comes first in builtin")),
];

fn run(scenario: &str) {
    let script = r#"test $(stat -fc %T /sys/fs/cgroup) = cgroup2fs && "$0" "$1""#;
    let this = current_exe().unwrap();
    let output = sh(&format!(
        "tests/e2e/rig/cgroup-v2-host sh -c '{script}' {} '{scenario}'",
        this.display()
    ));
    let verdict = output.lines().find(|line| line.starts_with("ok: ")).expect(&output);
    println!("measured: by the guest's clock, {verdict}");
}
