//! A reconcile without `apply`, for read-only commands. It takes no lock and writes nothing.

use super::Refusal;
use super::api_sync::{self, SyncResult};
use super::decide::decide;
use super::lock::Lock;
use super::node_watch::NodeReport;
use super::observe::{Observation, log_parser, observe, scan, unread_log};
use super::plan::plan;
use super::runtime_query::RuntimeQuery;
use super::state::State;
use super::usage::Meter;
use crate::cluster::Client;
use crate::config::{ConfigError, Settings, Sources};
use crate::discover::nvml;
use crate::doctor::{compare_advertised, not_applied};
use crate::host::{Host, TreeCache};
use crate::model::text::listed;
use crate::model::{Advertise, Change, Code, Finding, Level, Snapshot};
use crate::policy::{agent_needed, rules_not_judged};
use crate::provision::Plan;
use crate::watch::KernelLog;
use crate::{dra, kubelet};

#[derive(Debug)]
pub struct Inspection {
    pub snapshot: Snapshot,
    /// The changes that a reconcile would make now.
    pub changes: Vec<Change>,
}

/// The results of the first three steps of a reconcile, and the settings that they used.
pub(super) struct DryRun {
    pub settings: Settings,
    pub observation: Observation,
    pub snapshot: Snapshot,
    pub plan: Plan,
}

/// Returns what a new reconcile with these settings would find and do.
pub async fn preview(host: &Host, sources: &Sources) -> Result<Inspection, Refusal> {
    let DryRun { settings, observation, mut snapshot, plan } =
        dry_run(host, sources, &State::load(host), None).await?;
    if let Some(finding) = rules_not_judged(&settings, observation.scan.inventory.node.as_ref()) {
        snapshot.add(finding);
    }
    Ok(Inspection { snapshot, changes: plan.changes })
}

/// Returns the node as a running agent sees it, unless other settings are given.
pub async fn status(host: &Host, sources: &Sources) -> Result<Snapshot, Refusal> {
    let state = State::load(host);
    let DryRun { observation, mut snapshot, plan, .. } = as_served(host, sources, &state).await?;
    Meter::new(&state, false).add_usage(host, &state, &mut snapshot).await;
    if !plan.changes.is_empty() {
        snapshot.add(not_applied(Level::Info, &listed(plan.outdated())));
    }
    compare_advertised(&mut snapshot, &observation.plugins, Level::Warning);
    Ok(snapshot)
}

/// Reads the node's usage for `top`.
pub struct UsageReader {
    meter: Meter,
    /// Without a running agent, only this remembers NVML's answers from one reading to the next.
    state: State,
}

impl UsageReader {
    pub fn new(host: &Host, is_continuous: bool) -> Self {
        let state = State::load(host);
        Self { meter: Meter::new(&state, is_continuous), state }
    }

    pub async fn read(&mut self, host: &Host, sources: &Sources) -> Result<Snapshot, Refusal> {
        if self.state.is_outdated() {
            self.state = State::load(host);
        }
        let last = self.state.read(|boot| boot.settings.clone());
        let mut snapshot = dry_run(host, sources, &self.state, last).await?.snapshot;
        self.meter.add_usage(host, &self.state, &mut snapshot).await;
        Ok(snapshot)
    }
}

/// Uses the settings of the `last` reconcile, unless others are given.
async fn dry_run(
    host: &Host,
    sources: &Sources,
    state: &State,
    last: Option<Settings>,
) -> Result<DryRun, Refusal> {
    let own = sources.load(host);
    // Whichever settings are used, either of them may say where the kubelet is.
    let kubelet_root = own.iter().chain(&last).find_map(|settings| settings.kubelet_root.clone());
    let (mut settings, last_findings) = match last {
        Some(settings) if !sources.are_given() => {
            let mut findings = state.read(|boot| boot.findings.clone());
            if Lock::is_taken(host) == Some(false) {
                findings.extend(unused_configuration(own, &settings));
            }
            (settings, findings)
        }
        _ => (own?, Vec::new()),
    };
    sources.apply_kubeconfigs(&mut settings);
    let (faults, log_failure) = match KernelLog::open(host, log_parser(&settings)) {
        Ok(log) => (log.map(|mut log| log.faults()).unwrap_or_default(), None),
        // A running agent keeps the faults up to date, and reports a failure of its own.
        Err(error) => {
            (Vec::new(), (Lock::is_taken(host) == Some(false)).then(|| unread_log(&error)))
        }
    };
    let mut gpus = scan(host, state, &settings, &faults).map_err(Refusal::Failed)?;
    let probe = nvml::probe(host, &gpus.inventory, &gpus.cache);
    if let Some(probe) = probe.filter(|probe| probe.is_first() && !probe.may_make_nodes) {
        state.scanned(&gpus);
        state.nvml_answered(probe.run().await);
        gpus = scan(host, state, &settings, &[]).map_err(Refusal::Failed)?;
    }
    // A running agent keeps the last known Node up to date.
    let mut node = NodeReport::default();
    let is_due = match gpus.inventory.node {
        Some(_) => Lock::is_taken(host) == Some(false),
        None => settings.watches_node(),
    };
    if is_due {
        node = NodeReport::read(&Client::new(api_sync::access(&settings))).await;
        gpus.inventory.node = node.node.take().or(gpus.inventory.node);
    }
    let kubelet = kubelet::observe(host, kubelet_root.as_deref(), &settings.node()).await;
    let runtime = RuntimeQuery::new().observe(host, &settings).await;
    let observation = observe(host, state, gpus, kubelet, runtime, &mut TreeCache::default());
    let desired = decide(state, &settings, &observation, None)?;
    let plan = plan(&observation, &desired);
    let mut snapshot = plan.report(desired.snapshot);
    let log_failure = log_failure.filter(|_| !snapshot.shares.shared_gpus.is_empty());
    last_findings
        .into_iter()
        .chain(log_failure)
        .chain(node.finding())
        .for_each(|finding| snapshot.add(finding));
    Ok(DryRun { settings, observation, snapshot, plan: plan.outputs })
}

/// Reports an edit of the configuration that no running agent is there to apply.
fn unused_configuration(loaded: Result<Settings, ConfigError>, last: &Settings) -> Option<Finding> {
    let configured = match loaded {
        Ok(configured) => configured,
        Err(error) => return Some(Finding { level: Level::Warning, ..error.finding() }),
    };
    let is_like = |other: &Settings| {
        (configured.sizing.count, configured.advertise, configured.enforce, &configured.rules)
            == (other.sizing.count, other.advertise, other.enforce, &other.rules)
    };
    (!is_like(last) && !is_like(&Settings::default())).then(|| {
        Code::NotApplied.info(
            "this goes by the last reconcile, whose settings differ from the configuration",
            "run `gpushare-agent --once` to apply the configuration; --dry-run shows the changes",
        )
    })
}

/// Runs a dry run with the last reconcile's settings. It adds whether an agent runs to serve
/// `builtin` and `dra`, and which slices the API server holds.
pub(super) async fn as_served(
    host: &Host,
    sources: &Sources,
    state: &State,
) -> Result<DryRun, Refusal> {
    let mut run = dry_run(host, sources, state, state.read(|boot| boot.settings.clone())).await?;
    let DryRun { settings, snapshot, .. } = &mut run;
    let mut result = SyncResult::default();
    if snapshot.shares.present_in(Advertise::Dra).next().is_some() {
        let client = Client::new(api_sync::access(settings));
        let stored = client.call(|server| async move { dra::stored_slices(&server).await }).await;
        // The agent's own finding says more than the failure of a reader without its credentials.
        if stored.is_ok() || !snapshot.has(Code::SlicesNotPublished) {
            result.record_slices(stored.as_ref(), &client.access().node);
        }
    }
    snapshot.allocations.published = result.published;
    let absence =
        agent_needed(settings, &snapshot.shares).filter(|_| Lock::is_taken(host) == Some(false));
    let as_warning = |finding| Finding { level: Level::Warning, ..finding };
    let findings = result.findings.into_iter().map(as_warning).chain(absence);
    findings.for_each(|finding| snapshot.add(finding));
    Ok(run)
}
