//! The largest node that the agent takes, under the chart's default memory limit.
//!
//! The rig has /dev and /var/lib in memory, so the pod is charged for every symlink.

use crate::Scenario;
use crate::agent::allocatable;
use crate::chart::{AGENTS, KUBECTL, agent_query, install, uninstall, upgrade};
use crate::fake_host::mount_fake_host;
use crate::hosts::Card;
use crate::shell::{sh, wait_for_output};
use crate::workload::{Spec, create};

pub const ALL: &[Scenario] =
    &[Scenario::on_node("large: 32,760 shares fit the chart's memory limit", fits)];

const SHARES: usize = 32_760;
const RESOURCE: &str = "gpushare.io/amd";

fn fits() {
    mount_fake_host(&Vec::from_iter(&Card::eight_mi300x(8)));
    install("--set shares=520");
    assert_eq!(sh("ls /dev/gpushare/shares | wc -l"), SHARES.to_string());
    check_memory("stock");

    upgrade("--set advertise=builtin");
    allocatable(RESOURCE, SHARES);
    create((0..4).map(|pod| Spec::asking_for(RESOURCE, 1).pod(&format!("job-{pod}"))));
    sh("kubectl wait --for condition=Ready pods --all --timeout 3m");
    wait_for_output(&agent_query("status", "[.gpus[].holders[]] | length"), 4);
    check_memory("builtin");

    sh("kubectl delete pods --all");
    uninstall();
}

/// `doctor` runs in the agent's cgroup too.
fn check_memory(mode: &str) {
    assert_eq!(sh(&agent_query("doctor", "[.gpus[].shares] | add")), SHARES.to_string());
    let pod =
        |field| sh(&format!("{KUBECTL} get pods {AGENTS} -o 'jsonpath={{.items[0].{field}}}'"));
    assert_eq!(pod("status.containerStatuses[0].restartCount"), "0");
    let uid = pod("metadata.uid");
    let read = |v1, v2| {
        let find = format!("find /sys/fs/cgroup -path '*pod{uid}/{v1}' -o -path '*pod{uid}/{v2}'");
        sh(&format!("cat $({find})")).parse::<u64>().unwrap() >> 20
    };
    let peak = read("memory.max_usage_in_bytes", "memory.peak");
    let limit = read("memory.limit_in_bytes", "memory.max");
    println!("measured: in {mode}, the pod's cgroup has peaked at {peak} of {limit} MiB");
    // A pod that reaches its limit lives on only if the kernel finds something to take back.
    assert!(peak < limit);
}
