//! A release, from `make publish` to a shared GPU.

use crate::Scenario;
use crate::agent::allocatable;
use crate::chart::{self, HELM, KUBECTL};
use crate::fake_host::mount_fake_host;
use crate::hosts::Card;
use crate::pods::{self, gpus_of, wait_for_pods};
use crate::shell::{SHIPPED, sh, wait_for_output};

pub const ALL: &[Scenario] = &[Scenario::on_node(
    "release: the published chart pulls its image, and shares a GPU",
    published,
)];

/// What `prepare` has built the chart for, in lower case.
const REGISTRY: &str = "registry.test/team";
const VERSION: &str = env!("CARGO_PKG_VERSION");

/// Starts a registry on the rig's loopback, with a certificate that Helm, skopeo and containerd trust.
fn start_registry() {
    sh("cd /run/rig
        openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=registry.test \
          -addext subjectAltName=DNS:registry.test -keyout registry.key -out registry.crt
        cp registry.crt /etc/ssl/certs/
        echo 127.0.0.1 registry.test >>/etc/hosts
        echo '{version: 0.1, storage: {inmemory: {}}, http: {addr: \"127.0.0.1:443\",
          tls: {certificate: registry.crt, key: registry.key}}}' >registry.yaml
        setsid docker-registry serve registry.yaml </dev/null &>log/registry.log &");
    wait_for_output("grep -c 'listening on' /run/rig/log/registry.log", 1);
}

/// The README's first block of commands that has `word`, for this registry.
fn from_readme(word: &str) -> String {
    let blocks = include_str!("../../README.md").split("```sh\n").skip(1);
    let mut blocks = blocks.filter_map(|block| block.split("```").next());
    blocks.find(|block| block.contains(word)).unwrap().replace("ghcr.io/OWNER", REGISTRY)
}

fn published() {
    mount_fake_host(&[&Card::t4("0000:00:04.0", 0)]);
    start_registry();
    sh(&format!("make publish DIST={SHIPPED}"));

    sh("ctr images tag localhost/busybox:rig docker.io/library/busybox:1.37");
    let notes = sh(&from_readme("helm install"));
    let manual = format!("https://example.com/gpushare-agent/blob/v{VERSION}/docs/isolation.md");
    assert!(notes.contains(&manual), "{notes}");
    allocatable("gpushare.io/nvidia", 4);
    wait_for_pods(4, 0);
    for pod in pods::running() {
        assert_eq!(gpus_of(&pod), "0000-00-04-0");
    }

    let pulled = format!("Successfully pulled image \"{REGISTRY}/gpushare-agent:{VERSION}\"");
    assert!(sh(&format!("{KUBECTL} events")).contains(&pulled));
    assert_eq!(
        sh(&format!("{HELM} list -o json | jq -r '.[] | .chart, .app_version'")),
        format!("gpushare-agent-{VERSION}\n{VERSION}")
    );
    sh("kubectl delete pods --all --now");
    chart::uninstall();
}
