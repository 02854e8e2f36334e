//! Serves one resource's socket, and keeps it registered with the kubelet.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, timeout};
use tonic::service::Routes;
use tracing::info;

use super::api::device_plugin_server::DevicePluginServer;
use super::api::registration_client::RegistrationClient;
use super::service::{OPTIONS, Service, Streams};
use super::sockets::socket_of;
use super::{Context, DeviceLists, Event, api};
use crate::host::{FileStamp, Host};
use crate::kubelet::{SocketServer, channel, connect};
use crate::model::{Code, Finding, PLUGIN_SOCKETS};
use crate::watch::{Backoff, Throttle};

const TIME_LIMIT: Duration = Duration::from_secs(5);
/// This keeps the agent from registering in a tight loop with a kubelet that closes every stream.
const MIN_PAUSE: Duration = Duration::from_millis(100);
/// A kubelet that restarts is back within this time, so a shorter failure raises no finding.
const GRACE_PERIOD: Duration = Duration::from_secs(1);

/// Why the kubelet does not have a resource.
#[derive(Debug, thiserror::Error)]
enum Error {
    #[error("cannot make {}: {cause}", path.display())]
    Listen { path: PathBuf, cause: io::Error },
    #[error("cannot reach its socket: {0}")]
    Connect(#[from] io::Error),
    #[error("it does not answer")]
    Timeout,
    #[error("it refuses: {}", .0.message())]
    Refused(#[from] tonic::Status),
}

pub struct Registration {
    resource: String,
    context: Context,
    socket: Option<Socket>,
    was_contested: bool,
    /// The kubelet's socket at the last attempt. A new one is tried at once.
    kubelet: Option<FileStamp>,
    registered_at: Option<Instant>,
    retry: Backoff,
    log: Throttle,
    /// When the attempts began to fail, and the latest error.
    failure: Option<(Instant, Error)>,
}

/// A socket that is being served. Dropping it ends its streams.
struct Socket {
    served: SocketServer,
    lists: watch::Sender<Arc<DeviceLists>>,
    streams: Arc<Streams>,
}

impl Registration {
    pub fn new(resource: &str, context: &Context) -> Self {
        Self {
            resource: resource.into(),
            context: context.clone(),
            socket: None,
            was_contested: false,
            kubelet: None,
            registered_at: None,
            retry: Backoff::new(Duration::from_millis(1), Duration::from_secs(30)),
            log: Throttle::default(),
            failure: None,
        }
    }

    pub fn due_at(&self) -> Option<Instant> {
        self.retry.due_at
    }

    pub fn finding(&self) -> Option<Finding> {
        let (_, cause) =
            self.failure.as_ref().filter(|(since, _)| since.elapsed() >= GRACE_PERIOD)?;
        Some(Code::NotRegistered.warning(
            format!("the kubelet does not have {} yet: {cause}", self.resource),
            "see that the kubelet runs, and read its log; before it has started, this is normal",
        ))
    }

    /// Does whatever is due. A resource that is not in `lists` gets a last, empty device list.
    pub async fn maintain(&mut self, host: &Host, lists: &Arc<DeviceLists>) {
        let resource = lists.resources.get(&self.resource);
        // Each send has the streams build their list, and every admission wakes this loop.
        if let Some(socket) = &self.socket
            && !Arc::ptr_eq(&socket.lists.borrow(), lists)
        {
            socket.lists.send_replace(Arc::clone(lists));
        }
        // The socket is kept, since closing our stream would close the rival's too.
        if resource.is_some_and(|resource| resource.is_contested) {
            // Likewise the rival's exit closes our stream, which may be the only sign of it.
            if self.socket.as_ref().is_some_and(|socket| socket.streams.take_closing()) {
                self.context.events.send(Event::ConflictMayBeOver).ok();
            }
            (self.was_contested, self.failure) = (true, None);
            return self.retry.reset();
        }
        let was_contested = std::mem::take(&mut self.was_contested);
        if self.socket.take_if(|socket| was_contested || !socket.served.is_in_place(host)).is_some()
        {
            self.retry.reset();
        }
        if let Some(Socket { streams, .. }) = &self.socket {
            if streams.take_closing() {
                self.retry.due_at = self.registered_at.map(|at| at + MIN_PAUSE);
            }
            if streams.are_open() {
                return self.retry.reset();
            }
        }
        let kubelet = host.stamp(kubelet_socket());
        if std::mem::replace(&mut self.kubelet, kubelet) != kubelet {
            // It may not be listening yet, so the grace period restarts too.
            self.failure = None;
            self.retry.reset();
        }
        if resource.is_some() && self.retry.is_due() {
            self.attempt(host, lists).await;
        }
    }

    async fn attempt(&mut self, host: &Host, lists: &Arc<DeviceLists>) {
        let outcome = timeout(TIME_LIMIT, self.register(host, lists)).await;
        let now = Instant::now();
        let Err(error) = outcome.unwrap_or(Err(Error::Timeout)) else {
            if self.log.admits(&self.resource) {
                info!("registered {} with the kubelet", self.resource);
            }
            (self.registered_at, self.failure) = (Some(now), None);
            // The kubelet may have started during the attempt, and must not get a second request.
            self.kubelet = host.stamp(kubelet_socket());
            // Register again if the kubelet never opens its stream.
            self.retry.due_at = Some(now + TIME_LIMIT);
            return;
        };
        let since = self.failure.as_ref().map_or(now, |(since, _)| *since);
        let is_absent = matches!(&error, Error::Listen { cause, .. } | Error::Connect(cause)
            if matches!(cause.kind(), ErrorKind::NotFound | ErrorKind::ConnectionRefused));
        self.failure = Some((since, error));
        self.retry.grow();
        // A kubelet that starts makes a new socket, and that is an event.
        if is_absent && now - since > GRACE_PERIOD {
            self.retry.due_at = None;
        }
    }

    async fn register(&mut self, host: &Host, lists: &Arc<DeviceLists>) -> Result<(), Error> {
        let path = socket_of(&self.resource);
        if self.socket.is_none() {
            let (lists, updates) = watch::channel(Arc::clone(lists));
            let streams = Arc::new(Streams::new(&self.context.stream_changes));
            let (resource, context) = (self.resource.clone(), self.context.clone());
            let service = Service { resource, updates, streams: Arc::clone(&streams), context };
            let served =
                SocketServer::start(host, &path, Routes::new(DevicePluginServer::new(service)));
            let served = served.map_err(|cause| Error::Listen { path: path.clone(), cause })?;
            self.socket = Some(Socket { served, lists, streams });
        }
        let kubelet = connect(host, &kubelet_socket())?;
        let request = api::RegisterRequest {
            version: "v1beta1".into(),
            endpoint: path.file_name().unwrap_or_default().to_string_lossy().into(),
            resource_name: self.resource.clone(),
            options: Some(OPTIONS),
        };
        RegistrationClient::new(channel(kubelet.stream).await?).register(request).await?;
        Ok(())
    }
}

fn kubelet_socket() -> PathBuf {
    Path::new(PLUGIN_SOCKETS).join("kubelet.sock")
}
