//! One turn of the loop: a pass, and telling everybody of it.

use std::time::Duration;

use tokio::time::Instant;
use tracing::{debug, info};

use super::{Loop, Until};
use crate::agent::interests::interests;
use crate::agent::parcel::{self, Parcel};
use crate::agent::pass::{Agent, Outlook, Passed};
use crate::agent::systemd;
use crate::agent::tell::Signalling;
use crate::model::text::listed;
use crate::model::{Advertise, Code, Finding, Inventory, Level, SkipReason, Snapshot, Work};
use crate::{dra, policy, report};

const DEFERRED_SIGNAL_POLL: Duration = Duration::from_millis(500);

impl Loop<'_> {
    /// Looks at the host, unless that has just been `seen`.
    pub(super) async fn turn(&mut self, seen: Option<Inventory>) {
        self.watcher.aim(|| interests(&self.agent.host, self.sources));
        if self.reload_at.take_if(|at| *at <= Instant::now()).is_some() {
            self.reload();
        }
        let stays = self.until == Until::Stopped;
        let deaf = self.publisher.listen_on(self.settings.metrics_listen.filter(|_| stays)).err();
        let mut unheard = None;
        let inventory = seen.map(Ok).unwrap_or_else(|| {
            let incidents;
            (incidents, unheard) = self.watcher.incidents(&self.agent.host);
            self.agent.look(&incidents)
        });
        let passed = match inventory.and_then(|it| self.agent.outlook(&self.settings, it)) {
            Ok((mut outlook, probe)) => {
                let is_first = probe.as_ref().is_some_and(|probe| probe.is_first);
                self.nvml.consider(probe);
                // A count that is about to be corrected would restart the plugin for nothing.
                if is_first && outlook.hangs_on_nvml() {
                    return;
                }
                outlook.findings.extend(self.bad_reload.clone().into_iter().chain(deaf));
                outlook.findings.extend(unheard.filter(|_| stays && (outlook.has(Advertise::Builtin) || outlook.has(Advertise::Dra))).map(|error| {
                    let fix = "give the agent /dev/kmsg and CAP_SYSLOG; with the chart, `privileged`";
                    Code::ReadFailed.info(format!("{error}; a GPU's faults go unnoticed"), fix)
                }));
                self.pass(outlook).await
            }
            Err(finding) => {
                self.nvml.consider(None);
                self.agent.stand_still(finding);
                Passed::default()
            }
        };
        self.desk.answer(&self.agent);
        self.report(&passed.work);
        self.signal_at = passed.has_deferred.then(|| Instant::now() + DEFERRED_SIGNAL_POLL);
        match is_troubled(&self.agent.snapshot) {
            true if self.retry.is_due() => self.retry.grow(),
            true => {}
            false => self.retry.reset(),
        }
    }

    /// A command that will not stay offers the kubelet and the scheduler nothing.
    async fn pass(&mut self, mut outlook: Outlook) -> Passed {
        let Self { agent, courier, desk, settings, .. } = self;
        let stays = self.until == Until::Stopped;
        let delivery = &mut courier.delivery;
        outlook.findings.extend(delivery.findings.iter().cloned().chain(desk.findings()));
        // The pass reports a record that cannot be used.
        agent.unprepare(&std::mem::take(&mut delivery.deleted_claims)).ok();
        let has_none_left = delivery.published.as_ref().is_some_and(|slices| slices.is_empty());
        agent.memory.has_slices &= !has_none_left || courier.is_busy();
        agent.memory.has_slices |= stays && outlook.has(Advertise::Dra);

        desk.use_access(parcel::access(settings));
        let host = agent.host.clone();
        let passed = match stays {
            true => agent.pass(outlook, Signalling::Damped, |it| desk.announce(&host, it)).await,
            false => agent.pass(outlook, Signalling::AtOnce, drop).await,
        };
        let Agent { snapshot, memory, .. } = agent;
        let settings = memory.settings.as_ref().unwrap_or(settings);
        snapshot.usage.published.clone_from(&courier.delivery.published);
        if let Some(finding) = policy::agent_needed(settings, &snapshot.shares).filter(|_| !stays) {
            snapshot.add(finding);
        }
        let slices = (stays && memory.has_slices).then(|| dra::slices(&snapshot.shares));
        let doubted = policy::unheld(&snapshot.usage, &memory.claims);
        courier.want(Parcel::new(settings, &snapshot.labels, slices), doubted);
        passed
    }

    fn reload(&mut self) {
        match self.sources.load(&self.agent.host) {
            Ok(settings) => {
                if settings != self.settings {
                    info!("the configuration has changed");
                }
                (self.settings, self.bad_reload) = (settings, None);
            }
            Err(error) => {
                let message = format!("{error}; the last good settings stay in force");
                self.bad_reload = Some(Finding { message, ..error.finding() });
            }
        }
    }

    fn report(&mut self, work: &Work) {
        let snapshot = &self.agent.snapshot;
        self.work.add(work);
        if self.until == Until::Stopped {
            self.narrator.passed(snapshot, work);
            self.publisher.passed(snapshot);
            systemd::ready(&report::headline(snapshot));
        } else if let Until::Ready(_) = self.until {
            let earlier = std::mem::replace(&mut self.awaited, awaited_gpus(snapshot));
            if !self.awaited.is_empty() && self.awaited != earlier {
                info!("waiting for {}", self.awaited);
                systemd::status(&format!("waiting for {}", self.awaited));
            }
        }
        debug!("pass done");
    }
}

fn awaited_gpus(snapshot: &Snapshot) -> String {
    listed(snapshot.shares.pending().map(|it| format!("{} ({}: {})", it.pci, it.reason, it.detail)))
}

fn is_troubled(snapshot: &Snapshot) -> bool {
    let may_pass = |it: &Finding| {
        let is_passing =
            matches!(it.code, Code::KubeletUnreachable | Code::NvmlUnavailable | Code::ReadFailed);
        it.level == Level::Error || (it.level == Level::Warning && is_passing)
    };
    snapshot.findings.iter().any(may_pass)
        || snapshot.shares.pending().any(|it| it.reason == SkipReason::NoDeviceNode)
}
