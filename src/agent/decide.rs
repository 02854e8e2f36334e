//! Step 2 of a reconcile: record the observation, and derive the desired state from the settings.

use std::path::PathBuf;
use std::sync::Arc;

use super::Refusal;
use super::observe::Observation;
use super::state::{Decided, State, listed};
use crate::config::Settings;
use crate::device_plugin::{self, DeviceLists, ListInputs};
use crate::discover;
use crate::dra::{self, Claims};
use crate::model::{Advertise, Allocations, Finding, Inventory, Shares, Snapshot};
use crate::policy::{self, Decision, TooManyShares};
use crate::stock::{self, Tracer};

/// The desired state of the node.
#[derive(Debug, Default)]
pub struct Desired {
    pub settings: Settings,
    /// The shares, their holders, and the findings so far.
    pub snapshot: Snapshot,
    pub lists: Arc<DeviceLists>,
    /// The prepared claims. `None` if their record cannot be used.
    pub claims: Option<Claims>,
    pub driver_socket: Option<PathBuf>,
    /// Whether a GPU is set to `dra`, or a claim is prepared.
    pub needs_driver: bool,
    /// Whether a GPU has no shares yet, because NVML's first response could change their count.
    pub awaits_nvml: bool,
    pub is_cleaning: bool,
    /// The findings that are saved for a later `status`, which could not derive them itself.
    pub agent_findings: Vec<Finding>,
}

pub fn count_shares(settings: &Settings, inventory: &Inventory) -> Result<Decision, Refusal> {
    policy::decide(settings, inventory)
        .map_err(|TooManyShares(finding)| Refusal::BadConfig(finding))
}

/// If the shares exceed the node's limit, an agent that has `served` shares keeps them, and a
/// command is refused. It keeps them too while new rules wait for the Node's labels.
pub fn decide(
    state: &State,
    settings: &Settings,
    observation: &Observation,
    served: Option<&Shares>,
) -> Result<Desired, Refusal> {
    let is_complete = state.observed(observation);
    let Observation { kubelet, runtime, plugins, .. } = observation;
    let inventory = &observation.scan.inventory;
    let watches_node = settings.watches_node() || inventory.node.is_some();
    let (settings, decision, why_kept) = match (count_shares(settings, inventory), served) {
        (Ok(decision), Some(served)) if decision.shares.awaits_labels => {
            let kept = keep_current_shares(state, inventory, served);
            match kept.filter(|(_, kept)| !kept.shares.awaits_labels) {
                Some((last_good, kept)) => (
                    last_good,
                    kept,
                    Some(policy::labels_unknown(settings, "the last good settings stay in force")),
                ),
                None => (settings.clone(), decision, None),
            }
        }
        (Err(refusal), Some(served)) => match keep_current_shares(state, inventory, served) {
            Some((settings, decision)) => (settings, decision, Some(refusal.finding().clone())),
            None => return Err(refusal),
        },
        (decision, _) => (settings.clone(), decision?, None),
    };
    let Decision { mut shares, findings, awaits_nvml } = decision;
    stock::name_resources(&mut shares, plugins);
    discover::find_obstacles(&mut shares, inventory);
    policy::require_cdi(&mut shares, *runtime);

    let needs_driver = shares.has(Advertise::Dra) || state.read(|boot| !boot.claims.is_empty());
    // The kubelet can neither start nor end a pod without the driver of its claims.
    let may_have_claims =
        observation.stored_claims.is_err() || state.read(|boot| boot.has_offered_dra);
    let driver_socket =
        (needs_driver || may_have_claims).then(|| dra::socket_in(kubelet.reply.root()));
    let (tracer, listed) = trace(state, observation, is_complete);
    let allocatable = kubelet.reply.listing().and_then(|listing| listing.offered.clone());
    let inputs = ListInputs {
        shares,
        driver_files: inventory.driver_files.clone(),
        runtime: *runtime,
        plugins: plugins.clone(),
        monitor: settings.monitor,
        force: settings.force,
        observed_at: is_complete.then_some(kubelet.began),
        allocatable: allocatable.unwrap_or_default(),
    };
    let Decided { shares, allocations, lists } =
        state.shares_decided(inputs, tracer, driver_socket.clone());
    let allocations = with_holders(listed, allocations, state);

    let refused = state.read(|boot| boot.refused_claims.clone());
    let findings = [
        observation.findings.clone(),
        device_plugin::conflicts(&lists, plugins, &allocations),
        dra::claim_findings(&shares, &allocations, &refused),
        policy::obstacle_findings(&shares),
        Vec::from_iter(policy::lost_instances(&shares, &allocations)),
        discover::driver_findings(&shares, inventory, *runtime),
        inventory.findings.clone(),
        findings,
        policy::mixed_sizes(&shares),
        observation.sharing_findings.clone(),
        stock::findings(&settings, &shares, plugins, &allocations),
    ];
    let scatter_findings = device_plugin::scatter_findings(&lists);
    Ok(Desired {
        snapshot: Snapshot {
            allocations,
            watches_node,
            ..Snapshot::new(shares, findings.into_iter().flatten())
        },
        agent_findings: why_kept.into_iter().chain(scatter_findings).collect(),
        claims: usable_claims(state, observation),
        settings,
        lists,
        driver_socket,
        needs_driver,
        awaits_nvml,
        is_cleaning: false,
    })
}

/// Returns the empty desired state of `clean`. No agent runs then for the kubelet to unprepare the
/// claims of pods that have gone, so those claims are dropped here.
pub fn decide_nothing(state: &State, settings: Settings, observation: &Observation) -> Desired {
    let (tracer, listed) = trace(state, observation, state.observed(observation));
    let (claims, has_synced_pods) =
        state.read(|boot| (boot.claims.clone(), boot.tracker.has_synced_pods()));
    if settings.force {
        state.claims_abandoned(&claims);
    } else if let Some(listing) = observation.kubelet.reply.listing().filter(|_| has_synced_pods) {
        state.claims_abandoned(&dra::abandoned(&state.allocations(&tracer), &claims, listing));
    }
    let allocations = with_holders(listed, state.allocations(&tracer), state);
    let empty = Snapshot::new(Shares::default(), observation.findings.clone());
    let snapshot = Snapshot { allocations, ..empty };
    let claims = usable_claims(state, observation);
    Desired { settings, snapshot, claims, is_cleaning: true, ..Desired::default() }
}

/// Decides by the last good settings and, if need be, without the new GPUs. Returns `None` if even
/// that exceeds the node's limit.
fn keep_current_shares(
    state: &State,
    inventory: &Inventory,
    served: &Shares,
) -> Option<(Settings, Decision)> {
    let settings = state.last_good_settings()?;
    let decision = count_shares(&settings, inventory).or_else(|_| {
        let mut inventory = inventory.clone();
        for gpus in [&mut inventory.gpus, &mut inventory.vanished] {
            gpus.retain(|gpu| served.shared_gpus.iter().any(|shared| shared.gpu.id == gpu.id));
        }
        count_shares(&settings, &inventory)
    });
    Some((settings, decision.ok()?))
}

/// Returns a tracer for every id that is held or offered, and allocations that have the kubelet's
/// allocatable devices but no holders yet.
fn trace(state: &State, observation: &Observation, is_complete: bool) -> (Tracer, Allocations) {
    let holdings = state.read(|boot| boot.tracker.holdings());
    let listing = observation.kubelet.reply.listing();
    let allocatable = listing.and_then(|listing| listing.offered.as_deref());
    let held = holdings.iter().filter_map(|(holding, _)| holding.device.of_plugin());
    let dev_names = observation.actual.dev_names(&observation.names.link_names);
    let ids = held.chain(allocatable.into_iter().flatten());
    let tracer = Tracer::new(&observation.scan.inventory, dev_names, ids);
    let allocations = listed(&tracer, &observation.kubelet, is_complete);
    (tracer, allocations)
}

fn with_holders(listed: Allocations, held: Allocations, state: &State) -> Allocations {
    let claimed_memory = state
        .read(|boot| dra::claimed_memory(boot.claims.values().chain(boot.refused_claims.values())));
    Allocations { holders: held.holders, monitors: held.monitors, claimed_memory, ..listed }
}

fn usable_claims(state: &State, observation: &Observation) -> Option<Claims> {
    observation.stored_claims.is_ok().then(|| state.read(|boot| boot.claims.clone()))
}
