//! What cannot be seen twice, kept until the next boot.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::config::Settings;
use crate::discover::Recall;
use crate::host::{self, DRAFT_NAME, Durability, Host};
use crate::model::{Claims, Finding, StockPlugin};
use crate::policy::{Feed, Witness};
use crate::provision::{Ledger, Names, claims};

const FILE: &str = "/run/gpushare/memory.json";

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Memory {
    pub recall: Recall,
    pub names: Names,
    pub witness: Witness,
    /// A copy, so that a ledger which is lost comes back whole.
    pub ledger: Ledger,
    /// A copy too.
    pub claims: Claims,
    /// Whether the API server may hold ResourceSlices of this node.
    pub has_slices: bool,
    pub feeds: BTreeMap<StockPlugin, Feed>,
    /// Plugins whose input may have changed without their [`Feed`] having heard of it.
    pub unsettled: BTreeSet<StockPlugin>,
    /// Whether the node has counted as GKE. Its plugin's socket goes with each kubelet restart.
    pub on_gke: bool,
    /// Of the last pass.
    pub settings: Option<Settings>,
    /// Those of the last pass's findings that only a pass can make.
    pub findings: Vec<Finding>,
}

impl Memory {
    /// One that cannot be read is an empty one, as after a boot.
    pub fn load(host: &Host) -> Self {
        let content = host.own_file(FILE).ok().flatten();
        content.and_then(|content| serde_json::from_slice(&content).ok()).unwrap_or_default()
    }

    /// The record or, if that is lost, this boot's copy.
    pub fn known_claims(&self, host: &Host) -> Result<Claims, Finding> {
        Ok(claims::load(host)?.unwrap_or_else(|| self.claims.clone()))
    }

    /// Writes only if the file would change.
    pub fn save(&self, host: &Host) -> host::Result<()> {
        let file = Path::new(FILE);
        let json =
            serde_json::to_vec(self).map_err(|it| host::Error::new("write", file, it.into()))?;
        match host.own_file(file) {
            Ok(Some(stored)) if stored == json => host.remove(&file.with_file_name(DRAFT_NAME)),
            _ => host.write(file, &json, Durability::Cached),
        }
    }

    pub fn erase(host: &Host) -> host::Result<()> {
        host.remove(&Path::new(FILE).with_file_name(DRAFT_NAME))?;
        host.remove(Path::new(FILE))
    }
}
