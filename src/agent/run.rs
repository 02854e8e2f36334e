//! The loop. `--once`, `--wait` and the staying agent differ only in when it ends.

use std::pin::Pin;
use std::time::Duration;

use tokio::time::{Instant, sleep, sleep_until};
use tracing::{debug, info};

use super::backoff::Backoff;
use super::interests::interests;
use super::pass::{Agent, Passed};
use super::start::start;
use super::{Ending, Refusal, narrate, systemd};
use crate::config::{Settings, Sources};
use crate::discover::nvml;
use crate::host::Host;
use crate::model::text::listed;
use crate::model::{Code, Finding, Level, SkipReason, Snapshot, Work};
use crate::report;
use crate::watch::{Wake, Watcher, or_never};

const RESYNC: Duration = Duration::from_secs(60);
/// A burst is over after this much quiet, or at the latest after `BURST_LIMIT`.
const BURST_QUIET: Duration = Duration::from_millis(2);
const BURST_LIMIT: Duration = Duration::from_millis(25);
/// Editors empty or move a file before they write it, and that must not be read as its content.
const CONFIG_QUIET: Duration = Duration::from_millis(200);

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
        nvml: None,
        nvml_retry: Backoff::new(Duration::from_secs(2), Duration::from_secs(3600)),
        retry: Backoff::new(Duration::from_millis(500), RESYNC),
        work: Work::default(),
    };
    loop {
        state.turn();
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
    /// The child that is asking NVML.
    nvml: Option<Pin<Box<dyn Future<Output = nvml::Outcome>>>>,
    nvml_retry: Backoff,
    /// For troubles whose end no event announces, such as a full disk or a mount yet to come.
    retry: Backoff,
    work: Work,
}

impl Loop<'_> {
    fn turn(&mut self) {
        self.watcher.aim(|| interests(&self.agent.host, self.sources));
        if self.reload_at.take_if(|at| *at <= Instant::now()).is_some() {
            self.reload();
        }
        let before = self.agent.snapshot.clone();
        let passed = match self.agent.look(&self.settings) {
            Ok((outlook, probe)) => {
                let is_first = probe.as_ref().is_some_and(|probe| probe.is_first);
                self.start_nvml(probe);
                // A count that is about to be corrected would restart the plugin for nothing.
                if is_first && outlook.hangs_on_nvml() {
                    return;
                }
                self.agent.pass(outlook, self.bad_reload.as_ref())
            }
            Err(finding) => {
                self.start_nvml(None);
                self.agent.stand_still(finding);
                Passed::default()
            }
        };
        self.report(&before, passed);
        match is_troubled(&self.agent.snapshot) {
            true if self.retry.is_due() => self.retry.grow(),
            true => {}
            false => self.retry.reset(),
        }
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

    fn start_nvml(&mut self, probe: Option<nvml::Probe>) {
        match probe {
            None => self.nvml_retry.reset(),
            Some(probe) if self.nvml.is_none() && (probe.is_first || self.nvml_retry.is_due()) => {
                self.nvml = Some(Box::pin(probe.run()));
            }
            Some(_) => {}
        }
    }

    fn report(&mut self, before: &Snapshot, passed: Passed) {
        debug!("pass done, with {} changes", passed.changes.len());
        let now = &self.agent.snapshot;
        let mut work = Work::default();
        for sum in [&mut work, &mut self.work] {
            passed.changes.iter().for_each(|change| sum.count(change));
            sum.told.extend(&passed.told);
        }
        match self.until {
            Until::Stopped => {
                narrate::narrate(before, now, &work);
                systemd::ready(&report::headline(now));
            }
            Until::Ready(_) => {
                let mut awaited =
                    now.shares.pending().filter(|it| !before.shares.skipped.contains(it));
                if awaited.next().is_some() {
                    info!("waiting for {}", awaited_gpus(now));
                    systemd::status(&format!("waiting for {}", awaited_gpus(now)));
                }
            }
            Until::Provisioned => {}
        }
    }

    fn ending(&mut self) -> Option<Ending> {
        let snapshot = &mut self.agent.snapshot;
        let is_pending = snapshot.shares.pending().next().is_some();
        match (self.until, is_pending) {
            (Until::Stopped, _) => return None,
            _ if self.nvml.is_some() => return None,
            (Until::Ready(patience), true) => {
                self.deadline.filter(|deadline| *deadline <= Instant::now())?;
                let patience = humantime::format_duration(patience);
                snapshot.add(Code::WaitTimedOut.error(
                    format!("after {patience}, still waiting for {}", awaited_gpus(snapshot)),
                    "wait longer, or run the agent without --once so that it stays",
                ));
            }
            (Until::Provisioned | Until::Ready(_), _) => {}
        }
        Some(Ending { snapshot: std::mem::take(snapshot), work: std::mem::take(&mut self.work) })
    }

    /// Sleeps until the next pass is due.
    async fn wait(&mut self) -> Wake {
        let now = Instant::now();
        let resync_at = now + RESYNC;
        let nvml_at = self.nvml_retry.due_at.filter(|_| self.nvml.is_none());
        let timers = [self.retry.due_at, nvml_at, self.deadline];
        let ahead = timers.into_iter().flatten().filter(|at| *at > now || self.nvml.is_none());
        let mut pass_at = ahead.fold(resync_at, Instant::min);
        let mut burst_ends = None;
        loop {
            systemd::alive();
            let due = self.reload_at.map_or(pass_at, |at| at.min(pass_at));
            let wake = tokio::select! {
                biased;
                outcome = or_never(self.nvml.as_mut()) => {
                    self.nvml = None;
                    self.nvml_retry.grow();
                    self.agent.memory.recall.learn(outcome);
                    return Wake::Host;
                }
                wake = self.watcher.next() => wake,
                () = sleep_until(due) => break,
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
        it.level == Level::Error || matches!(it.code, Code::ReadFailed | Code::NvmlUnavailable)
    };
    snapshot.findings.iter().any(may_pass)
        || snapshot.shares.pending().any(|it| it.reason == SkipReason::NoDeviceNode)
}
