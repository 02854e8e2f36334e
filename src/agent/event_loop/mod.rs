//! The event loop. `--once`, `--wait` and the daemon differ only in when it ends.

mod timers;
mod wait;

use std::mem;
use std::time::Duration;

use tokio::time::Instant;
use tracing::info;

use super::api_sync::ApiSync;
use super::apply::Outcome;
use super::change_log::ChangeLog;
use super::config_reload::Configuration;
use super::event_recorder::EventRecorder;
use super::grpc_servers::GrpcServers;
use super::kubelet_query::KubeletQuery;
use super::lock_holder::Agent;
use super::metrics_server::MetricsServer;
use super::node_watch::NodeWatch;
use super::nvml_prober::NvmlProber;
use super::observe::Scan;
use super::runtime_query::RuntimeQuery;
use super::usage::UsageSchedule;
use super::watched_paths::watched_paths;
use super::{CommandResult, Refusal, startup, systemd};
use crate::config::Sources;
use crate::discover::is_gpu_driver;
use crate::host::{Host, TreeCache};
use crate::model::{ChangeSummary, Code, Finding, Plugins, SkipReason};
use crate::policy::EventLog;
use crate::watch::{Backoff, Wake, Watcher};

const FIRST_RETRY: Duration = Duration::from_millis(500);
const DEFERRED_SIGNAL_POLL: Duration = Duration::from_millis(500);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Until {
    /// The GPUs that are present have been provisioned.
    Provisioned,
    /// No GPU awaits its driver or its device nodes, or the time is up.
    Ready(Duration),
    Stopped,
}

/// Reconciles until the given condition holds. Returns `None` if a signal ended the loop.
pub async fn run(
    host: &Host,
    sources: &Sources,
    until: Until,
    mut watcher: Watcher,
) -> Result<Option<CommandResult>, Refusal> {
    let is_daemon = until == Until::Stopped;
    let Some(start) = startup::start(host, sources, is_daemon, &mut watcher).await? else {
        return Ok(None);
    };
    let deadline = match until {
        Until::Ready(timeout) => Instant::now().checked_add(timeout),
        Until::Provisioned | Until::Stopped => None,
    };
    let api_sync = ApiSync::new(&start.configuration.settings);
    let mut event_loop = EventLoop {
        servers: GrpcServers::default(),
        node: NodeWatch::default(),
        events: EventLog::default(),
        recorder: EventRecorder::new(api_sync.clients()),
        api_sync,
        plugins: Plugins::default(),
        usage: UsageSchedule::new(host, &start.agent.state, is_daemon),
        agent: start.agent,
        configuration: start.configuration,
        until,
        watcher,
        first_scan: start.scan,
        trees: TreeCache::default(),
        listener_findings: Vec::new(),
        deadline,
        is_waiting: false,
        reload_at: None,
        signal_at: None,
        retry: Backoff::new(FIRST_RETRY, timers::RESYNC),
        nvml: NvmlProber::new(),
        kubelet: KubeletQuery::new(host),
        runtime: RuntimeQuery::new(),
        log: ChangeLog::new(),
        metrics: start.metrics,
        awaited_gpus: String::new(),
        work: ChangeSummary::default(),
    };
    event_loop.step().await;
    // The host is watched only now, so that the first shares need not wait for that. The second
    // reconcile sees whatever happened in between.
    if until != Until::Provisioned {
        event_loop.watcher.watch_host(is_gpu_driver);
        event_loop.reload_at = Some(Instant::now());
        event_loop.step().await;
    }
    loop {
        if let Some(mut result) = event_loop.final_result() {
            if event_loop.usage.is_regular() {
                let round = event_loop.usage.next().await;
                result.snapshot.set_usage(round.usage);
                result.work.add(&round.work);
            }
            return Ok(Some(result));
        }
        if event_loop.wait().await == Wake::Stop {
            systemd::stopping();
            info!("stopping; the shares stay in place");
            return Ok(None);
        }
        event_loop.step().await;
    }
}

pub struct EventLoop<'a> {
    pub agent: Agent,
    pub configuration: Configuration<'a>,
    pub until: Until,
    pub watcher: Watcher,
    /// The scan by which the settings were checked at the start.
    pub first_scan: Option<Scan>,
    pub trees: TreeCache,
    /// Why the watches or the metrics port could not be set up.
    pub listener_findings: Vec<Finding>,
    pub nvml: NvmlProber,
    pub kubelet: KubeletQuery,
    pub runtime: RuntimeQuery,
    pub usage: UsageSchedule,
    pub node: NodeWatch,
    pub api_sync: ApiSync,
    pub events: EventLog,
    pub recorder: EventRecorder,
    /// The plugins that the last reconcile found.
    pub plugins: Plugins,
    pub servers: GrpcServers,
    pub log: ChangeLog,
    pub metrics: MetricsServer,
    /// The GPUs that `--wait` last reported to be waiting for.
    pub awaited_gpus: String,
    /// Changes that reconciles have made and that are not reported yet.
    pub work: ChangeSummary,
    deadline: Option<Instant>,
    /// Whether the last reconcile left something waiting for a pod to end, or for the kubelet.
    is_waiting: bool,
    reload_at: Option<Instant>,
    signal_at: Option<Instant>,
    /// The backoff for failures whose end no event announces, such as a full disk or a late mount.
    retry: Backoff,
}

impl EventLoop<'_> {
    /// Whether this is the agent that runs until it is stopped.
    pub fn is_daemon(&self) -> bool {
        self.until == Until::Stopped
    }

    async fn step(&mut self) {
        self.sync_configuration();
        let outcome = self.reconcile().await.unwrap_or_else(|finding| {
            self.nvml.consider(None);
            self.runtime = RuntimeQuery::new();
            // A kept response would be stale by the next reconcile.
            self.kubelet.kept_response = None;
            let outcome = self.agent.report_failure(finding);
            self.publish_locally(&outcome, false);
            outcome
        });
        self.set_timers(&outcome);
    }

    /// Sets the watches before it reads any file, so that no change in between is missed.
    fn sync_configuration(&mut self) {
        let (host, sources) = (&self.agent.host, self.configuration.sources);
        let watch_failure = self.watcher.watch(|| watched_paths(host, sources)).err();
        if self.reload_at.take_if(|at| *at <= Instant::now()).is_some() {
            self.configuration.reload(host, &mut self.watcher);
        }
        let settings = &self.configuration.settings;
        self.api_sync.use_credentials(settings);
        let address = settings.metrics_listen.filter(|_| self.is_daemon());
        let listen_failure = self.metrics.listen_on(address).err();
        self.listener_findings = listen_failure.into_iter().chain(watch_failure).collect();
    }

    fn set_timers(&mut self, outcome: &Outcome) {
        self.is_waiting = outcome.is_waiting;
        self.signal_at = outcome.has_deferred.then(|| Instant::now() + DEFERRED_SIGNAL_POLL);
        let mut pending = self.agent.snapshot.shares.pending();
        let needs_retry = outcome.has_failed
            || outcome.is_degraded
            || !self.listener_findings.is_empty()
            || self.servers.has_failed_to_start()
            || self.agent.snapshot.shares.awaits_labels
            || pending.any(|gpu| gpu.reason == SkipReason::NoDeviceNode);
        if !needs_retry {
            self.retry.reset();
        } else if self.retry.is_due() {
            self.retry.grow();
        }
    }

    /// Returns `None` while the loop must go on.
    fn final_result(&mut self) -> Option<CommandResult> {
        let snapshot = &mut self.agent.snapshot;
        match self.until {
            Until::Stopped => return None,
            _ if self.nvml.is_busy() || self.api_sync.is_busy() => return None,
            Until::Ready(timeout) if !self.awaited_gpus.is_empty() => {
                self.deadline.filter(|deadline| *deadline <= Instant::now())?;
                let timeout = humantime::format_duration(timeout);
                let message = format!("after {timeout}, still waiting for {}", self.awaited_gpus);
                let fix = "wait longer, or run the agent without --once so that it keeps running";
                snapshot.add(Code::WaitTimedOut.error(message, fix));
            }
            Until::Provisioned | Until::Ready(_) => {}
        }
        Some(CommandResult { snapshot: mem::take(snapshot), work: mem::take(&mut self.work) })
    }
}
