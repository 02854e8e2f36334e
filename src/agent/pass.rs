//! One pass: survey, apply, tell the plugins, remember.

use std::collections::BTreeSet;

use super::Refusal;
use super::lock::Lock;
use super::memory::Memory;
use super::survey::{Brief, Survey, decide, look};
use super::tell::tell_plugins;
use crate::config::Settings;
use crate::discover::nvml;
use crate::host::Host;
use crate::model::{Change, Finding, Inventory, Snapshot, StockPlugin};
use crate::policy::Decision;
use crate::provision::{self, Ledger, write_failed};

/// The holder of the lock, and of all state between passes.
pub struct Agent {
    pub host: Host,
    pub memory: Memory,
    pub lock: Lock,
    /// So that a ledger which is deleted under a running agent comes back whole.
    pub ledger: Ledger,
    pub snapshot: Snapshot,
}

/// What one pass did.
#[derive(Debug, Default)]
pub struct Passed {
    pub changes: Vec<Change>,
    pub told: BTreeSet<StockPlugin>,
}

/// A look at the host and what the settings make of it, not yet acted on.
pub struct Outlook {
    settings: Settings,
    inventory: Inventory,
    decision: Decision,
    findings: Vec<Finding>,
}

impl Outlook {
    pub fn hangs_on_nvml(&self) -> bool {
        self.decision.hangs_on_nvml
    }
}

impl Agent {
    pub fn new(host: &Host, memory: Memory, lock: Lock) -> Self {
        let folders = lock.made_folders.iter().cloned().collect();
        let ledger = Ledger { folders, ..Ledger::default() };
        Self { host: host.clone(), memory, lock, ledger, snapshot: Snapshot::default() }
    }

    /// After an error nothing may be changed.
    pub fn look(&mut self, settings: &Settings) -> Result<(Outlook, Option<nvml::Probe>), Finding> {
        if !self.lock.is_in_place(&self.host) {
            self.lock = Lock::take(&self.host)?;
        }
        let inventory = look(&self.host, &mut self.memory)?;
        let probe = nvml::probe(&self.host, &inventory, &self.memory.recall);
        let outlook = match decide(settings, &inventory) {
            Ok(decision) => {
                Outlook { settings: settings.clone(), inventory, decision, findings: vec![] }
            }
            Err(refusal) => self.keep_what_stands(inventory, &refusal)?,
        };
        Ok((outlook, probe))
    }

    /// Over the node's limit: go on with the last settings and, if need be, without the new GPUs.
    fn keep_what_stands(
        &self,
        mut inventory: Inventory,
        over: &Refusal,
    ) -> Result<Outlook, Finding> {
        let over = over.finding();
        let settings = self.memory.settings.clone().ok_or_else(|| over.clone())?;
        let decision = decide(&settings, &inventory).or_else(|_| {
            let served = &self.snapshot.shares.allotments;
            for gpus in [&mut inventory.gpus, &mut inventory.vanished] {
                gpus.retain(|gpu| served.iter().any(|it| it.gpu.id == gpu.id));
            }
            decide(&settings, &inventory).map_err(|_| over.clone())
        })?;
        Ok(Outlook { settings, inventory, decision, findings: vec![over.clone()] })
    }

    /// `standing` is a finding of the loop's that holds through this pass.
    pub fn pass(&mut self, outlook: Outlook, standing: Option<&Finding>) -> Passed {
        let Outlook { settings, inventory, decision, mut findings } = outlook;
        findings.extend(standing.cloned());
        let brief = Brief {
            settings: &settings,
            inventory: &inventory,
            decision: Some(decision),
            ledger_copy: &self.ledger,
        };
        let survey = Survey::new(&self.host, &self.memory, brief);
        self.memory.settings = Some(settings.clone());
        self.carry_out(survey, findings, settings.signal_plugins)
    }

    /// Keeps the last shares in the report of a pass that could not even look.
    pub fn stand_still(&mut self, finding: Finding) {
        self.snapshot = Snapshot::new(std::mem::take(&mut self.snapshot.shares), [finding]);
    }

    /// `findings` are those that a later `status` could not make for itself.
    pub fn carry_out(
        &mut self,
        survey: Survey,
        mut findings: Vec<Finding>,
        may_signal: bool,
    ) -> Passed {
        let Self { host, memory, .. } = self;
        let Survey { shares, plugins, stored, known, plan, findings: noticed } = survey;
        memory.on_gke = plugins.on_gke;
        memory.link_names.clone_from(&plan.link_names);

        // Noted beforehand, so that a kill between a write and its signal does not lose the signal.
        let touched: BTreeSet<_> = plan.changes.iter().filter_map(Change::reader).collect();
        if !touched.is_empty() {
            let ahead = Memory { unsettled: &memory.unsettled | &touched, ..memory.clone() };
            // The save below reports a failure.
            ahead.save(host).ok();
        }
        let mut applied = provision::apply(host, &plan, &stored, &known);
        let mut told = tell_plugins(host, memory, (&plan, &applied), plugins, may_signal);

        findings.append(&mut applied.findings);
        findings.append(&mut told.findings);
        memory.findings.clone_from(&findings);
        findings.extend(memory.save(host).err().map(|error| write_failed("memory", &error)));
        if stored.is_ok() {
            self.ledger = applied.ledger;
        }
        self.snapshot = Snapshot::new(shares, noticed.into_iter().chain(findings));
        Passed { changes: applied.made, told: told.plugins }
    }
}
