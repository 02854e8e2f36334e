//! Runs a reconcile that wants nothing, and then removes the agent's own files.

use std::path::Path;

use super::api_sync::{self, DesiredObjects};
use super::decide::{Desired, decide_nothing};
use super::lock::{self, Lock};
use super::lock_holder::Agent;
use super::observe::{Observation, Scan, observe, scan};
use super::plan::plan;
use super::plugin_reload::Signalling;
use super::read_only_commands::Inspection;
use super::state::State;
use super::usage::remove_limits;
use super::{CommandResult, Refusal};
use crate::cluster::Client;
use crate::config::{Settings, Sources};
use crate::dra::Claims;
use crate::host::{self, Host, TreeCache};
use crate::model::{Code, Finding, Level, Runtime};
use crate::provision::{remove_ledger_and_directories, write_failed};
use crate::{discover, kubelet, stock};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Scope {
    /// The chart's Job cleans up the API server, for dead nodes too.
    Host,
    HostAndCluster,
}

pub async fn clean(host: &Host, sources: &Sources) -> Result<CommandResult, Refusal> {
    let lock = Lock::take(host).map_err(|refusal| Refusal::Failed(refusal.finding))?;
    Ok(clean_with(lock, host, sources, Scope::HostAndCluster).await)
}

pub async fn clean_with(lock: Lock, host: &Host, sources: &Sources, scope: Scope) -> CommandResult {
    let mut agent = Agent::new(host, State::load(host), lock);
    let (observation, desired) = want_nothing(host, sources, &agent.state).await;
    let plan = plan(&observation, &desired);
    let leaves_an_input = plan.inputs.values().any(|input| input.is_left_behind);
    let settings = desired.settings.clone();
    let mut outcome = agent.apply(observation, desired, plan, Signalling::LastChance);
    let mut is_done = !outcome.is_waiting && !outcome.has_failed;

    let Agent { mut snapshot, state, .. } = agent;
    for finding in remove_limits(host, &state, &mut outcome.work).await {
        is_done &= settings.force;
        snapshot.add(if settings.force {
            Finding { level: Level::Warning, ..finding }
        } else {
            finding
        });
    }
    let slices = state.read(|boot| boot.has_slices).then(Vec::new);
    let objects = DesiredObjects::new(&settings, &state, &snapshot.labels, slices, false);
    if let Some(objects) = objects.filter(|_| scope == Scope::HostAndCluster) {
        let result = objects.sync(Client::new(api_sync::access(&settings)), Claims::new()).await;
        is_done &= !result.has_failed || settings.force;
        for finding in result.findings {
            snapshot.add(left_in_cluster(finding, settings.force));
        }
    }
    if is_done && let Err(error) = remove_own_files(host, &state, !leaves_an_input) {
        snapshot.add(write_failed("the agent's own files", &error));
    }
    CommandResult { snapshot, work: outcome.work }
}

/// A node may have lost its cluster for good, so `--force` finishes without it.
fn left_in_cluster(finding: Finding, force: bool) -> Finding {
    if force {
        let fix = "take this Node's gpushare.io labels and ResourceSlices, if any, out by kubectl";
        return Finding { level: Level::Warning, fix: fix.into(), ..finding };
    }
    let fix =
        format!("{}; then run `clean` again, or leave them with `clean --force`", finding.fix);
    Finding { level: Level::Error, fix, ..finding }
}

fn remove_own_files(host: &Host, state: &State, is_complete: bool) -> host::Result<()> {
    let lock = Path::new(lock::FILE);
    state.erase()?;
    host.remove(Path::new(lock::WAITERS_FILE))?;
    host.remove(lock)?;
    host.remove_directory_if_empty(lock.parent().unwrap_or(lock));
    remove_ledger_and_directories(
        host,
        &state.read(|boot| boot.ledger.clone()),
        &stock::inputs(),
        is_complete,
    )
}

pub async fn preview_clean(host: &Host, sources: &Sources) -> Inspection {
    let (observation, desired) = want_nothing(host, sources, &State::load(host)).await;
    let plan = plan(&observation, &desired);
    Inspection { snapshot: plan.report(desired.snapshot), changes: plan.outputs.changes }
}

/// Observes and decides. Neither a broken config nor an unreadable /sys stops `clean`.
async fn want_nothing(host: &Host, sources: &Sources, state: &State) -> (Observation, Desired) {
    let last_good = state.last_good_settings();
    let loaded = sources.load(host);
    // A bad configuration is reported below.
    let own = loaded.clone().ok();
    // An earlier run's --force does not permit taking a device from a pod now.
    let force = sources.force.or(own.as_ref().map(|settings| settings.force)).unwrap_or(false);
    let was_labelling = last_good.as_ref().is_some_and(|settings| settings.node_labels);
    let node_labels = was_labelling || own.as_ref().is_some_and(|settings| settings.node_labels);
    let own_root = own.as_ref().and_then(|settings| settings.kubelet_root.clone());
    let settings = if sources.are_given() { own.or(last_good) } else { last_good.or(own) };
    let mut settings = Settings { force, node_labels, ..settings.unwrap_or_default() };
    sources.apply_kubeconfigs(&mut settings);
    settings.kubelet_root = own_root.or(settings.kubelet_root);

    let scan = scan(host, state, &settings, &[]).unwrap_or_else(|_| {
        let cache = state.read(|boot| boot.cache.clone());
        Scan { inventory: discover::last_inventory(host, &cache), cache }
    });
    let kubelet = kubelet::observe(host, settings.kubelet_root.as_deref(), &settings.node()).await;
    let observation =
        observe(host, state, scan, kubelet, Runtime::default(), &mut TreeCache::default());
    let mut desired = decide_nothing(state, settings, &observation);
    if let Err(error) = loaded {
        let message = format!(
            "{error}; `clean` goes on without the configuration's `kubelet_root` and other keys"
        );
        desired.snapshot.add(Code::BadConfig.warning(message, error.fix));
    }
    (observation, desired)
}
