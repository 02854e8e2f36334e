//! What `doctor` goes by, and what it concludes.

use std::collections::BTreeSet;
use std::path::PathBuf;

use serde::Serialize;
use strum::Display;

use super::{Output, Plugins};

/// What `doctor` knows beyond a [`Snapshot`](super::Snapshot).
#[derive(Debug, Clone, Default)]
pub struct Evidence {
    pub plugins: Plugins,
    /// Outputs that a pass would change now.
    pub outdated: BTreeSet<Output>,
    pub nvidia_links: usize,
    /// As `key=value`.
    pub labels: Vec<String>,
    /// False in a pod without `hostPID`.
    pub sees_processes: bool,
    /// Whether Node Feature Discovery's worker reads the labels file. `None` if none runs.
    pub nfd_reads_labels: Option<bool>,
    /// With `node_labels`: the keys that differ on the Node, or why it could not be read.
    pub stale_node_labels: Option<Result<Vec<String>, String>>,
    /// Device nodes that not everybody may open, each with the group that may.
    pub guarded_nodes: Vec<(PathBuf, Option<u32>)>,
}

/// One link of the chain from the PCI bus to a pod.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Check {
    pub step: &'static str,
    pub verdict: Verdict,
    /// What was seen, or why nothing could be.
    pub detail: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Display)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Verdict {
    Ok,
    Warning,
    Failed,
    NotChecked,
}
