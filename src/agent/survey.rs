//! The half of a pass that only reads: look at the host, decide, plan.

use super::Refusal;
use super::memory::Memory;
use crate::config::Settings;
use crate::discover::{self, nvml};
use crate::host::Host;
use crate::kubelet::{checkpointed, find_plugins};
use crate::model::{
    Advertise, Claims, Code, Finding, Incident, Inventory, KubeletReply, Offer, Plugins, Snapshot,
    overridden,
};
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
    pub offer: Offer,
    /// `None` if their record cannot be used.
    pub claims: Option<Claims>,
}

pub fn look(
    host: &Host,
    memory: &mut Memory,
    incidents: &[Incident],
) -> Result<Inventory, Finding> {
    discover::inventory(host, &mut memory.recall, incidents).map_err(|error| {
        Code::ReadFailed.error(format!("{error}; nothing is changed while that lasts"), error.fix())
    })
}

pub fn decide(settings: &Settings, inventory: &Inventory) -> Result<Decision, Refusal> {
    policy::decide(settings, inventory).map_err(|TooManyShares(it)| Refusal::BadConfig(it))
}

/// `clean` has no `decision`: it wants nothing. `on_offer` need not wait for the plan.
pub fn survey(
    host: &Host,
    memory: &mut Memory,
    settings: &Settings,
    inventory: &Inventory,
    decision: Option<Decision>,
    kubelet: KubeletReply,
    on_offer: &mut dyn FnMut(&Offer),
) -> Survey {
    let mut plugins = find_plugins(host);
    plugins.on_gke |= memory.on_gke;

    memory.witness.expect(|| checkpointed(host));
    memory.witness.hear(&kubelet);
    let found = Found::read(host, inventory, kubelet.root());
    let mut findings = Vec::new();
    let mut claims = memory.known_claims(host).map_err(|finding| findings.push(finding)).ok();
    let dev_names = found.dev_names(&memory.names.link_names);
    let no_claims = Claims::new();
    let usage = policy::usage(
        &memory.witness,
        &kubelet,
        inventory,
        &dev_names,
        claims.as_ref().unwrap_or(&no_claims),
    );

    let stored = Ledger::load(host);
    let mut known = stored.clone().ok().flatten().unwrap_or_else(|| memory.ledger.clone());
    // Folders are made even while the ledger cannot be written.
    known.folders.extend(memory.ledger.folders.iter().cloned());
    findings.extend(stored.clone().err());
    if stored == Ok(None) && (known != Ledger::default() || found.implies_a_ledger()) {
        findings.push(Ledger::lost(&known));
    }
    findings.extend(policy::kubelet_finding(&kubelet));

    let cleaning = decision.is_none();
    let Decision { shares, findings: decided, .. } = decision.unwrap_or_default();
    let mut offer = Offer::default();
    if cleaning {
        claims = claims.map(|all| policy::still_held(all, &usage, settings.force));
    } else {
        offer = policy::offer(settings, &shares, inventory, &usage);
        // The kubelet cannot end a pod without the driver that prepared its claims.
        let has_claims = claims.as_ref().is_none_or(|claims| !claims.is_empty());
        let needs_driver =
            has_claims || shares.allotments.iter().any(|it| it.advertise == Advertise::Dra);
        offer.driver_socket = needs_driver.then(|| Offer::driver_socket_in(kubelet.root()));
        findings.extend(policy::yield_to_rivals(&mut offer, &plugins));
        on_offer(&offer);
        memory.witness.adopt(&offer);
        findings.extend(policy::incomplete_driver(&shares, inventory));
        findings.extend(inventory.findings.iter().cloned().chain(decided));
        findings.extend(nvml::finding(host, inventory, &memory.recall));
        findings.extend(policy::plugin_findings(settings, &shares, &plugins, &usage));
    }
    let claim_devices = claims.as_ref().map(|claims| policy::claim_variables(claims, inventory));
    let claimed = claims.iter().flat_map(Claims::values).flat_map(|claim| &claim.devices);
    let claimed_gpus = claimed.map(|device| device.gpu).collect();
    let request = Request {
        inventory,
        shares: &shares,
        plugins: &plugins,
        usage: &usage,
        offer: &offer,
        claim_devices: claim_devices.as_ref(),
        claimed_gpus: &claimed_gpus,
        ledger: stored.is_ok().then_some(&known),
        force: settings.force,
        adopt_links: settings.adopt_links && !cleaning,
        nvidia_config_label: settings.nvidia_config_label,
        cleaning,
    };
    let mut plan = Plan::new(&request, &found, &memory.names);
    findings.append(&mut plan.findings);
    if settings.force && !usage.holders.is_empty() {
        let careful = Plan::new(&Request { force: false, ..request }, &found, &memory.names);
        findings.extend(overridden(&careful.awaited_pods));
    }
    let snapshot =
        Snapshot { usage, labels: plan.labels.clone(), ..Snapshot::new(shares, findings) };
    Survey {
        settings: settings.clone(),
        snapshot,
        plugins,
        kubelet,
        found,
        stored,
        known,
        plan,
        offer,
        claims,
    }
}
