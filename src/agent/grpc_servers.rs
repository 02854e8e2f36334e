//! The event loop's side of the built-in plugin and the DRA driver.
//!
//! They run on the background thread, so that no reconcile keeps the kubelet waiting.

use std::sync::Arc;

use tokio::sync::{mpsc, watch};
use tracing::warn;

use super::lock_holder::Agent;
use super::state::State;
use crate::background;
use crate::cluster::Client;
use crate::device_plugin::{self, Event as PluginEvent};
use crate::dra::{self, Claim, PrepareError};
use crate::model::text::printable;
use crate::model::{Code, Finding};
use crate::watch::Throttle;

#[derive(Default)]
pub struct GrpcServers {
    plugin_events: Channel<PluginEvent>,
    dra_events: Channel<dra::Event>,
    is_started: bool,
    plugin_findings: Vec<Finding>,
    dra_findings: Vec<Finding>,
    log: Throttle,
    /// Recorded claims. They are answered once they and the CDI specs are saved.
    prepared: Vec<Prepared>,
    unprepared: Vec<dra::ReplySender<()>>,
}

struct Prepared {
    uid: String,
    claim: Claim,
    reply: dra::ReplySender<Result<Claim, PrepareError>>,
}

struct Channel<T> {
    sender: mpsc::UnboundedSender<T>,
    receiver: mpsc::UnboundedReceiver<T>,
}

impl<T> Default for Channel<T> {
    fn default() -> Self {
        let (sender, receiver) = mpsc::unbounded_channel();
        Self { sender, receiver }
    }
}

pub enum Event {
    Plugin(PluginEvent),
    Dra(dra::Event),
}

/// What the event loop must do about an event.
pub enum Action {
    Nothing,
    CheckSlices,
    ApplyClaims,
    Reconcile,
}

impl GrpcServers {
    pub fn has_failed_to_start(&self) -> bool {
        !self.is_started && !self.plugin_findings.is_empty()
    }

    /// Starts the servers, unless they already run.
    pub fn start(&mut self, agent: &Agent, client: watch::Receiver<Client>) {
        if !self.is_started {
            let failure = self.spawn(agent, client).err();
            self.is_started = failure.is_none();
            self.plugin_findings = Vec::from_iter(failure.map(|error| {
                let fix = "raise the process's limits on open files, threads and memory";
                Code::StartFailed.error(format!("cannot serve the kubelet: {error}"), fix)
            }));
        }
    }

    fn spawn(&self, agent: &Agent, client: watch::Receiver<Client>) -> std::io::Result<()> {
        let (host, state) = (agent.host.clone(), agent.state.clone());
        let plugin_events = self.plugin_events.sender.clone();
        let dra_events = self.dra_events.sender.clone();
        let (started, has_started) = std::sync::mpsc::channel::<()>();
        background::runtime()?.spawn(async move {
            drop(started);
            let driver = dra::serve(&host, state.driver_states(), client, dra_events);
            let plugin =
                device_plugin::serve(&host, state.device_lists(), Arc::new(state), plugin_events);
            tokio::join!(plugin, driver);
        });
        // A new thread may be queued on this core, behind the rest of the reconcile, so wait for
        // it. `recv` returns with an error once the task has dropped `started`.
        has_started.recv().ok();
        Ok(())
    }

    /// The driver keeps running after the last GPU has left `dra`, but its findings are then moot.
    pub fn findings(&self, needs_driver: bool) -> impl Iterator<Item = Finding> {
        let dra_findings = self.dra_findings.iter().filter(move |_| needs_driver);
        self.plugin_findings.iter().chain(dra_findings).cloned()
    }

    /// Waits for the next event. It is safe to cancel.
    pub async fn next(&mut self) -> Event {
        tokio::select! {
            Some(event) = self.plugin_events.receiver.recv() => Event::Plugin(event),
            Some(event) = self.dra_events.receiver.recv() => Event::Dra(event),
            else => std::future::pending().await,
        }
    }

    /// Returns an already queued event, so that one write serves all waiting calls.
    pub fn try_next(&mut self) -> Option<Event> {
        let plugin = self.plugin_events.receiver.try_recv().map(Event::Plugin);
        plugin.or_else(|_| self.dra_events.receiver.try_recv().map(Event::Dra)).ok()
    }

    pub fn handle(&mut self, event: Event, state: &State) -> Action {
        match event {
            Event::Dra(dra::Event::Registered) => return Action::CheckSlices,
            // This refusal may have changed the device lists, and the findings with them.
            Event::Plugin(PluginEvent::Refused(line)) => self.warn(&line),
            Event::Dra(dra::Event::Refused(line)) => {
                self.warn(&line);
                return Action::Nothing;
            }
            Event::Plugin(PluginEvent::Findings(findings)) => self.plugin_findings = findings,
            Event::Plugin(PluginEvent::ConflictMayBeOver) => {}
            Event::Dra(dra::Event::Findings(findings)) => self.dra_findings = findings,
            Event::Dra(dra::Event::Prepare { uid, allocated, reply }) => {
                match state.prepare(&uid, allocated) {
                    Ok(claim) => {
                        self.prepared.push(Prepared { uid, claim, reply });
                        return Action::ApplyClaims;
                    }
                    // Sending fails only if the kubelet has given up on the call.
                    Err(error) => drop(reply.send(Err(error))),
                }
            }
            Event::Dra(dra::Event::Unprepare { uid, reply }) => {
                state.unprepare(&uid);
                self.unprepared.push(reply);
                return Action::ApplyClaims;
            }
        }
        Action::Reconcile
    }

    fn warn(&mut self, line: &str) {
        if self.log.admits(line) {
            warn!("{}", printable(line));
        }
    }

    /// Responds to the waiting DRA calls, once the claims are applied. Cancelled calls are skipped.
    pub fn respond(&mut self, agent: &Agent) {
        for Prepared { uid, claim, reply } in self.prepared.drain(..) {
            reply.send(agent.check_prepared(&uid, &claim).map(|()| claim)).ok();
        }
        for reply in self.unprepared.drain(..) {
            reply.send(()).ok();
        }
    }
}
