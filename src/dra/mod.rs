//! The Dynamic Resource Allocation driver: slices for the scheduler, and a socket for the kubelet.

mod allocation;
mod cdi;
mod claim;
mod error;
mod health;
mod holders;
mod memory;
mod placeholders;
mod publish;
mod quantity;
pub mod record;
mod service;
mod slice;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::time::Duration;

use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::{Instant, sleep_until};

pub use cdi::needs;
pub use claim::{Claim, ClaimedGpu, Claims};
pub use error::PrepareError;
pub use holders::{abandoned, add_listed, add_unlisted, admit, is_same_allocation, unlisted};
pub use memory::{claim_findings, claimed_memory};
pub use publish::{StoredSlices, publish, stored_slices};
pub use slice::{Slice, slices};

use crate::cluster::Client;
use crate::host::Host;
use crate::kubelet::SocketServer;
use crate::model::{Code, DOMAIN, Finding, GpuId, Shares};
use crate::watch::{DirectoryWatch, or_never};
use service::Service;

/// How long the kubelet may take to call a new socket. A running one scans for them each second.
const GRACE_PERIOD: Duration = Duration::from_secs(10);

pub type ReplySender<T> = oneshot::Sender<T>;

/// What the driver needs to know of the agent's state.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct DriverState {
    /// Where the driver listens, if it is needed.
    socket: Option<PathBuf>,
    prepared_uids: BTreeSet<String>,
    offered_gpus: Vec<GpuId>,
    /// Each GPU that a claim has or can get, with its failure.
    failures: BTreeMap<GpuId, Option<String>>,
}

impl DriverState {
    pub fn new(socket: Option<PathBuf>, claims: &Claims, shares: &Shares) -> Self {
        let offered_gpus = slice::offered(shares).map(|shared| shared.gpu.id).collect();
        let prepared_uids = claims.keys().cloned().collect();
        Self { socket, prepared_uids, offered_gpus, failures: health::failures(claims, shares) }
    }
}

/// The driver's socket, while it is being served.
struct Socket {
    path: PathBuf,
    served: SocketServer,
    /// When the kubelet should have called it.
    deadline: Instant,
}

/// The `@` keeps the kubelet from sending an authority that tonic refuses.
pub fn socket_in(kubelet_root: &Path) -> PathBuf {
    kubelet_root.join(format!("plugins_registry/{DOMAIN}@reg.sock"))
}

/// An event from the driver to the agent's event loop. Sending fails only once that has stopped.
pub enum Event {
    Prepare {
        uid: String,
        allocated: Result<Claim, PrepareError>,
        reply: ReplySender<Result<Claim, PrepareError>>,
    },
    Unprepare {
        uid: String,
        reply: ReplySender<()>,
    },
    /// The kubelet has registered the driver. One that starts deletes the node's slices about now.
    Registered,
    /// An error that the kubelet was given, for the log.
    Refused(String),
    Findings(Vec<Finding>),
}

/// Keeps the socket in place for as long as the state has one.
pub async fn serve(
    host: &Host,
    mut state: watch::Receiver<DriverState>,
    client: watch::Receiver<Client>,
    events: mpsc::UnboundedSender<Event>,
) {
    let (registration, mut statuses) = watch::channel(None);
    let service = Service { state: state.clone(), client, events: events.clone(), registration };
    let mut socket: Option<Socket> = None;
    let (mut directory_watch, mut findings) = (DirectoryWatch::default(), Vec::new());
    loop {
        let wanted = state.borrow_and_update().socket.clone();
        directory_watch.watch(host, wanted.as_ref().and_then(|path| path.parent()));
        socket.take_if(|old| !old.served.is_in_place(host));
        let outdated = socket.take_if(|old| Some(&old.path) != wanted.as_ref());
        if let (Some(old), Some(_)) = (outdated, &wanted) {
            // The kubelet has turned out to be elsewhere, and no reconcile looks here any more.
            host.remove(&old.path).ok();
        }
        let mut cause = None;
        if let (Some(path), None) = (wanted, &socket) {
            service.registration.send_replace(None);
            let started = SocketServer::start(host, &path, service.routes());
            let deadline = Instant::now() + GRACE_PERIOD;
            match started {
                Ok(served) => socket = Some(Socket { path, served, deadline }),
                Err(error) => cause = Some(format!("cannot make {}: {error}", path.display())),
            }
        }
        let mut overdue_at = None;
        match (&socket, statuses.borrow_and_update().clone()) {
            (None, _) => {}
            (_, Some(status)) if status.plugin_registered => {}
            (_, Some(status)) => cause = Some(format!("it refuses: {}", status.error)),
            (Some(Socket { path, deadline, .. }), None) => match *deadline > Instant::now() {
                true => overdue_at = Some(*deadline),
                false => cause = Some(format!("it has not called {}", path.display())),
            },
        }
        let failure = cause.as_deref().map(not_registered);
        let current: Vec<_> = failure.into_iter().chain(directory_watch.finding()).collect();
        if std::mem::replace(&mut findings, current) != findings {
            events.send(Event::Findings(findings.clone())).ok();
        }
        tokio::select! {
            changed = state.changed() => if changed.is_err() { return },
            _ = statuses.changed() => {}
            () = directory_watch.change() => {}
            () = or_never(overdue_at.map(sleep_until)) => {}
        }
    }
}

fn not_registered(cause: &str) -> Finding {
    Code::NotRegistered.warning(
        format!("the kubelet does not have the DRA driver {DOMAIN} yet: {cause}"),
        "see that a kubelet of 1.34 or later runs, and check `kubelet_root`; before the kubelet \
         has started, this is normal",
    )
}
