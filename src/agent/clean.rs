//! A pass that wants nothing, and then the agent's own traces.

use std::path::Path;

use super::lock::{self, Lock};
use super::memory::Memory;
use super::pass::Agent;
use super::survey::{Brief, Inspection, Survey, look};
use super::{Ending, Refusal};
use crate::config::{Settings, Sources};
use crate::host::{self, Host};
use crate::model::{Code, Snapshot, Work};
use crate::provision::{Ledger, remove_traces, write_failed};

pub fn clean(host: &Host, sources: &Sources) -> Result<Ending, Refusal> {
    let lock = Lock::take(host).map_err(Refusal::Failed)?;
    let mut agent = Agent::new(host, Memory::load(host), lock);
    let (settings, survey) = survey(host, sources, &mut agent.memory, &agent.ledger);
    let passed = agent.carry_out(survey, Vec::new(), settings.signal_plugins);

    let Agent { mut snapshot, ledger, .. } = agent;
    if !snapshot.has_errors() {
        let is_complete = snapshot.findings.iter().all(|it| it.code != Code::InputLeftBehind);
        if let Err(error) = vanish(host, &ledger, is_complete) {
            snapshot.add(write_failed("the agent's own files", &error));
        }
    }
    let mut work = Work { told: passed.told, ..Work::default() };
    passed.changes.iter().for_each(|change| work.count(change));
    Ok(Ending { snapshot, work })
}

fn vanish(host: &Host, ledger: &Ledger, is_complete: bool) -> host::Result<()> {
    let lock = Path::new(lock::FILE);
    Memory::erase(host)?;
    host.remove(lock)?;
    host.remove_folder_if_empty(lock.parent().unwrap_or(lock));
    remove_traces(host, ledger, is_complete)
}

pub fn preview_clean(host: &Host, sources: &Sources) -> Inspection {
    let (settings, survey) = survey(host, sources, &mut Memory::load(host), &Ledger::default());
    let snapshot = Snapshot::new(survey.shares, survey.findings);
    Inspection { settings, snapshot, changes: survey.plan.changes }
}

/// Neither a broken config nor an unreadable /sys keeps `clean` from its work.
fn survey(
    host: &Host,
    sources: &Sources,
    memory: &mut Memory,
    ledger: &Ledger,
) -> (Settings, Survey) {
    let remembered = memory.settings.clone();
    let own = || sources.load(host).ok();
    let settings = if sources.are_given() { own().or(remembered) } else { remembered.or_else(own) };
    let settings = settings.unwrap_or_default();
    let inventory = look(host, memory).unwrap_or_default();
    let brief =
        Brief { settings: &settings, inventory: &inventory, decision: None, ledger_copy: ledger };
    let survey = Survey::new(host, memory, brief);
    (settings, survey)
}
