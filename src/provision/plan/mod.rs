//! Planning the changes that lead from the actual outputs to the wanted ones. This is pure.

mod containers;
mod dev;
mod files;

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::nvidia_links::{LinkNames, Occupants};
use super::{ActualOutputs, Ledger, cdi, write_failed};
use crate::host;
use crate::model::{
    Allocations, Change, DeviceName, Entry, Finding, GpuId, Holder, Inventory, Labels, Level,
    Output, Shares, Variables, waiting_for, waiting_for_kubelet,
};

/// What a plan should achieve.
#[derive(Debug)]
pub struct Request<'a> {
    pub inventory: &'a Inventory,
    pub shares: &'a Shares,
    pub allocations: &'a Allocations,
    pub plugin: &'a PluginNeeds,
    pub claims: &'a ClaimNeeds,
    /// Whether the labels reach the Node without their file.
    pub has_node_labels: bool,
    pub force: bool,
    pub adopt_links: bool,
    /// Whether this is `clean`, which keeps no empty directories and has no advice on sharing.
    pub cleaning: bool,
}

/// What the built-in plugin needs on the host.
#[derive(Debug)]
pub struct PluginNeeds {
    pub sockets: BTreeSet<PathBuf>,
    /// Whether a monitor can be given every GPU.
    pub has_monitors: bool,
    /// The devices that it lists only until their holders have gone.
    pub retiring: BTreeSet<DeviceName>,
}

/// What the DRA driver needs on the host.
#[derive(Debug)]
pub struct ClaimNeeds {
    pub socket: Option<PathBuf>,
    /// The CDI devices of prepared claims, by name. `None` if their record cannot be used.
    pub cdi_devices: Option<BTreeMap<String, Variables>>,
    pub gpus: BTreeSet<GpuId>,
}

/// The names given out in this boot, none of which may pass to another GPU.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Names {
    pub link_names: LinkNames,
    cdi_indexes: cdi::Indexes,
    /// What the labels file would hold, where it cannot be written.
    pub unwritten_labels: Option<String>,
}

#[derive(Debug, Default)]
pub struct Plan {
    /// The changes, in the order in which they are safe to make.
    pub changes: Vec<Change>,
    pub findings: Vec<Finding>,
    /// The ledger once all changes are made.
    pub ledger: Ledger,
    pub names: Names,
    pub labels: Labels,
    /// The GPUs in the CDI spec. It is empty if someone else's file is in the way of a spec.
    pub cdi_gpus: BTreeSet<GpuId>,
    /// The pods for which something is held back.
    pub awaited_pods: BTreeSet<String>,
    /// Whether any device may have a holder that is not known.
    pub may_miss_holders: bool,
    /// Whether something is held back, for those pods or for the kubelet's answer.
    pub is_waiting: bool,
    /// Whether an output cannot be read, or someone else's file is in its way.
    pub is_blocked: bool,
    /// Whether a file exists that is only ever written after a ledger.
    pub implies_a_ledger: bool,
}

/// Builds a [`Plan`], output by output.
pub struct Planner<'a> {
    pub request: &'a Request<'a>,
    pub actual: &'a ActualOutputs,
    pub plan: Plan,
    pub has_usable_ledger: bool,
    /// The GPUs that get no /dev/nvidiaN symlinks, although their mode would make them.
    pub unlinked_gpus: BTreeSet<GpuId>,
    /// What is at each /dev/nvidiaN. `None` if /dev cannot be read.
    occupants: Option<Occupants>,
    /// The holders whose devices must stay. There are none under `force`.
    pub holders: &'a [Holder],
    monitors: &'a [Holder],
    held_back: BTreeSet<Output>,
    /// The outputs that wait until the kubelet has said who holds what.
    awaiting_answer: BTreeSet<Output>,
}

impl Plan {
    /// Returns the outputs that the plan would change.
    pub fn outdated(&self) -> BTreeSet<Output> {
        self.changes.iter().map(|change| change.output).collect()
    }
}

impl<'a> Planner<'a> {
    /// `ledger` is `None` if there is one that cannot be used.
    pub fn new(
        request: &'a Request,
        actual: &'a ActualOutputs,
        ledger: Option<&Ledger>,
        names: &Names,
    ) -> Self {
        let mut planner = Self {
            request,
            actual,
            plan: Plan {
                ledger: ledger.cloned().unwrap_or_default(),
                names: names.clone(),
                may_miss_holders: !request.force && !request.allocations.is_complete,
                ..Plan::default()
            },
            has_usable_ledger: ledger.is_some(),
            unlinked_gpus: BTreeSet::new(),
            occupants: None,
            holders: if request.force { &[] } else { &request.allocations.holders },
            monitors: if request.force { &[] } else { &request.allocations.monitors },
            held_back: BTreeSet::new(),
            awaiting_answer: BTreeSet::new(),
        };
        planner.occupants = planner.occupants();
        planner
    }

    pub fn finish(mut self) -> Plan {
        let level = if self.request.cleaning { Level::Error } else { Level::Warning };
        let change = |outputs: &BTreeSet<Output>| {
            let names: Vec<_> = outputs.iter().map(Output::to_string).collect();
            format!("a change ({})", names.join(", "))
        };
        if !self.held_back.is_empty() {
            self.report([waiting_for(&self.plan.awaited_pods, &change(&self.held_back), level)]);
        }
        if !self.awaiting_answer.is_empty() {
            self.report([waiting_for_kubelet(&change(&self.awaiting_answer), level)]);
        }
        self.plan.is_waiting = !self.held_back.is_empty() || !self.awaiting_answer.is_empty();
        self.plan
    }

    /// Whether a step that would take a device away must wait for the kubelet's answer.
    pub fn awaits_answer(&mut self, output: Output) -> bool {
        self.awaiting_answer.extend(self.plan.may_miss_holders.then_some(output));
        self.plan.may_miss_holders
    }

    pub fn hold_back<'h>(&mut self, output: Output, holders: impl IntoIterator<Item = &'h Holder>) {
        for holder in holders {
            self.held_back.insert(output);
            self.plan.awaited_pods.insert(holder.pod());
        }
    }

    pub fn change(&mut self, output: Output, path: &str, old: Option<&Entry>, new: Option<Entry>) {
        if old != new.as_ref() {
            let change = Change { output, path: path.into(), before: old.cloned(), after: new };
            self.plan.changes.push(change);
        }
    }

    pub fn report(&mut self, findings: impl IntoIterator<Item = Finding>) {
        self.plan.findings.extend(findings);
    }

    /// Reports an output that cannot be planned.
    pub fn block(&mut self, finding: Finding) {
        self.plan.is_blocked = true;
        self.plan.findings.push(finding);
    }

    /// Returns what was read of an output, or reports the error and returns `None`.
    pub fn readable<T>(&mut self, output: Output, actual: &'a host::Result<T>) -> Option<&'a T> {
        actual.as_ref().map_err(|error| self.block(write_failed(output, error))).ok()
    }
}
