//! The chart and the deb, as ways to put one release in the place of another.

use std::env::current_exe;

use super::previous::{self, COMMIT};
use crate::chart::{self, HELM, KUBECTL, agent_query};
use crate::kubernetes::has_dra;
use crate::shell::{SHIPPED, eventually, sh, try_sh};
use crate::stock::plugin::{self, Supervisor};
use crate::workload::{claim_template, create};

pub trait Installer {
    /// Starts the stock plugin, and the previous release with this configuration.
    fn install_previous(config: &str) -> Self;
    fn upgrade(&self);
    fn roll_back(&self);
    /// Removes the release that is installed, which runs its `clean`.
    fn uninstall(&self);
    /// A script that applies `jq` to the JSON of that release's `status`.
    fn status_query(&self, jq: &str) -> String;
}

pub struct Chart {
    _plugin: Supervisor,
}

const IMAGE: &str = "--set image.repository=localhost/gpushare-agent,image.tag";

fn wait_for_rollout() {
    sh(&format!("{KUBECTL} rollout status daemonset/gpushare-agent --timeout 3m"));
}

impl Installer for Chart {
    fn install_previous(config: &str) -> Self {
        let (plugin, previous) = (Supervisor::start(), previous::directory());
        let has_dra = has_dra();
        sh(&format!(
            "import-image {previous}/image.tar
             {HELM} install gpushare-agent {previous}/source/packaging/chart {IMAGE}={COMMIT} \\
               --set shares=1,gke=true,nodeLabels=true,dra={has_dra} --set-file config=/dev/stdin <<'END'\n{config}\nEND"
        ));
        wait_for_rollout();
        Self { _plugin: plugin }
    }

    fn upgrade(&self) {
        chart::upgrade(&format!("{IMAGE}=dev"));
    }

    fn roll_back(&self) {
        sh(&format!("{HELM} rollback gpushare-agent"));
        wait_for_rollout();
    }

    fn uninstall(&self) {
        sh(&format!("{HELM} uninstall gpushare-agent"));
    }

    fn status_query(&self, jq: &str) -> String {
        agent_query("status", jq)
    }
}

/// The package and the stock plugin run under a real systemd, beside the node's kubelet.
pub struct Deb;

fn install_deb(directory: &str) {
    sh(&format!("in-systemd dpkg -i {directory}/*_$(dpkg --print-architecture).deb"));
}

impl Installer for Deb {
    fn install_previous(config: &str) -> Self {
        let (previous, this) = (previous::directory(), current_exe().unwrap());
        let (this, argument) = (this.display(), plugin::ARGUMENT);
        sh(&format!(
            "start-systemd {previous} {SHIPPED} {this} /home/kubernetes /run/rig/{{ca.crt,kubelet.conf}}
             in-systemd systemd-run -p Restart=always -p StartLimitIntervalSec=0 {this} {argument}"
        ));
        if has_dra() {
            let [class, _] = claim_template();
            create([class]);
        }
        install_deb(&previous);
        sh(&format!(
            "in-systemd 'cat >/etc/gpushare/config.d/node.toml' <<'END'\nnode_labels = true\n{config}\nEND
             in-systemd 'cat >/etc/systemd/system/gpushare-.service.d/api.conf' <<<$'[Service]\\nEnvironment={KUBECONFIG}'
             in-systemd 'systemctl daemon-reload; systemctl enable --now gpushare-agent'"
        ));
        Self
    }

    fn upgrade(&self) {
        install_deb(SHIPPED);
    }

    fn roll_back(&self) {
        install_deb(&previous::directory());
    }

    fn uninstall(&self) {
        // The removal is refused until the agent has evidence that the last pods have gone.
        let dry_run = format!("in-systemd {KUBECONFIG} gpushare-agent clean --dry-run");
        eventually("nothing is held", || try_sh(&dry_run).is_ok());
        sh("in-systemd dpkg --purge gpushare-agent");
        if has_dra() {
            sh("kubectl delete deviceclass gpushare.io");
        }
    }

    fn status_query(&self, jq: &str) -> String {
        format!("(in-systemd gpushare-agent status --output json || true) | jq -c '{jq}'")
    }
}

const KUBECONFIG: &str = "KUBECONFIG=/run/rig/kubelet.conf";
