//! The half of a pass that only reads: look at the host, decide, plan.

use super::Refusal;
use super::memory::Memory;
use crate::config::{Settings, Sources};
use crate::discover::{self, nvml};
use crate::host::Host;
use crate::kubelet::find_plugins;
use crate::model::text::counted;
use crate::model::{Change, Code, Finding, Inventory, Plugins, Shares, Snapshot};
use crate::policy::{self, Decision, TooManyShares};
use crate::provision::{Found, Ledger, Plan, Request, StoredLedger};

/// Everything that `apply` needs, and all that was noticed on the way.
#[derive(Debug)]
pub struct Survey {
    pub shares: Shares,
    pub plugins: Plugins,
    pub stored: StoredLedger,
    /// The ledger that the plan starts from.
    pub known: Ledger,
    pub plan: Plan,
    pub findings: Vec<Finding>,
}

pub fn look(host: &Host, memory: &mut Memory) -> Result<Inventory, Finding> {
    discover::inventory(host, &mut memory.recall).map_err(|error| {
        Code::ReadFailed.error(format!("{error}; nothing is changed while that lasts"), error.fix())
    })
}

pub fn decide(settings: &Settings, inventory: &Inventory) -> Result<Decision, Refusal> {
    policy::decide(settings, inventory).map_err(|TooManyShares(it)| Refusal::BadConfig(it))
}

/// What a survey is for. `clean` has no decision: it wants nothing.
pub struct Brief<'a> {
    pub settings: &'a Settings,
    pub inventory: &'a Inventory,
    pub decision: Option<Decision>,
    /// Stands in for a ledger that is not on disk.
    pub ledger_copy: &'a Ledger,
}

impl Survey {
    pub fn new(host: &Host, memory: &Memory, brief: Brief) -> Self {
        let Brief { settings, inventory, decision, ledger_copy } = brief;
        let mut plugins = find_plugins(host);
        plugins.on_gke |= memory.on_gke;
        let stored = Ledger::load(host);
        let mut known = stored.clone().ok().flatten().unwrap_or_else(|| ledger_copy.clone());
        known.folders.extend(ledger_copy.folders.iter().cloned());

        let cleaning = decision.is_none();
        let mut findings = Vec::from_iter(stored.clone().err());
        let mut shares = Shares::default();
        if let Some(decision) = decision {
            shares = decision.shares;
            findings.extend(inventory.findings.iter().cloned().chain(decision.findings));
            findings.extend(nvml::finding(host, inventory, &memory.recall));
            findings.extend(policy::plugin_findings(settings, &shares, &plugins));
        }
        let request = Request {
            inventory,
            shares: &shares,
            plugins: &plugins,
            ledger: stored.is_ok().then_some(&known),
            force: settings.force,
            nvidia_config_label: settings.nvidia_config_label,
            cleaning,
        };
        let mut plan = Plan::new(&request, &Found::read(host), &memory.link_names);
        findings.append(&mut plan.findings);
        Self { shares, plugins, stored, known, plan, findings }
    }
}

/// Whose settings a command that only reads goes by.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Settle {
    /// Its own, as a new pass would.
    AsGiven,
    /// The last pass's unless it was given some, so that it agrees with a running agent.
    AsLastPass,
}

#[derive(Debug)]
pub struct Inspection {
    pub settings: Settings,
    pub snapshot: Snapshot,
    /// What a pass would do now.
    pub changes: Vec<Change>,
}

/// A pass without `apply`. It takes no lock and writes nothing.
pub async fn inspect(
    host: &Host,
    sources: &Sources,
    settle: Settle,
) -> Result<Inspection, Refusal> {
    let mut memory = Memory::load(host);
    let remembered =
        memory.settings.take().filter(|_| settle == Settle::AsLastPass && !sources.are_given());
    let last_findings = remembered.as_ref().map(|_| memory.findings.clone()).unwrap_or_default();
    let settings = remembered.map_or_else(|| sources.load(host), Ok)?;

    let mut inventory = look(host, &mut memory).map_err(Refusal::Failed)?;
    let probe = nvml::probe(host, &inventory, &memory.recall);
    if let Some(probe) = probe.filter(|probe| probe.is_first && !probe.may_make_nodes) {
        memory.recall.learn(probe.run().await);
        inventory = look(host, &mut memory).map_err(Refusal::Failed)?;
    }
    let decision = decide(&settings, &inventory)?;
    let ledger_copy = &Ledger::default();
    let brief =
        Brief { settings: &settings, inventory: &inventory, decision: Some(decision), ledger_copy };
    let Survey { shares, findings, plan, .. } = Survey::new(host, &memory, brief);

    let mut snapshot = Snapshot::new(shares, findings.into_iter().chain(last_findings));
    if settle == Settle::AsLastPass && !plan.changes.is_empty() {
        snapshot.add(Code::NotApplied.info(
            format!("the host is {} away from these shares", counted(plan.changes.len(), "change")),
            "see them with `gpushare-agent --dry-run`, and make them with `--once`",
        ));
    }
    Ok(Inspection { settings, snapshot, changes: plan.changes })
}
