//! The loop. `--once`, `--wait` and the staying agent differ only in when it ends.

use std::time::Duration;

use tokio::time::{Instant, sleep, sleep_until};
use tracing::{debug, info};

use super::asker::Asker;
use super::courier::Courier;
use super::desk::{Desk, Sequel};
use super::interests::interests;
use super::narrate::Narrator;
use super::parcel::{self, Parcel};
use super::pass::{Agent, Outlook, Passed};
use super::publish::Publisher;
use super::start::start;
use super::tell::Signalling;
use super::{Ending, Refusal, systemd};
use crate::config::{Settings, Sources};
use crate::host::Host;
use crate::model::text::listed;
use crate::model::{Advertise, Code, Finding, Level, SkipReason, Snapshot, Work};
use crate::watch::{Backoff, Wake, Watcher, or_never};
use crate::{dra, policy, report};

const RESYNC: Duration = Duration::from_secs(60);
/// A burst is over after this much quiet, or at the latest after `BURST_LIMIT`.
const BURST_QUIET: Duration = Duration::from_millis(2);
const BURST_LIMIT: Duration = Duration::from_millis(25);
/// Editors empty or move a file before they write it, and that must not be read as its content.
const CONFIG_QUIET: Duration = Duration::from_millis(200);
/// No event tells that a pod has gone. So the kubelet is asked this often while a change waits for
/// one, and at most this often for scrapes of the metrics.
const KUBELET_POLL: Duration = Duration::from_secs(1);
const DEFERRED_SIGNAL_POLL: Duration = Duration::from_millis(500);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Until {
    /// What is there has been provisioned.
    Provisioned,
    /// No GPU awaits its driver or its nodes, or the time is up.
    Ready(Duration),
    Stopped,
}

/// `None` if a signal ended it.
pub async fn run(
    host: &Host,
    sources: &Sources,
    until: Until,
    mut watcher: Watcher,
) -> Result<Option<Ending>, Refusal> {
    let Some((agent, settings)) =
        start(host, sources, until == Until::Stopped, &mut watcher).await?
    else {
        return Ok(None);
    };
    if until != Until::Provisioned {
        watcher.watch_host();
    }
    let deadline = match until {
        Until::Ready(patience) => Instant::now().checked_add(patience),
        Until::Provisioned | Until::Stopped => None,
    };
    let mut state = Loop {
        agent,
        sources,
        settings,
        until,
        watcher,
        deadline,
        bad_reload: None,
        reload_at: None,
        signal_at: None,
        retry: Backoff::new(Duration::from_millis(500), RESYNC),
        nvml: Asker::new(),
        courier: Courier::new(),
        desk: Desk::new(),
        narrator: Narrator::new(),
        publisher: Publisher::default(),
        awaited: String::new(),
        work: Work::default(),
    };
    loop {
        state.turn().await;
        if let Some(ending) = state.ending() {
            return Ok(Some(ending));
        }
        if state.wait().await == Wake::Stop {
            systemd::stopping();
            info!("stopping; the shares stay in place");
            return Ok(None);
        }
    }
}

struct Loop<'a> {
    agent: Agent,
    sources: &'a Sources,
    /// The last good ones.
    settings: Settings,
    until: Until,
    watcher: Watcher,
    deadline: Option<Instant>,
    bad_reload: Option<Finding>,
    reload_at: Option<Instant>,
    signal_at: Option<Instant>,
    /// For troubles whose end no event announces, such as a full disk or a mount yet to come.
    retry: Backoff,
    nvml: Asker,
    courier: Courier,
    desk: Desk,
    narrator: Narrator,
    publisher: Publisher,
    /// What `--wait` last said that it waits for.
    awaited: String,
    work: Work,
}

impl Loop<'_> {
    async fn turn(&mut self) {
        self.watcher.aim(|| interests(&self.agent.host, self.sources));
        if self.reload_at.take_if(|at| *at <= Instant::now()).is_some() {
            self.reload();
        }
        let stays = self.until == Until::Stopped;
        let deaf = self.publisher.listen_on(self.settings.metrics_listen.filter(|_| stays)).err();
        let (incidents, unheard) = self.watcher.incidents(&self.agent.host);
        let passed = match self.agent.look(&self.settings, &incidents) {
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

    fn ending(&mut self) -> Option<Ending> {
        let snapshot = &mut self.agent.snapshot;
        match self.until {
            Until::Stopped => return None,
            _ if self.nvml.is_busy() || self.courier.is_busy() => return None,
            Until::Ready(patience) if !self.awaited.is_empty() => {
                self.deadline.filter(|deadline| *deadline <= Instant::now())?;
                let patience = humantime::format_duration(patience);
                snapshot.add(Code::WaitTimedOut.error(
                    format!("after {patience}, still waiting for {}", self.awaited),
                    "wait longer, or run the agent without --once so that it stays",
                ));
            }
            Until::Provisioned | Until::Ready(_) => {}
        }
        Some(Ending { snapshot: std::mem::take(snapshot), work: std::mem::take(&mut self.work) })
    }

    /// Sleeps until the next pass is due.
    async fn wait(&mut self) -> Wake {
        let now = Instant::now();
        let resync_at = now + RESYNC;
        let timers = [
            self.retry.due_at,
            self.nvml.retry_at(),
            self.deadline,
            self.signal_at,
            self.narrator.resumes_at(),
        ];
        // A time that has passed while an answer is awaited would wake the loop again and again.
        let is_busy =
            self.nvml.is_busy() || (self.until != Until::Stopped && self.courier.is_busy());
        let ahead = timers.into_iter().flatten().filter(|at| *at > now || !is_busy);
        let mut pass_at = ahead.fold(resync_at, Instant::min);
        let poll = self.agent.snapshot.has(Code::WaitingForPods).then_some(KUBELET_POLL);
        let mut polled_at = now;
        let mut burst_ends = None;
        loop {
            systemd::alive();
            let due = self.reload_at.map_or(pass_at, |at| at.min(pass_at));
            let wake = tokio::select! {
                biased;
                outcome = self.nvml.outcome() => {
                    self.agent.memory.recall.learn(outcome);
                    return Wake::Host;
                }
                has_news = self.courier.trip() => {
                    if has_news || self.until != Until::Stopped {
                        return Wake::Host;
                    }
                    continue;
                }
                news = self.desk.next() => match self.desk.take(news, &mut self.agent) {
                    Sequel::Pass => return Wake::Host,
                    Sequel::CheckSlices => {
                        self.courier.be_wary();
                        continue;
                    }
                    Sequel::Nothing => continue,
                },
                wake = self.watcher.next() => wake,
                () = sleep_until(due) => break,
                () = or_never(poll.map(|pause| sleep_until(polled_at + pause))) => {
                    if self.agent.has_kubelet_news(&self.settings).await {
                        return Wake::Host;
                    }
                    polled_at = Instant::now();
                    continue;
                }
                () = self.publisher.scrape() => {
                    if polled_at.elapsed() >= KUBELET_POLL {
                        if self.agent.has_kubelet_news(&self.settings).await {
                            return Wake::Host;
                        }
                        polled_at = Instant::now();
                    }
                    self.publisher.confirm();
                    continue;
                }
                () = or_never(systemd::heartbeat().map(sleep)) => continue,
            };
            let now = Instant::now();
            match wake {
                Wake::Stop => return wake,
                Wake::Hangup => {
                    systemd::reloading();
                    self.reload_at = Some(now);
                    return wake;
                }
                Wake::Config => self.reload_at = Some(now + CONFIG_QUIET),
                Wake::Host => {}
            }
            let limit = *burst_ends.get_or_insert(now + BURST_LIMIT);
            pass_at = limit.min(now + BURST_QUIET);
            if now >= limit {
                break;
            }
        }
        if pass_at == resync_at {
            self.reload_at.get_or_insert_with(Instant::now);
        }
        Wake::Host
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
