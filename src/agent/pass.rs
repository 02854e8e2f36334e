//! One pass: survey, apply, tell the plugins, remember.

use std::collections::BTreeSet;

use super::Refusal;
use super::lock::Lock;
use super::memory::Memory;
use super::survey::{Survey, decide, look, survey};
use super::tell::{Signalling, tell_plugins};
use crate::config::Settings;
use crate::discover::nvml;
use crate::host::Host;
use crate::kubelet::ask_kubelet;
use crate::model::{
    Advertise, Change, Code, Finding, GpuId, Incident, Inventory, KubeletReply, Level, Offer,
    Output, Snapshot, Work,
};
use crate::policy::{Decision, stalled_finding};
use crate::provision::{self, claims, write_failed};

/// The holder of the lock, and of all state between passes.
pub struct Agent {
    pub host: Host,
    pub memory: Memory,
    lock: Lock,
    /// As of the last pass.
    pub snapshot: Snapshot,
    kubelet: KubeletReply,
    /// Those that the CDI specs really give out.
    pub cdi_gpus: BTreeSet<GpuId>,
}

#[derive(Debug, Default)]
pub struct Passed {
    pub work: Work,
    /// Whether a signal was put off, and so another pass is needed.
    pub has_deferred: bool,
}

/// A look at the host and what the settings make of it, not yet acted on.
pub struct Outlook {
    settings: Settings,
    inventory: Inventory,
    decision: Decision,
    /// Those that a later `status` could not make for itself.
    pub findings: Vec<Finding>,
}

impl Outlook {
    pub fn has(&self, mode: Advertise) -> bool {
        self.decision.shares.allotments.iter().any(|allotment| allotment.advertise == mode)
    }

    pub fn hangs_on_nvml(&self) -> bool {
        self.decision.hangs_on_nvml
    }
}

impl Agent {
    pub fn new(host: &Host, memory: Memory, lock: Lock) -> Self {
        let (snapshot, kubelet) = (Snapshot::default(), KubeletReply::Absent);
        Self { host: host.clone(), memory, lock, snapshot, kubelet, cdi_gpus: BTreeSet::new() }
    }

    /// After an error nothing may be changed.
    pub fn look(&mut self, incidents: &[Incident]) -> Result<Inventory, Finding> {
        if !self.lock.is_in_place(&self.host) {
            self.lock = Lock::take(&self.host)?;
        }
        look(&self.host, &mut self.memory, incidents)
    }

    pub fn outlook(
        &self,
        settings: &Settings,
        inventory: Inventory,
    ) -> Result<(Outlook, Option<nvml::Probe>), Finding> {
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

    /// `announce` hands an offer to the kubelet.
    pub async fn pass(
        &mut self,
        outlook: Outlook,
        signalling: Signalling,
        mut announce: impl FnMut(Offer),
    ) -> Passed {
        let Outlook { mut settings, inventory, mut decision, mut findings } = outlook;
        let kubelet = ask_kubelet(&self.host, settings.kubelet_root.as_deref()).await;
        if kubelet.is_stalled()
            && !settings.force
            && let Some(last) = self.memory.settings.clone()
            && let Ok(as_before) = decide(&last, &inventory)
            && !decision.shares.keeps_ids_of(&as_before.shares)
        {
            (settings, decision) = (Settings { force: false, ..last }, as_before);
            findings.push(stalled_finding(Level::Warning));
        }
        // The kubelet need not wait for the disk, unless the last pass showed that this may fail.
        let Self { host, memory, snapshot, .. } = self;
        let ahead = &mut |offer: &Offer| {
            if !snapshot.has(Code::WriteFailed) {
                announce(offer.clone());
            }
        };
        let mut survey =
            survey(host, memory, &settings, &inventory, Some(decision), kubelet, ahead);
        let signalling = if settings.signal_plugins { signalling } else { Signalling::Off };
        self.memory.settings = Some(settings);

        let mut offer = std::mem::take(&mut survey.offer);
        let passed = self.carry_out(survey, findings, signalling);
        if self.snapshot.has(Code::WriteFailed) {
            offer.withhold_unless(|twin| self.host.exists(twin));
        }
        announce(Offer { is_provisioned: true, has_cdi_spec: !self.cdi_gpus.is_empty(), ..offer });
        passed
    }

    /// Keeps the last shares in the report of a pass that could not even look.
    pub fn stand_still(&mut self, finding: Finding) {
        self.snapshot.findings = vec![finding];
        self.cdi_gpus.clear();
    }

    /// Whether the kubelet now says something else than it did in the last pass.
    pub async fn has_kubelet_news(&self, settings: &Settings) -> bool {
        ask_kubelet(&self.host, settings.kubelet_root.as_deref()).await != self.kubelet
    }

    /// `findings` are those that a later `status` could not make for itself.
    pub fn carry_out(
        &mut self,
        survey: Survey,
        mut findings: Vec<Finding>,
        signalling: Signalling,
    ) -> Passed {
        let Self { host, memory, lock, .. } = self;
        let Survey { mut snapshot, plugins, kubelet, stored, known, mut plan, claims, .. } = survey;
        plan.ledger.folders.extend(lock.made_folders.iter().cloned());
        memory.on_gke = plugins.on_gke;
        memory.names.clone_from(&plan.names);

        // Noted beforehand, so that a kill between a write and its signal does not lose the signal.
        let touched: BTreeSet<_> = plan.changes.iter().filter_map(Change::reader).collect();
        if !touched.is_empty() {
            let ahead = Memory { unsettled: &memory.unsettled | &touched, ..memory.clone() };
            // The save below reports a failure.
            ahead.save(host).ok();
        }
        let mut applied = provision::apply(host, &plan, &stored, &known);
        let mut told = tell_plugins(host, memory, (&plan, &applied), plugins, signalling);

        if let Some(claims) = claims {
            if !claims.is_empty() && !host.exists(claims::FILE) {
                findings.extend(
                    claims::save(host, &claims).err().map(|it| write_failed("claims", &it)),
                );
            }
            memory.claims = claims;
        }
        findings.append(&mut applied.findings);
        findings.append(&mut told.findings);
        memory.findings.clone_from(&findings);
        if let Some(ledger) = applied.ledger {
            memory.ledger = ledger;
        }
        findings.extend(memory.save(host).err().map(|error| write_failed("memory", &error)));
        findings.into_iter().for_each(|finding| snapshot.add(finding));
        let has_specs =
            [Output::CdiSpec, Output::ClaimsSpec].iter().all(|it| !applied.failed.contains(it));
        self.cdi_gpus = if has_specs { plan.cdi_gpus } else { BTreeSet::new() };
        (self.snapshot, self.kubelet) = (snapshot, kubelet);
        Passed { work: Work::of(&applied.made, told.plugins), has_deferred: told.has_deferred }
    }
}
