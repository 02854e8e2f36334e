//! Carrying what the API server should hold to it. That runs beside the passes, so that a server
//! which is down holds up no share.

use std::pin::Pin;
use std::time::Duration;

use tokio::time::{Instant, sleep_until};
use tracing::info;

use super::backoff::Backoff;
use crate::cluster::Access;
use crate::config::Settings;
use crate::model::text::counted;
use crate::model::{Code, Finding, Labels};
use crate::watch::or_never;

/// How long it takes to notice what someone else has deleted.
const CHECK_EVERY: Duration = Duration::from_secs(60);

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Parcel {
    access: Access,
    labels: Labels,
}

pub fn access(settings: &Settings) -> Access {
    Access::new(&settings.kubeconfigs, settings.node_name.as_deref())
}

impl Parcel {
    /// `None` if the settings keep the agent off the network.
    pub fn new(settings: &Settings, labels: &Labels) -> Option<Self> {
        settings.node_labels.then(|| Self { access: access(settings), labels: labels.clone() })
    }

    pub async fn deliver(self) -> Vec<Finding> {
        let Self { access, labels } = self;
        let node = access.node.clone();
        match access.visit(async move |server| server.set_labels(&labels).await).await {
            Ok(done) => {
                if !done.changes.is_empty() {
                    info!("Node {node}: {} changed", counted(done.changes.len(), "label"));
                }
                Vec::from_iter(done.finding())
            }
            Err(failure) => {
                let consequence = format!("the labels of Node {node} cannot be changed");
                vec![failure.finding(Code::LabelsNotSet, &consequence)]
            }
        }
    }
}

pub struct Courier {
    wanted: Option<Parcel>,
    /// The last one that set out.
    sent: Option<Parcel>,
    trip: Option<Pin<Box<dyn Future<Output = Vec<Finding>>>>>,
    next_at: Instant,
    retry: Backoff,
    /// Of the last trip.
    pub findings: Vec<Finding>,
}

impl Courier {
    pub fn new() -> Self {
        let retry = Backoff::new(Duration::from_secs(1), CHECK_EVERY / 2);
        let next_at = Instant::now();
        Self { wanted: None, sent: None, trip: None, next_at, retry, findings: Vec::new() }
    }

    pub fn want(&mut self, parcel: Option<Parcel>) {
        if parcel.is_none() && self.wanted.is_some() {
            *self = Self::new();
        }
        self.wanted = parcel;
    }

    /// Whether what is wanted has yet to be tried.
    pub fn is_busy(&self) -> bool {
        self.trip.is_some() || self.wanted != self.sent
    }

    /// Makes the next trip when it is due, and returns whether the findings have changed. Safe to
    /// cancel.
    pub async fn trip(&mut self) -> bool {
        if self.trip.is_none() {
            if self.wanted == self.sent {
                or_never(self.wanted.is_some().then(|| sleep_until(self.next_at))).await;
            }
            self.sent.clone_from(&self.wanted);
            self.trip = self.wanted.clone().map(|parcel| Box::pin(parcel.deliver()) as _);
        }
        let findings = or_never(self.trip.as_mut()).await;
        self.trip = None;
        if findings.is_empty() {
            self.retry.reset()
        } else {
            self.retry.grow()
        }
        self.next_at = self.retry.due_at.unwrap_or(Instant::now() + CHECK_EVERY);
        std::mem::replace(&mut self.findings, findings) != self.findings
    }
}
