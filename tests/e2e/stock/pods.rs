//! Pods that hold a GPU, and what they must live through.

use serde_json::{Value, json};

use super::node::Node;
use crate::shell::{eventually, sh};

/// It exits if it cannot read its GPU, and when it is asked to.
const PROGRAM: &str = "head -c1 /dev/gpu || exit; until [ -e /tmp/exit ]; do sleep 0.2; done";

#[derive(Debug)]
pub struct Pod(pub String);

impl Pod {
    pub fn create(name: &str) -> Self {
        let container = json!({
            "name": "main",
            "image": "localhost/busybox:rig",
            "command": ["sh", "-c", PROGRAM],
            "resources": {"limits": {"nvidia.com/gpu": 1}},
        });
        let spec = json!({"terminationGracePeriodSeconds": 1, "containers": [container]});
        let pod =
            json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec});
        sh(&format!("kubectl create -f - <<'END'\n{pod}\nEND"));
        Self(name.into())
    }

    pub fn run(name: &str) -> Self {
        let pod = Self::create(name);
        pod.comes_to_run(0);
        pod
    }

    /// Fills the node with pods, and keeps the one that has got `share`.
    pub fn on_share(node: &Node, shares: usize, share: &str) -> Self {
        let pods: Vec<_> = (0..shares).map(|n| Self::create(&format!("job-{n}"))).collect();
        pods.iter().for_each(|pod| pod.comes_to_run(0));
        let one_more = Self::create("one-more");
        eventually("one more is refused", || {
            one_more.status()["conditions"][0]["reason"] == "Unschedulable"
        });
        one_more.delete();

        let status = node.run("status").1;
        let holders = status["gpus"][0]["holders"].as_array().unwrap();
        assert_eq!(holders.len(), shares, "{status}");
        let holder =
            holders.iter().find(|it| it["share"].as_str().unwrap().ends_with(share)).unwrap();
        let name = holder["pod"].as_str().unwrap();
        sh(&format!("kubectl delete pods --field-selector metadata.name!={name}"));
        Self(name.into())
    }

    pub fn status(&self) -> Value {
        sh(&format!("kubectl get pod {} -o json", self.0)).parse::<Value>().unwrap()["status"]
            .take()
    }

    #[track_caller]
    fn comes_to_run(&self, restarts: u64) {
        eventually(&format!("{self:?} runs after {restarts} restarts"), || {
            let container = &self.status()["containerStatuses"][0];
            container["restartCount"] == restarts && container["state"]["running"].is_object()
        });
        self.exec("head -c1 /dev/gpu");
    }

    fn exec(&self, command: &str) {
        let exec = format!("kubectl exec {} -- {command} >/dev/null && echo done || true", self.0);
        eventually(&exec, || sh(&exec) == "done");
    }

    /// Its end can cut off the command that asks for it, so that one's status does not count.
    pub fn end_container(&self) {
        sh(&format!("kubectl exec {} -- touch /tmp/exit || true", self.0));
    }

    /// The kubelet goes first: it fails a pod with a restarted container whenever its own start
    /// beats the plugin's registration, whatever the agent does.
    pub fn survives_restarts(&self, node: &Node, offered: u64) {
        sh("restart-kubelet");
        node.comes_to_offer(offered);
        self.comes_to_run(0);
        self.end_container();
        self.comes_to_run(1);
    }

    pub fn delete(self) {
        sh(&format!("kubectl delete pod {}", self.0));
    }
}
