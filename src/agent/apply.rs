//! Step 4 of a reconcile: change the host, reload the stock plugins, and save the state.

use std::collections::BTreeSet;
use std::path::Path;

use super::decide::Desired;
use super::lock_holder::Agent;
use super::observe::Observation;
use super::plan::Plan;
use super::plugin_reload::{Signalling, reload_plugins};
use super::state::KNOWN_FILE;
use crate::device_plugin::{Allocator, DeviceLists, Provisioned};
use crate::model::{Advertise, ChangeSummary, DeviceNode, Output};
use crate::provision::{self, write_failed};
use crate::stock;
use crate::{dra, host};

/// How a reconcile has ended.
#[derive(Debug, Default)]
pub struct Outcome {
    pub work: ChangeSummary,
    /// Whether a signal was deferred, so that another reconcile is needed.
    pub has_deferred: bool,
    /// Whether something waits for a pod to end, or for the kubelet.
    pub is_waiting: bool,
    /// Whether an output, a record or a signal failed.
    pub has_failed: bool,
    /// Whether there is another problem whose end no event announces.
    pub is_degraded: bool,
}

impl Agent {
    pub fn apply(
        &mut self,
        observation: Observation,
        desired: Desired,
        mut plan: Plan,
        signalling: Signalling,
    ) -> Outcome {
        let Self { host, state, lock, .. } = &*self;
        let Observation { plugins, stored_ledger, mut ledger, .. } = observation;
        let Desired { settings, lists, is_cleaning, agent_findings: mut findings, .. } = desired;
        if !is_cleaning {
            state.settings_adopted(&settings);
        }
        if observation.is_foreign_file_new {
            ledger.gke_config.clear();
        }
        // `clean` keeps the file up to date while it waits, and never makes it.
        let saves_known = !is_cleaning || host.exists(KNOWN_FILE);
        let mut new_directories = host.missing_directories(Path::new(KNOWN_FILE));
        new_directories.retain(|directory| saves_known && !host::is_own(directory));
        new_directories.extend(lock.made_directories.clone());
        plan.outputs.ledger.directories.extend(new_directories);

        let outdated = plan.outputs.changes.iter().flat_map(stock::outdated_by);
        let touched = outdated.map(|plugin| plugin.key.into()).collect();
        state.applying(&plan.outputs.names, plugins.on_gke, &touched);
        provision::remove_temp_files(host, &stock::inputs());
        let mut applied = provision::apply(host, &plan.outputs, &stored_ledger, &ledger);
        let signalling = if settings.signal_plugins { signalling } else { Signalling::Off };
        let mut reloaded =
            reload_plugins(host, state.plugin_reloads(), &plan, &applied, plugins, signalling);
        state.applied(applied.ledger.take(), std::mem::take(&mut reloaded.reloads));
        findings.extend(applied.findings.into_iter().chain(reloaded.findings));

        let failed = |what, error: &Option<_>| Some(write_failed(what, error.as_ref()?));
        let claims_failure = state.save_claims().err();
        let known_failure = saves_known.then(|| state.save_known()).and_then(Result::err);
        findings.extend(failed("claims", &claims_failure));
        findings.extend(failed("last good settings", &known_failure));
        let boot_failure = state.save_boot_state(&findings).err();
        findings.extend(failed("boot state", &boot_failure));

        self.snapshot = plan.report(desired.snapshot);
        findings.into_iter().for_each(|finding| self.snapshot.add(finding));
        let has_specs =
            [Output::CdiSpec, Output::ClaimsSpec].iter().all(|spec| !applied.failed.contains(spec));
        self.cdi_gpus = if has_specs { plan.outputs.cdi_gpus.clone() } else { BTreeSet::new() };
        self.claims_failure = claims_failure.as_ref().map(ToString::to_string);
        (self.inventory, self.last_reply) = (observation.scan.inventory, observation.kubelet.reply);
        self.state.provisioned(self.provisioned(&lists));

        let awaits_kubelet = !is_cleaning
            && (!self.snapshot.allocations.is_complete || self.state.lists().awaits_kubelet());
        Outcome {
            work: ChangeSummary::of(&applied.made, reloaded.plugins),
            has_deferred: reloaded.has_deferred,
            is_waiting: plan.outputs.is_waiting || reloaded.is_waiting || awaits_kubelet,
            has_failed: stored_ledger.is_err()
                || desired.claims.is_none()
                || plan.outputs.is_blocked
                || applied.is_ledger_unsaved
                || !applied.failed.is_empty()
                || reloaded.has_failed
                || claims_failure.or(known_failure).or(boot_failure).is_some(),
            is_degraded: observation.is_degraded
                || lists.resources.values().any(|resource| resource.is_contested),
        }
    }

    /// Saves the claims and updates their CDI spec, with no look at the rest of the host. Returns
    /// `None` if that is not enough or has failed, which a reconcile must then mend or report.
    pub fn apply_claims(&self) -> Option<ChangeSummary> {
        let claims = self.state.read(|boot| boot.claims.clone());
        let needs = dra::needs(Some(&claims), &self.inventory, None);
        if self.claims_failure.is_some()
            || self.cdi_gpus.is_empty()
            || !needs.gpus.is_subset(&self.cdi_gpus)
        {
            return None;
        }
        self.state.save_claims_and_copy().then_some(())?;
        let change = provision::update_claims_spec(&self.host, &needs.cdi_devices?).ok()?;
        Some(ChangeSummary::of(change.as_ref().as_slice(), BTreeSet::new()))
    }

    fn provisioned(&self, lists: &DeviceLists) -> Provisioned {
        let builtin = lists.monitored().filter(|shared| shared.advertise == Advertise::Builtin);
        let missing_nodes = builtin.filter_map(|shared| {
            let nodes = lists.driver_files.of(&shared.gpu).nodes.iter();
            let missing =
                nodes.filter_map(DeviceNode::open_node).find(|path| !self.host.exists(path));
            Some((shared.gpu.id, missing?))
        });
        let has_cdi_spec = !self.cdi_gpus.is_empty();
        Provisioned { has_cdi_spec, missing_nodes: missing_nodes.collect() }
    }
}
