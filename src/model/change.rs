//! Files on the host, and the planned changes to them, as data.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::path::PathBuf;

use super::{InputKind, Plugin, PluginInput};

/// What exists at a path.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum Entry {
    Directory,
    Symlink(PathBuf),
    File(Vec<u8>),
    /// A directory that only its owner may enter.
    PrivateDirectory,
    /// A world-accessible device node and its number. Without a number it is an empty file.
    OpenNode(Option<u64>),
    /// Any other device node, a socket, a FIFO or an oversized file. The agent never makes one.
    Other,
}

impl Entry {
    pub fn is_directory(&self) -> bool {
        matches!(self, Self::Directory | Self::PrivateDirectory)
    }
}

/// The things that the agent maintains on the host. Each succeeds or fails on its own.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Output {
    Aliases,
    NvidiaLinks,
    Input(&'static PluginInput),
    Labels,
    OpenNodes,
    CharLinks,
    CdiSpec,
    ClaimsSpec,
    Sockets,
    Limits,
}

impl Output {
    pub fn is_foreign_file(self) -> bool {
        matches!(self, Self::Input(PluginInput { kind: InputKind::ForeignFile, .. }))
    }

    pub fn is_one_file(self) -> bool {
        match self {
            Self::Input(input) => !matches!(input.kind, InputKind::Directory { .. }),
            other => matches!(other, Self::Labels | Self::CdiSpec | Self::ClaimsSpec),
        }
    }
}

impl fmt::Display for Output {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Aliases => "share aliases",
            Self::NvidiaLinks => "/dev/nvidiaN symlinks",
            Self::Input(input) => input.name,
            Self::Labels => "labels file",
            Self::OpenNodes => "open device nodes",
            Self::CharLinks => "/dev/char symlinks",
            Self::CdiSpec => "CDI spec",
            Self::ClaimsSpec => "CDI spec of claims",
            Self::Sockets => "sockets and device lists",
            Self::Limits => "memory limits",
        })
    }
}

/// One step of a plan. `None` means that nothing exists at the path.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Change {
    pub output: Output,
    pub path: PathBuf,
    pub before: Option<Entry>,
    pub after: Option<Entry>,
}

impl Change {
    /// Reports leave such changes out, since people care only about a directory's contents.
    pub fn is_of_a_directory(&self) -> bool {
        [&self.before, &self.after].into_iter().flatten().all(Entry::is_directory)
    }
}

/// The sum of what one or more reconciles changed.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct ChangeSummary {
    pub outputs: BTreeMap<Output, Tally>,
    pub reloaded: BTreeSet<Plugin>,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Tally {
    pub added: usize,
    pub changed: usize,
    pub removed: usize,
}

impl ChangeSummary {
    pub fn of(changes: &[&Change], reloaded: BTreeSet<Plugin>) -> Self {
        let mut outputs: BTreeMap<_, Tally> = BTreeMap::new();
        for change in changes {
            let tally = outputs.entry(change.output).or_default();
            match (&change.before, &change.after) {
                _ if change.is_of_a_directory() => {}
                (None, _) => tally.added += 1,
                (_, None) => tally.removed += 1,
                _ => tally.changed += 1,
            }
        }
        Self { outputs, reloaded }
    }

    pub fn add(&mut self, more: &Self) {
        for (output, more) in &more.outputs {
            let tally = self.outputs.entry(*output).or_default();
            tally.added += more.added;
            tally.changed += more.changed;
            tally.removed += more.removed;
        }
        self.reloaded.extend(&more.reloaded);
    }
}
