use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use strum::Display;

use super::StockPlugin;

/// What stands at a path.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum Entry {
    Folder,
    Link(PathBuf),
    File(Vec<u8>),
    /// A folder that only its owner may enter.
    PrivateFolder,
    /// A node that any user may open, with its device number; without one, an empty stand-in.
    Twin(Option<u64>),
    /// Any other device node, a socket, a FIFO or an oversized file: seen, never made.
    Other,
}

impl Entry {
    pub fn is_folder(&self) -> bool {
        matches!(self, Self::Folder | Self::PrivateFolder)
    }
}

/// Entries by their path on the host. A folder sorts before its contents.
pub type Tree = BTreeMap<PathBuf, Entry>;

/// The things that the agent keeps up. Each succeeds or fails on its own.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Display)]
pub enum Output {
    #[strum(to_string = "share aliases")]
    Aliases,
    #[strum(to_string = "/dev/nvidiaN links")]
    FanOut,
    #[strum(to_string = "GKE plugin config")]
    GkeConfig,
    #[strum(to_string = "NVIDIA plugin config")]
    NvidiaConfig,
    #[strum(to_string = "ROCm plugin view")]
    RocmView,
    #[strum(to_string = "labels file")]
    Labels,
    #[strum(to_string = "open twins")]
    Twins,
    #[strum(to_string = "/dev/char links")]
    CharLinks,
    #[strum(to_string = "CDI spec")]
    CdiSpec,
    #[strum(to_string = "CDI spec of claims")]
    ClaimsSpec,
    #[strum(to_string = "sockets and device lists")]
    Sockets,
}

/// One step of a plan. `None` is an empty place.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Change {
    pub output: Output,
    pub path: PathBuf,
    pub before: Option<Entry>,
    pub after: Option<Entry>,
}

impl Change {
    /// The plugin that must be told of this change.
    pub fn reader(&self) -> Option<StockPlugin> {
        match self.output {
            Output::GkeConfig => Some(StockPlugin::Gke),
            Output::NvidiaConfig => Some(StockPlugin::Nvidia),
            Output::RocmView => Some(StockPlugin::Rocm),
            // An old plugin notices a new link by itself, but goes on listing one that has gone.
            Output::FanOut if self.after.is_none() => Some(StockPlugin::Gke),
            _ => None,
        }
    }

    /// Folders only hold what a person cares to hear about.
    pub fn is_of_a_folder(&self) -> bool {
        [&self.before, &self.after].into_iter().flatten().all(Entry::is_folder)
    }
}

/// What passes did, in sum.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Work {
    pub outputs: BTreeMap<Output, Tally>,
    pub told: BTreeSet<StockPlugin>,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Tally {
    pub added: usize,
    pub changed: usize,
    pub removed: usize,
}

impl Work {
    pub fn of(changes: &[Change], told: BTreeSet<StockPlugin>) -> Self {
        let mut outputs: BTreeMap<_, Tally> = BTreeMap::new();
        for change in changes {
            let tally = outputs.entry(change.output).or_default();
            match (&change.before, &change.after) {
                _ if change.is_of_a_folder() => {}
                (None, _) => tally.added += 1,
                (_, None) => tally.removed += 1,
                _ => tally.changed += 1,
            }
        }
        Self { outputs, told }
    }

    pub fn add(&mut self, more: &Self) {
        for (output, more) in &more.outputs {
            let tally = self.outputs.entry(*output).or_default();
            tally.added += more.added;
            tally.changed += more.changed;
            tally.removed += more.removed;
        }
        self.told.extend(&more.told);
    }
}
