//! The built-in device plugin: it serves [`DeviceLists`] to the kubelet, on a socket per resource.

mod allocate;
mod conflicts;
mod lists;
mod placement;
mod refusal;
mod registration;
mod scatter;
mod service;
mod sockets;
mod unchanged;
mod update;

use std::collections::BTreeMap;
use std::sync::Arc;

use tokio::sync::{Notify, mpsc, watch};
use tokio::time::sleep_until;

pub use allocate::allocate;
pub use conflicts::conflicts;
pub use lists::{DeviceLists, Provisioned};
pub use placement::{ContainerRequest, prefer};
pub use refusal::Refusal;
pub use scatter::findings as scatter_findings;
pub use sockets::existing_sockets;
pub use unchanged::{stand_with_holders, stand_with_inputs};
pub use update::{ListInputs, refused, update};

use crate::host::Host;
use crate::model::{ContainerEdits, Finding, PLUGIN_SOCKETS, Runtime};
use crate::watch::{DirectoryWatch, or_never};
use registration::Registration;

mod api {
    include!(concat!(env!("OUT_DIR"), "/v1beta1.rs"));
}

/// The owner of the shares' state. It decides and records in one step, without a reconcile.
pub trait Allocator: Send + Sync {
    /// Returns the device lists, including every change that requests have made so far.
    fn lists(&self) -> Arc<DeviceLists>;

    fn prefer(&self, request: ContainerRequest) -> Result<Vec<String>, Refusal>;

    fn allocate(
        &self,
        resource: &str,
        ids: &[String],
        runtime: Runtime,
    ) -> Result<ContainerEdits, Refusal>;
}

/// An event from the plugin to the agent's event loop.
pub enum Event {
    /// An error that the kubelet was given, for the log.
    Refused(String),
    Findings(Vec<Finding>),
    ConflictMayBeOver,
}

/// The handles that the registrations and services of all resources have in common.
#[derive(Clone)]
struct Context {
    host: Host,
    allocator: Arc<dyn Allocator>,
    /// A send fails only once the event loop has stopped, so the error is ignored.
    events: mpsc::UnboundedSender<Event>,
    /// Notified when a ListAndWatch stream opens or closes.
    stream_changes: Arc<Notify>,
}

/// Keeps every resource registered. It watches the kubelet's directory itself, so that no reconcile
/// delays a registration: a kubelet that starts fails the pods of a plugin that is late.
pub async fn serve(
    host: &Host,
    mut updates: watch::Receiver<Arc<DeviceLists>>,
    allocator: Arc<dyn Allocator>,
    events: mpsc::UnboundedSender<Event>,
) {
    let mut registrations: BTreeMap<String, Registration> = BTreeMap::new();
    let context = Context { host: host.clone(), allocator, events, stream_changes: Arc::default() };
    let (mut directory_watch, mut findings) = (DirectoryWatch::default(), Vec::new());
    loop {
        let lists = Arc::clone(&updates.borrow_and_update());
        let directory = (!lists.resources.is_empty()).then_some(PLUGIN_SOCKETS.as_ref());
        directory_watch.watch(host, directory);
        for resource in lists.resources.keys() {
            let new = || Registration::new(resource, &context);
            registrations.entry(resource.clone()).or_insert_with(new);
        }
        for registration in registrations.values_mut() {
            registration.maintain(host, &lists).await;
        }
        registrations.retain(|resource, _| lists.resources.contains_key(resource));

        let failures = registrations.values().filter_map(Registration::finding);
        let current: Vec<_> = failures.chain(directory_watch.finding()).collect();
        if std::mem::replace(&mut findings, current) != findings {
            context.events.send(Event::Findings(findings.clone())).ok();
        }
        let due_at = registrations.values().filter_map(Registration::due_at).min();
        tokio::select! {
            changed = updates.changed() => if changed.is_err() { return },
            () = directory_watch.change() => {}
            () = context.stream_changes.notified() => {}
            () = or_never(due_at.map(sleep_until)) => {}
        }
    }
}
