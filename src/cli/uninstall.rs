//! What the chart's hooks and the clean-up manifests run.

use clap::Subcommand;

use super::reply::{Context, Reply};
use crate::agent::uninstall::{self, Report, Step, Summary};
use crate::cluster::{FORCE_ANNOTATION, Failure};
use crate::model::text::{counted, printable_lines};

/// The container's own file, which the kubelet copies into the pod's status.
const TERMINATION_LOG: &str = "/dev/termination-log";

/// `agents` and `cleaners` are the names of DaemonSets.
#[derive(Debug, Subcommand)]
pub enum Hook {
    /// On a node: fail if cleaning it would take a device from a pod
    CheckNode { agents: String },
    /// On a node: clean it, once its agent has stopped
    CleanNode {
        agents: String,
        /// The agents go on elsewhere
        #[arg(long)]
        left_out: bool,
    },
    /// Check all nodes, stop the agents, and wait until all nodes are clean
    Uninstall {
        agents: String,
        cleaners: String,
        /// The agents' namespace
        #[arg(long)]
        namespace: String,
        /// What to add after a refusal
        #[arg(long)]
        advice: Option<String>,
    },
    /// Wait for the check of the nodes that an upgrade would leave out
    PreUpgrade { cleaners: String },
    /// Wait until the nodes that an upgrade has left out are clean
    PostUpgrade { cleaners: String },
}

pub async fn run(Context { host, sources, .. }: &Context, hook: &Hook) -> Reply {
    match hook {
        Hook::CheckNode { agents } => report(uninstall::check_node(host, sources, agents).await),
        Hook::CleanNode { agents, left_out } => {
            report(uninstall::clean_node(host, sources, agents, *left_out).await)
        }
        Hook::Uninstall { agents, cleaners, namespace, advice } => {
            let refusal = format!(
                "The uninstall is refused, and the agents run on. Delete such pods, or scale their \
                 workloads down, and try again. To go ahead at their cost, first run `kubectl -n {namespace} annotate daemonset \
                 {agents} {FORCE_ANNOTATION}=true`. {}",
                advice.as_deref().unwrap_or_default()
            );
            summary(uninstall::uninstall(sources, agents, cleaners).await, "Cleaned", &refusal)
        }
        Hook::PreUpgrade { cleaners } => summary(
            uninstall::await_cleaners(sources, cleaners, Step::Check).await,
            "Checked",
            "The upgrade is refused, since it would take the agents off these nodes. Delete such \
             pods, and try again. With --no-hooks it goes ahead at their cost, and cleans no node. \
             So does a rollback to this revision: always tell `helm rollback` which one you want.",
        ),
        Hook::PostUpgrade { cleaners } => summary(
            uninstall::await_cleaners(sources, cleaners, Step::Clean).await,
            "Cleaned",
            "The agents have left these nodes, which are not clean. Roll back to put them back.",
        ),
    }
}

fn report(outcome: Result<Report, Report>) -> Reply {
    let (Ok(report) | Err(report)) = &outcome;
    let message = serde_json::to_vec(report).map_err(std::io::Error::from);
    match message.and_then(|message| std::fs::write(TERMINATION_LOG, message)) {
        Ok(()) => Reply::new(format!("{}\n", report.text)).failing_if(outcome.is_err()),
        Err(error) => Reply::failure(format!("cannot write {TERMINATION_LOG}: {error}\n")),
    }
}

fn summary(outcome: Result<Summary, Failure>, verb: &str, refusal: &str) -> Reply {
    match outcome {
        Ok(Summary { nodes_done, notes, obstacles }) if obstacles.is_empty() => {
            let notes = printable_lines(&notes);
            Reply::new(format!("{notes}{verb} {}.\n", counted(nodes_done, "node")))
        }
        Ok(Summary { obstacles, .. }) => {
            Reply::failure(printable_lines(&obstacles) + refusal.trim_end() + "\n")
        }
        Err(failure) => Reply::failure(printable_lines(&[format!("error: {failure}")])),
    }
}
