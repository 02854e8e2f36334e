//! A pass that wants nothing, and then the agent's own traces.

use std::path::Path;

use super::inspect::Inspection;
use super::lock::{self, Lock};
use super::memory::Memory;
use super::parcel::Parcel;
use super::pass::Agent;
use super::survey::{Survey, look, survey};
use super::tell::Signalling;
use super::{Ending, Refusal};
use crate::config::{Settings, Sources};
use crate::host::{self, Host};
use crate::kubelet::ask_kubelet;
use crate::model::{Claims, Code, Finding, Level, Work};
use crate::policy::stalled_finding;
use crate::provision::{Ledger, remove_traces, write_failed};

pub async fn clean(host: &Host, sources: &Sources) -> Result<Ending, Refusal> {
    let lock = Lock::take(host).map_err(Refusal::Failed)?;
    let mut agent = Agent::new(host, Memory::load(host), lock);
    let (settings, survey) = survey_for_nothing(host, sources, &mut agent.memory).await;
    if survey.kubelet.is_stalled() && survey.snapshot.has(Code::WaitingForPods) {
        return Ok(Ending { snapshot: survey.snapshot, work: Work::default() });
    }
    let signalling = if settings.signal_plugins { Signalling::LastChance } else { Signalling::Off };
    let work = agent.carry_out(survey, Vec::new(), signalling).work;

    let Agent { mut snapshot, memory, .. } = agent;
    if let Some(parcel) = Parcel::new(&settings, &snapshot.labels, memory.has_slices.then(Vec::new))
    {
        for finding in parcel.deliver(Claims::new()).await.findings {
            snapshot.add(left_in_cluster(finding, settings.force));
        }
    }
    if !snapshot.has_errors()
        && let Err(error) = vanish(host, &memory.ledger, !snapshot.has(Code::InputLeftBehind))
    {
        snapshot.add(write_failed("the agent's own files", &error));
    }
    Ok(Ending { snapshot, work })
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

fn vanish(host: &Host, ledger: &Ledger, is_complete: bool) -> host::Result<()> {
    let lock = Path::new(lock::FILE);
    Memory::erase(host)?;
    host.remove(lock)?;
    host.remove_folder_if_empty(lock.parent().unwrap_or(lock));
    remove_traces(host, ledger, is_complete)
}

pub async fn preview_clean(host: &Host, sources: &Sources) -> Inspection {
    survey_for_nothing(host, sources, &mut Memory::load(host)).await.1.into()
}

/// Neither a broken config nor an unreadable /sys keeps `clean` from its work.
async fn survey_for_nothing(
    host: &Host,
    sources: &Sources,
    memory: &mut Memory,
) -> (Settings, Survey) {
    let remembered = memory.settings.clone();
    let loaded = sources.load(host);
    let own = loaded.clone().ok();
    // An earlier run's --force is no leave to cost a pod now.
    let force = sources.force.or(own.as_ref().map(|settings| settings.force)).unwrap_or(false);
    let was_labelling = remembered.as_ref().is_some_and(|it| it.node_labels);
    let is_labelling = was_labelling || own.as_ref().is_some_and(|it| it.node_labels);
    let own_root = own.as_ref().and_then(|settings| settings.kubelet_root.clone());
    let settings = if sources.are_given() { own.or(remembered) } else { remembered.or(own) };
    let mut settings =
        Settings { force, node_labels: is_labelling, ..settings.unwrap_or_default() };
    sources.lend_credentials(&mut settings);
    settings.kubelet_root = own_root.or(settings.kubelet_root);

    let inventory = look(host, memory, &[]).unwrap_or_else(|_| memory.recall.last_inventory());
    let kubelet = ask_kubelet(host, settings.kubelet_root.as_deref()).await;
    let mut survey = survey(host, memory, &settings, &inventory, None, kubelet, &mut |_| {});
    if let Err(error) = loaded {
        let message = format!(
            "{error}; `clean` goes on without the configuration's `kubelet_root` and other keys"
        );
        survey.snapshot.add(Code::BadConfig.warning(message, error.fix));
    }
    if survey.kubelet.is_stalled() && !force && !survey.plan.changes.is_empty() {
        survey.plan.changes.clear();
        survey.snapshot.add(stalled_finding(Level::Error));
    }
    (settings, survey)
}
