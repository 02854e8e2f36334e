//! What the agent made outside /dev, and what stood there before.
//!
//! Every later release must open this format: see `docs/files.md`.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::gke::Edit;
use crate::host::{self, Durability, Host};
use crate::model::{Code, Finding};

pub const FILE: &str = "/var/lib/gpushare/state.json";
const VERSION: u64 = 1;

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ledger {
    /// System folders that did not exist.
    pub folders: BTreeSet<PathBuf>,
    pub files: BTreeSet<PathBuf>,
    /// Oldest first. There is more than one only while it is open which of them is on disk.
    pub gke_config: Vec<Edit>,
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u64,
    #[serde(flatten)]
    content: T,
}

/// The ledger on disk. One that cannot be used is never written over.
pub type StoredLedger = Result<Option<Ledger>, Finding>;

impl Ledger {
    pub fn load(host: &Host) -> StoredLedger {
        let unusable = |cause: String, fix: &str| {
            let message = format!(
                "{cause}; until that is mended, `clean` cannot finish and GKE's file is left alone"
            );
            Code::LedgerUnusable.error(message, fix)
        };
        let garbled = |error: serde_json::Error| {
            let fix = "move it away: the agent then writes it anew from its copy, if it has \
                 made one in this boot";
            unusable(format!("the ledger {FILE} is garbled ({error})"), fix)
        };
        let content = host.own_file(FILE).map_err(|it| unusable(it.to_string(), &it.fix()))?;
        let Some(content) = content else { return Ok(None) };
        let any: Versioned<serde_json::Value> =
            serde_json::from_slice(&content).map_err(garbled)?;
        if any.version != VERSION {
            return Err(unusable(
                format!(
                    "the ledger {FILE} has format {}, and this release knows {VERSION}",
                    any.version
                ),
                "use the newer release that wrote it; run its `clean` before going back to this \
                 one",
            ));
        }
        serde_json::from_value(any.content).map(Some).map_err(garbled)
    }

    /// The finding for a ledger that should be there and is not. `copy` is this boot's.
    pub fn lost(copy: &Self) -> Finding {
        let (outcome, fix) = match *copy == Self::default() {
            false => {
                ("the copy from earlier in this boot takes its place", "find out what deletes it")
            }
            true => (
                "the agent knows its own files without it, but on GKE not what gpu_config.json \
                 first held",
                "if the sharing keys in that file are the agent's, take them out by hand",
            ),
        };
        Code::LedgerLost.warning(format!("the ledger {FILE} is missing; {outcome}"), fix)
    }

    pub fn save(&self, host: &Host) -> host::Result<()> {
        let file = Path::new(FILE);
        let json = serde_json::to_vec_pretty(&Versioned { version: VERSION, content: self });
        let mut json = json.map_err(|error| host::Error::new("write", file, error.into()))?;
        json.push(b'\n');
        host.make_parents(file)?;
        host.write(file, &json, Durability::Synced)
    }

    /// True of the host before, during and after the changes that lead from `self` to `next`.
    pub fn spanning(&self, next: &Self) -> Self {
        let earlier = self.gke_config.iter().filter(|edit| !next.gke_config.contains(edit));
        Self {
            folders: &self.folders | &next.folders,
            files: &self.files | &next.files,
            gke_config: earlier.chain(&next.gke_config).cloned().collect(),
        }
    }
}
