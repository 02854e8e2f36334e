//! The half of a pass that only reads: look at the host, decide, plan.

use super::Refusal;
use super::memory::Memory;
use crate::config::Settings;
use crate::discover::{self, nvml};
use crate::host::Host;
use crate::kubelet::find_plugins;
use crate::model::{Code, Finding, Inventory, KubeletReply, Plugins, Snapshot, overridden};
use crate::policy::{self, Decision, TooManyShares};
use crate::provision::{Found, Ledger, Plan, Request, StoredLedger};

/// Everything that `apply` needs, and all that was noticed on the way.
#[derive(Debug)]
pub struct Survey {
    pub settings: Settings,
    pub snapshot: Snapshot,
    pub plugins: Plugins,
    pub kubelet: KubeletReply,
    pub found: Found,
    pub stored: StoredLedger,
    /// The ledger that the plan starts from: the stored one, or else this boot's copy.
    pub known: Ledger,
    pub plan: Plan,
}

pub fn look(host: &Host, memory: &mut Memory) -> Result<Inventory, Finding> {
    discover::inventory(host, &mut memory.recall).map_err(|error| {
        Code::ReadFailed.error(format!("{error}; nothing is changed while that lasts"), error.fix())
    })
}

pub fn decide(settings: &Settings, inventory: &Inventory) -> Result<Decision, Refusal> {
    policy::decide(settings, inventory).map_err(|TooManyShares(it)| Refusal::BadConfig(it))
}

/// `clean` has no `decision`: it wants nothing.
pub fn survey(
    host: &Host,
    memory: &mut Memory,
    settings: &Settings,
    inventory: &Inventory,
    decision: Option<Decision>,
    kubelet: KubeletReply,
) -> Survey {
    let mut plugins = find_plugins(host);
    plugins.on_gke |= memory.on_gke;

    memory.witness.hear(&kubelet);
    let found = Found::read(host);
    let usage =
        policy::usage(&memory.witness, &kubelet, inventory, &found.dev_names(&memory.link_names));

    let stored = Ledger::load(host);
    let mut known = stored.clone().ok().flatten().unwrap_or_else(|| memory.ledger.clone());
    // Folders are made even while the ledger cannot be written.
    known.folders.extend(memory.ledger.folders.iter().cloned());
    let mut findings = Vec::from_iter(stored.clone().err());
    if stored == Ok(None) && (known != Ledger::default() || found.implies_a_ledger()) {
        findings.push(Ledger::lost(&known));
    }
    findings.extend(policy::kubelet_finding(&kubelet));

    let cleaning = decision.is_none();
    let Decision { shares, findings: decided, .. } = decision.unwrap_or_default();
    if !cleaning {
        findings.extend(inventory.findings.iter().cloned().chain(decided));
        findings.extend(nvml::finding(host, inventory, &memory.recall));
        findings.extend(policy::plugin_findings(settings, &shares, &plugins, &usage));
    }
    let request = Request {
        inventory,
        shares: &shares,
        plugins: &plugins,
        usage: &usage,
        ledger: stored.is_ok().then_some(&known),
        force: settings.force,
        adopt_links: settings.adopt_links && !cleaning,
        nvidia_config_label: settings.nvidia_config_label,
        cleaning,
    };
    let mut plan = Plan::new(&request, &found, &memory.link_names);
    findings.append(&mut plan.findings);
    if settings.force && !usage.holders.is_empty() {
        let careful = Plan::new(&Request { force: false, ..request }, &found, &memory.link_names);
        findings.extend(overridden(&careful.awaited_pods));
    }
    let snapshot =
        Snapshot { usage, labels: plan.labels.clone(), ..Snapshot::new(shares, findings) };
    Survey { settings: settings.clone(), snapshot, plugins, kubelet, found, stored, known, plan }
}
