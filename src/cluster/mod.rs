//! A client of the API server. Nothing else in the agent opens a network connection.

mod daemon_set;
mod failure;
mod node;
mod resources;

use std::path::PathBuf;
use std::time::Duration;
use std::{env, thread};

use hyper::header::{ACCEPT, CONTENT_TYPE};
use hyper::{Method, Request};
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Client, Config};
use serde_json::Value;
use tokio::sync::{Semaphore, oneshot};
use tokio::time::timeout;

pub use daemon_set::Rollout;
pub use failure::Failure;

const TIME_LIMIT: Duration = Duration::from_secs(10);
/// The API server records it as the author of each field that the agent writes.
const FIELD_MANAGER: &str = "gpushare-agent";
/// A credential program that hangs keeps its thread, and must not pile them up.
static THREADS: Semaphore = Semaphore::const_new(4);

/// How to reach the API server, and which Node this is.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Access {
    /// As `KUBECONFIG` lists them. Without any, the pod's service account or `~/.kube/config`.
    pub kubeconfigs: Vec<PathBuf>,
    pub node: String,
}

impl Access {
    /// Without a name, the Node is named as the kubelet would name it.
    pub fn new(kubeconfigs: &[PathBuf], node: Option<&str>) -> Self {
        let host_name = || nix::unistd::gethostname().unwrap_or_default();
        let node = node.map_or_else(|| host_name().to_string_lossy().to_lowercase(), Into::into);
        Self { kubeconfigs: kubeconfigs.to_vec(), node }
    }

    /// Runs `errand` on a thread of its own, because reading credentials can block. Each errand
    /// reads them anew, and so follows their rotation.
    pub async fn visit<T: Send + 'static>(
        self,
        errand: impl AsyncFnOnce(&Server) -> Result<T, Failure> + Send + 'static,
    ) -> Result<T, Failure> {
        let silent = || Failure::Unreachable(format!("no answer in {} s", TIME_LIMIT.as_secs()));
        let unable = |error: std::io::Error| Failure::Unreachable(error.to_string());
        let seat = THREADS.try_acquire().map_err(|_| silent())?;
        let (reply, replied) = oneshot::channel();
        let visit = move || {
            let whole = async { errand(&self.connect().await?).await };
            let limited = async { timeout(TIME_LIMIT, whole).await.map_err(|_| silent())? };
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
            reply.send(runtime.map_err(unable).and_then(|it| it.block_on(limited))).ok();
            drop(seat);
        };
        thread::Builder::new().name("cluster".into()).spawn(visit).map_err(unable)?;
        timeout(TIME_LIMIT, replied).await.ok().and_then(Result::ok).ok_or_else(silent)?
    }

    async fn connect(self) -> Result<Server, Failure> {
        let options = KubeConfigOptions::default();
        let mut config = if !self.kubeconfigs.is_empty() {
            let merged = self.kubeconfigs.iter().try_fold(Kubeconfig::default(), |all, file| {
                all.merge(Kubeconfig::read_from(file)?)
            });
            let merged = merged.map_err(Failure::credentials)?;
            Config::from_custom_kubeconfig(merged, &options).await.map_err(Failure::credentials)?
        } else if env::var_os("KUBERNETES_SERVICE_HOST").is_some() {
            Config::incluster().map_err(Failure::credentials)?
        } else {
            Config::from_kubeconfig(&options).await.map_err(Failure::credentials)?
        };
        // The caller tries again by itself, and should hear of a busy server meanwhile.
        config.default_retry = false;
        let client = Client::try_from(config).map_err(Failure::credentials)?;
        Ok(Server { client, node: self.node })
    }
}

pub struct Server {
    client: Client,
    node: String,
}

impl Server {
    pub fn node(&self) -> &str {
        &self.node
    }

    async fn get(&self, path: &str) -> Result<Value, Failure> {
        self.call(Method::GET, path, None).await
    }

    async fn call(
        &self,
        method: Method,
        path: &str,
        body: Option<Value>,
    ) -> Result<Value, Failure> {
        let kind = match method {
            Method::PATCH => "application/merge-patch+json",
            _ => "application/json",
        };
        let uri = match body {
            Some(_) => format!("{path}?fieldManager={FIELD_MANAGER}"),
            None => path.into(),
        };
        let request = Request::builder().method(method).uri(uri);
        let request = request.header(ACCEPT, "application/json").header(CONTENT_TYPE, kind);
        let request = request.body(body.map(|it| it.to_string().into()).unwrap_or_default());
        Ok(self.client.request(request.map_err(kube::Error::HttpError)?).await?)
    }
}
