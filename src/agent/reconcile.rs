//! One reconcile of the event loop.
//!
//! `--dry-run` takes the same steps up to the plan, and `clean` takes them wanting nothing.

use super::apply::Outcome;
use super::decide::{Desired, decide};
use super::event_loop::EventLoop;
use super::observe::{Observation, log_parser, observe, scan, unread_log};
use super::plan::plan;
use super::plugin_reload::Signalling;
use crate::discover::nvml;
use crate::model::{Advertise, Finding, KubeletReply};

impl EventLoop<'_> {
    /// After an error nothing has been changed.
    pub(super) async fn reconcile(&mut self) -> Result<Outcome, Finding> {
        self.agent.keep_lock()?;
        let (state, settings) = (self.agent.state.clone(), self.configuration.settings.clone());

        // 1. Observe.
        let observation = self.observe().await?;
        let is_kubelet_late = matches!(observation.kubelet.reply, KubeletReply::Late { .. });

        // 2. Decide.
        self.api_sync.record_results(&state);
        let served = Some(&self.agent.snapshot.shares);
        let mut desired = decide(&state, &settings, &observation, served)
            .map_err(|refusal| refusal.finding().clone())?;
        self.begin_serving(&desired);
        desired.agent_findings.extend(self.own_findings(&desired));

        // 3. Plan.
        let plan = plan(&observation, &desired);

        // 4. Apply.
        let (settings, awaits_nvml) = (desired.settings.clone(), desired.awaits_nvml);
        let signalling = if self.is_daemon() { Signalling::Damped } else { Signalling::AtOnce };
        let usage = std::mem::take(&mut self.agent.snapshot.usage);
        self.plugins.clone_from(&observation.plugins);
        let has_taint = observation.scan.inventory.node.as_ref().is_some_and(|node| node.has_taint);
        let mut outcome = self.agent.apply(observation, desired, plan, signalling);
        self.agent.snapshot.set_usage(usage);
        self.usage.follow(&self.agent.snapshot.shares, self.is_daemon());

        // 5. Publish.
        self.publish_to_cluster(&settings, has_taint && !awaits_nvml && !is_kubelet_late);
        // No event reports that the kubelet has taken the shares.
        outcome.is_waiting |= has_taint;
        self.publish_locally(&outcome, awaits_nvml || is_kubelet_late);
        Ok(outcome)
    }

    async fn observe(&mut self) -> Result<Observation, Finding> {
        let (host, state) = (self.agent.host.clone(), self.agent.state.clone());
        let settings = &self.configuration.settings;
        let mut scan = match self.first_scan.take() {
            Some(scan) => scan,
            None => {
                scan(&host, &state, settings, &self.watcher.faults(&host, log_parser(settings)))?
            }
        };
        let is_watched = settings.watches_node() || scan.inventory.node.is_some();
        self.node.observe(is_watched.then(|| self.api_sync.client()), self.is_daemon()).await;
        scan.inventory.node = self.node.report.node.clone().or(scan.inventory.node);
        let probe = nvml::probe(&host, &scan.inventory, &scan.cache);
        scan.inventory.awaits_nvml.extend(probe.iter().flat_map(|probe| &probe.unasked));
        self.nvml.consider(probe);
        let runtime = self.runtime.observe(&host, settings).await;
        let kubelet = self.kubelet.observe(settings, self.is_daemon()).await;
        Ok(observe(&host, &state, scan, kubelet, runtime, &mut self.trees))
    }

    /// The kubelet's first device list does not wait for the plan. Only the daemon offers devices
    /// to the kubelet and the scheduler.
    fn begin_serving(&mut self, desired: &Desired) {
        if !self.is_daemon() {
            return;
        }
        if !desired.lists.resources.is_empty() || desired.driver_socket.is_some() {
            self.servers.start(&self.agent, self.api_sync.clients());
        }
        if desired.snapshot.shares.has(Advertise::Dra) {
            self.agent.state.slices_wanted();
        }
    }

    /// Returns the findings about the event loop's own parts.
    fn own_findings(&self, desired: &Desired) -> Vec<Finding> {
        let has_gpus = !desired.snapshot.shares.shared_gpus.is_empty();
        let unread_log = self.watcher.kernel_log_failure().filter(|_| has_gpus).map(unread_log);
        let findings = self.configuration.finding.iter().chain(&self.listener_findings);
        let findings = findings.chain(&unread_log).chain(&self.api_sync.result.findings);
        findings
            .cloned()
            .chain(self.node.report.finding())
            .chain(self.servers.findings(desired.needs_driver))
            .collect()
    }
}
