//! Pods from the shipped examples, and what they see.

use crate::shell::{attempt, eventually, gives, sh};

pub const EXAMPLES: &str = "packaging/examples";

/// Applies an example as it ships, after the `sed` script `edit`. The rig's busybox stands in.
pub fn apply(example: &str, edit: &str) {
    sh(&format!(
        "ctr images tag --force localhost/busybox:rig docker.io/library/busybox:1.37
         sed '{edit}' {EXAMPLES}/{example}.yaml | kubectl apply -f -"
    ));
}

/// A pod counts as waiting only once the scheduler has refused it.
#[track_caller]
pub fn come_to(running: usize, waiting: usize) {
    let count = |condition| format!("(map(select(.status.conditions[]? | {condition})) | length)");
    let ready = count(r#".type == "ContainersReady" and .status == "True""#);
    let refused = count(r#".reason == "Unschedulable""#);
    let script =
        format!("kubectl get pods -o json | jq -c '.items | [{ready}, {refused}, length]'");
    gives(&script, format!("[{running},{waiting},{}]", running + waiting));
}

pub fn running() -> Vec<String> {
    let names = sh("kubectl get pods --field-selector status.phase=Running -o name");
    names.lines().map(Into::into).collect()
}

/// `pod` may come with kubectl's options. A kubelet that has just started refuses for a moment.
#[track_caller]
pub fn exec(pod: &str, script: &str) -> String {
    let exec = |script: &str| format!("kubectl exec {pod} -- sh -ec '{script}'");
    eventually(&format!("{pod} runs"), || attempt(&exec("true")).is_ok());
    sh(&exec(script))
}

#[track_caller]
pub fn gpus_of(pod: &str) -> String {
    exec(pod, "echo $GPUSHARE_GPU_IDS")
}

/// Opens every GPU node that the container has, and returns their names.
#[track_caller]
pub fn opened_by(pod: &str) -> String {
    exec(
        pod,
        "for node in $(find /dev -type c | grep -E \"dri|kfd|nvidia\" | sort); do : <>$node; basename $node; done | xargs",
    )
}

/// Differs once a pod has failed, or a container has been started anew.
pub fn fingerprint() -> String {
    sh(
        "kubectl get pods -o json | jq -c '[.items[].status | .phase, .containerStatuses[]?.containerID]'",
    )
}

/// Ends the containers of every pod in the default namespace, for the kubelet to start them anew.
pub fn kill_containers() {
    let ids =
        "kubectl get pods -o json | jq -r '.items[].status.containerStatuses[]?.containerID[13:]'";
    sh(&format!("for id in $({ids}); do ctr tasks kill --signal KILL $id; done"));
}
