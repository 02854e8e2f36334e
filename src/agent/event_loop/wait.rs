//! Waits for events between two reconciles.

use std::time::Duration;

use tokio::time::{Instant, sleep, sleep_until};

use super::EventLoop;
use super::timers::Sleep;
use crate::agent::grpc_servers::{Action, Event};
use crate::agent::systemd;
use crate::watch::{Wake, or_never};

/// Editors empty or move a file before they write it, and that must not be read as its content.
const CONFIG_QUIET: Duration = Duration::from_millis(200);
/// No event reports that a pod has gone. So the kubelet is polled this often while a change waits
/// for that, and at most this often for scrapes of the metrics.
const KUBELET_POLL: Duration = Duration::from_secs(1);
/// One reconcile then serves all claims of a burst of pods.
const CLAIMS_FOLLOW_UP: Duration = Duration::from_secs(1);

impl EventLoop<'_> {
    /// Sleeps until the next reconcile is due.
    pub(super) async fn wait(&mut self) -> Wake {
        let now = Instant::now();
        let (retry_at, probe_at) = (self.retry.due_at, self.nvml.retry.due_at);
        let timers = [
            retry_at,
            probe_at,
            self.runtime.retry.due_at,
            self.deadline,
            self.signal_at,
            self.log.resumes_at(),
        ];
        let is_daemon = self.is_daemon();
        let is_busy = self.nvml.is_busy() || (!is_daemon && self.api_sync.is_busy());
        let (mut pause, mut polled_at) = (Sleep::new(now, &timers, is_busy), now);
        loop {
            systemd::alive();
            if !self.kubelet.is_pending() && !self.usage.is_busy() {
                self.metrics.confirm();
            }
            let due = self.reload_at.map_or(pause.ends_at, |at| at.min(pause.ends_at));
            let poll_at =
                (self.is_waiting && !self.kubelet.is_pending()).then_some(polled_at + KUBELET_POLL);
            let wake = tokio::select! {
                biased;
                outcome = self.nvml.outcome() => {
                    self.agent.state.nvml_answered(outcome);
                    return Wake::Host;
                }
                has_changed = self.api_sync.sync() => match has_changed || !is_daemon {
                    true => return Wake::Host,
                    false => continue,
                },
                observation = self.kubelet.response() => {
                    if self.agent.would_change(&observation) {
                        self.kubelet.kept_response = Some(observation);
                        return Wake::Host;
                    }
                    polled_at = Instant::now();
                    continue;
                }
                round = self.usage.next(), if is_daemon => {
                    self.publish_usage(round);
                    continue;
                }
                event = self.servers.next() => match self.handle_events(event, &mut pause) {
                    true => return Wake::Host,
                    false => continue,
                },
                wake = self.watcher.next() => wake,
                () = self.node.change() => Wake::Host,
                () = sleep_until(due) => break,
                () = or_never(poll_at.map(sleep_until)) => {
                    self.kubelet.request(&self.configuration.settings);
                    continue;
                }
                () = self.metrics.scrape() => {
                    self.usage.request();
                    if polled_at.elapsed() >= KUBELET_POLL {
                        self.kubelet.request(&self.configuration.settings);
                    }
                    continue;
                }
                () = or_never(systemd::heartbeat().map(sleep)) => continue,
            };
            let now = Instant::now();
            match wake {
                Wake::Stop => return wake,
                Wake::Hangup => {
                    systemd::reloading();
                    self.configuration.accept_files(&mut self.watcher);
                    self.reload_at = Some(now);
                    return wake;
                }
                Wake::Config => self.reload_at = Some(now + CONFIG_QUIET),
                Wake::Host => {}
            }
            if pause.debounce(now) {
                break;
            }
        }
        if pause.is_resync() {
            self.reload_at.get_or_insert_with(Instant::now);
        }
        Wake::Host
    }

    /// Handles `first` and all queued events, and returns whether a reconcile is needed.
    fn handle_events(&mut self, first: Event, pause: &mut Sleep) -> bool {
        let (mut next, mut needs_reconcile, mut has_claims) = (Some(first), false, false);
        while let Some(event) = next {
            match self.servers.handle(event, &self.agent.state) {
                Action::Reconcile => needs_reconcile = true,
                Action::ApplyClaims => has_claims = true,
                Action::CheckSlices => self.api_sync.resync_soon(),
                Action::Nothing => {}
            }
            next = self.servers.try_next();
        }
        needs_reconcile || (has_claims && !self.respond_to_claims(pause))
    }

    /// A pod waits for its claim, so on a host that has not changed the reconcile comes after the
    /// response. Returns false if it must come first.
    fn respond_to_claims(&mut self, pause: &mut Sleep) -> bool {
        if pause.has_events() || self.watcher.has_events() {
            return false;
        }
        let Some(work) = self.agent.apply_claims() else { return false };
        self.servers.respond(&self.agent);
        self.work.add(&work);
        // The files just written are watched. The reconcile sees any other change of this moment.
        self.watcher.discard_host_events();
        pause.end_by(Instant::now() + CLAIMS_FOLLOW_UP);
        true
    }
}
