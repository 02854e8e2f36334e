//! The chart's DaemonSets, as its uninstall hooks see them.

use serde_json::Value;

use super::{Failure, Server};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Rollout {
    Absent,
    /// Its controller has not counted the nodes yet.
    Unseen,
    Ready {
        ready: u64,
        nodes: u64,
    },
}

impl Server {
    /// `name` is looked up in the pod's own namespace.
    pub async fn rollout(&self, name: &str) -> Result<Rollout, Failure> {
        let namespace = self.client.default_namespace();
        let path = format!("/apis/apps/v1/namespaces/{namespace}/daemonsets/{name}");
        let daemon_set = match self.get(&path).await {
            Err(Failure::NotFound(_)) => return Ok(Rollout::Absent),
            found => found?,
        };
        let number = |field| daemon_set.pointer(field).and_then(Value::as_u64).unwrap_or(0);
        if number("/status/observedGeneration") < number("/metadata/generation") {
            return Ok(Rollout::Unseen);
        }
        Ok(Rollout::Ready {
            ready: number("/status/numberReady"),
            nodes: number("/status/desiredNumberScheduled"),
        })
    }
}
