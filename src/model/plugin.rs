//! Stock device plugins, as the rest of the agent sees them.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::Vendor;

pub type Plugin = &'static PluginSpec;

/// The facts about a stock plugin that need no code.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PluginSpec {
    /// Its name in the boot state.
    pub key: &'static str,
    /// Its name in messages.
    pub name: &'static str,
    /// The vendor whose GPUs it serves, or `None` if it serves any device.
    pub vendor: Option<Vendor>,
    pub socket_prefix: &'static str,
    /// Its executable's name, if the agent should scan for its processes.
    pub executable: Option<&'static str>,
    /// The resource that it advertises, if that does not depend on the GPUs.
    pub resource: Option<&'static str>,
    pub input: Option<&'static PluginInput>,
    /// Whether it reads its input again on SIGHUP. Otherwise it has to be restarted.
    pub reloads: bool,
    /// Whether its input has a count for each GPU, and so can leave one out.
    pub has_count_per_gpu: bool,
    /// The flag that sets its count, if no input does.
    pub count_flag: Option<&'static str>,
    /// Whether its device ids hold nothing of a GPU but its UUID.
    pub has_uuid_ids: bool,
    /// What to do when it is not running.
    pub start_advice: &'static str,
    /// How to take it off a node for good.
    pub stop_advice: &'static str,
    /// What it needs to offer MIG instances.
    pub mig_advice: &'static str,
}

impl PluginSpec {
    pub const DEFAULT: Self = Self {
        key: "",
        name: "",
        vendor: None,
        socket_prefix: "",
        executable: None,
        resource: None,
        input: None,
        reloads: false,
        has_count_per_gpu: false,
        count_flag: None,
        has_uuid_ids: false,
        start_advice: "deploy it with `kubectl apply`, set up as docs/plugins.md says",
        stop_advice: "delete its DaemonSet or, under an operator that would bring that back, narrow \
                      the node selector of the operator's custom resource",
        mig_advice: "",
    };
}

impl fmt::Display for PluginSpec {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.name)
    }
}

/// The file or directory that the agent writes for a plugin to read.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PluginInput {
    pub path: &'static str,
    /// Its name in messages.
    pub name: &'static str,
    pub kind: InputKind,
}

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum InputKind {
    /// A file that only the agent writes.
    OwnFile,
    /// Someone else's file. The ledger records each edit before it is made.
    ForeignFile,
    /// A directory of the agent's own. Its `watched` subdirectories are watched for changes too.
    Directory { watched: &'static [&'static str] },
}

/// A process id is reused; with the start time, in clock ticks since boot, it is unique.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProcessId {
    pub pid: i32,
    pub started: u64,
}

/// A stock plugin that is running.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct PluginProcess {
    pub plugin: Plugin,
    /// The id is `None` if the process runs in a PID namespace that the agent cannot see into.
    pub id: Option<ProcessId>,
    /// Whether it reads what the agent writes for it; `None` if that is unknown.
    pub reads_input: Option<bool>,
    /// Whether it was set up to read the input, through a mount that no longer leads there.
    pub has_stale_mount: bool,
    pub visible_gpus: VisibleGpus,
    /// The value of its [`PluginSpec::count_flag`].
    pub own_count: Option<u32>,
    /// Whether it may be another program whose executable has the same name.
    pub may_be_other_program: bool,
}

impl PluginProcess {
    /// Returns a process of which nothing is known but that it runs.
    pub fn hidden(plugin: Plugin) -> Self {
        Self {
            plugin,
            id: None,
            reads_input: None,
            has_stale_mount: false,
            visible_gpus: VisibleGpus::Unknown,
            own_count: None,
            may_be_other_program: false,
        }
    }
}

/// Which of the node's GPUs a plugin can see.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum VisibleGpus {
    All,
    /// The GPUs whose device node has one of these names in its own /dev.
    InDev(Vec<String>),
    /// The plugin's options may hide any GPU.
    Unknown,
}

/// The stock plugins of a node.
#[derive(Debug, Clone, Default)]
pub struct Plugins {
    pub on_gke: bool,
    pub running: Vec<PluginProcess>,
    pub listening: Vec<PluginSocket>,
}

/// A plugin's socket that is being listened on.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct PluginSocket {
    pub resource: String,
    pub name: String,
    pub plugin: Plugin,
    /// The listener's pid, or 0 if it is in a PID namespace that the agent cannot see into.
    pub pid: i32,
}

impl Plugins {
    pub fn runs(&self, plugin: Plugin) -> bool {
        self.running.iter().any(|process| process.plugin == plugin)
    }

    /// Returns the running plugin that has this resource name. Two with one name evict each other.
    pub fn conflicting_plugin(&self, resource: &str) -> Option<Plugin> {
        let listening = self.listening.iter().find(|socket| socket.resource == resource);
        // A plugin has no socket while it waits for the driver, or for a restarting kubelet.
        let has_no_socket =
            |plugin: &Plugin| self.listening.iter().all(|socket| socket.plugin != *plugin);
        let mut waiting = self.running.iter().map(|process| process.plugin).filter(has_no_socket);
        let waiting = waiting.find(|plugin| plugin.resource == Some(resource));
        listening.map(|socket| socket.plugin).or(waiting)
    }

    /// The processes of `plugin` that read the agent's input, or might.
    pub fn readers(&self, plugin: Plugin) -> impl Iterator<Item = &PluginProcess> {
        let processes = self.running.iter().filter(move |process| process.plugin == plugin);
        processes.filter(|process| process.reads_input != Some(false))
    }
}
