//! Planning `gpu_config.json`.
//!
//! An old plugin multiplies its count by the /dev/nvidiaN symlinks, so the two ways of sharing
//! never mix.

use super::FILE;
use super::edit::{self, Outcome};
use super::json::Sharing;
use crate::model::{Advertise, Code, Finding, Replicas, SharedGpu, Shares, Vendor};
use crate::stock::InputPlanner;
use crate::stock::replicas::Counts;

/// What a change that waits for a pod leaves in the file.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Kept {
    Shared,
    Unshared,
}

pub fn plan(planner: &mut InputPlanner) {
    let ledger = &mut planner.outputs.plan.ledger;
    let had_edits = !ledger.gke_config.is_empty();
    if planner.context.is_foreign_file_new {
        ledger.gke_config.clear();
    }
    let (mut after, mut kept) = (planner.file().cloned(), None);
    if let Some(outcome) = decide(planner, had_edits, &mut kept) {
        after = outcome.entry();
        planner.outputs.change(planner.output(), FILE, planner.file(), after.clone());
        planner.outputs.plan.ledger.gke_config = Vec::from_iter(outcome.edit);
        planner.outputs.report(outcome.finding);
    }
    let sharing = edit::meaning(after.as_ref());
    planner.fingerprint(&sharing);
    planner.will_offer(|_| sharing.replicas());
    if sharing.is_set() && planner.outputs.plan.ledger.gke_config.is_empty() {
        planner.outputs.report(foreign_sharing(planner, &sharing));
    }
    withhold_links(planner, kept);
}

/// Decides what the file should hold. `None` leaves the file and its ledger record as they are.
fn decide(planner: &mut InputPlanner, had_edits: bool, kept: &mut Option<Kept>) -> Option<Outcome> {
    let count = match replicas(planner) {
        _ if !planner.outputs.has_usable_ledger => return None,
        Replicas::Each(count) => Some(count),
        Replicas::Unwanted if had_edits => None,
        Replicas::Unwanted | Replicas::Undecided => return None,
    };
    planner.is_readable().then_some(())?;
    let (existing, force) = (planner.file(), planner.outputs.request.force);
    let edits = planner.outputs.plan.ledger.gke_config.clone();
    let outcome_for = |count| edit::wanted(existing, &edits, count, force);
    let outcome = outcome_for(count).map_err(|finding| planner.outputs.block(finding)).ok()?;

    let wanted = edit::meaning(outcome.entry().as_ref()).replicas();
    let current = edit::meaning(existing).replicas();
    let counts = Counts { wanted, current, was_lost: had_edits };
    let settled = planner.settle(planner.output(), &planner.holders(), counts);
    if !settled.is_waiting {
        return Some(outcome);
    }
    *kept = Some(if settled.replication.is_some() { Kept::Shared } else { Kept::Unshared });
    // If the file cannot take the interim count, it stays as it is.
    (settled.replication != current).then(|| outcome_for(settled.replication).ok()).flatten()
}

fn replicas(planner: &mut InputPlanner) -> Replicas {
    let shares = planner.outputs.request.shares;
    let (replicas, whose, fix) = match shares.replicas_of(Vendor::Nvidia) {
        _ if !planner.context.plugins.on_gke => return Replicas::Unwanted,
        Replicas::Each(2..) if wants_links(shares) => {
            (Replicas::Unwanted, "another GPU's", "give all NVIDIA GPUs the same `advertise`")
        }
        Replicas::Each(2..) if planner.outputs.has_foreign_links() => {
            let fix = "stop what makes the symlinks, and take them over with `--adopt-links \
                       --advertise links --shares N`, N being the names that a GPU has";
            (Replicas::Undecided, "someone else's", fix)
        }
        replicas => return replicas,
    };
    let message = format!(
        "{FILE} gets no new count while {whose} /dev/nvidiaN symlinks exist: an old plugin \
         multiplies any count in it by them"
    );
    planner.outputs.report([Code::GkeLinksConflict.warning(message, fix)]);
    replicas
}

pub fn wants_links(shares: &Shares) -> bool {
    let has_links = |shared: &SharedGpu| shared.advertise == Advertise::Links && shared.count > 1;
    shares.linkable().any(has_links)
}

fn foreign_sharing(planner: &InputPlanner, sharing: &Sharing) -> Option<Finding> {
    let (request, sharing) = (planner.outputs.request, sharing.describe());
    if request.cleaning {
        return Some(Code::GkeConfigForeign.warning(
            format!(
                "{FILE} is left with sharing ({sharing}) that, by the ledger, is not the agent's"
            ),
            "if it is not GKE's own, take GPUSharingConfig out by hand and restart the plugin",
        ));
    }
    let is_multiplied = planner.context.plugins.on_gke && wants_links(request.shares);
    let message =
        format!("an old plugin multiplies the symlinks by the sharing in {FILE} ({sharing})");
    let fix = "turn that sharing off, or use `--advertise stock`";
    is_multiplied.then(|| Code::GkeLinksConflict.warning(message, fix))
}

/// While the file waits for a pod, the node keeps its current way of sharing.
fn withhold_links(planner: &mut InputPlanner, kept: Option<Kept>) {
    let gpus = planner.outputs.request.shares.linkable();
    let is_unlinked = |shared: &&SharedGpu| match kept {
        Some(Kept::Shared) => true,
        Some(Kept::Unshared) if planner.outputs.has_own_links() => false,
        _ => planner.context.plugins.on_gke && shared.advertise != Advertise::Links,
    };
    let unlinked: Vec<_> = gpus.filter(is_unlinked).collect();
    planner.outputs.unlinked_gpus.extend(unlinked.iter().map(|shared| shared.gpu.id));
    if unlinked.iter().any(|shared| shared.count > 1 && shared.advertise == Advertise::Stock) {
        planner.outputs.plan.findings.push(Code::GkeNoLinks.info(
            "on GKE, `stock` makes no /dev/nvidiaN symlinks: they would multiply the count on an \
             old plugin and keep a new one restarting",
            "nothing to do; `--advertise links` makes them for a plugin from before April 2025",
        ));
    }
}
