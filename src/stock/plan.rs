//! What planning has in common for all plugins' inputs. Only [`Inputs::read`] touches the host.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::rc::Rc;

use super::replicas::{self, Counts, Replication};
use super::{PLUGINS, inputs};
use crate::config::Settings;
use crate::host::{self, Host, TreeCache};
use crate::model::{
    Code, Entry, Holder, InputKind, Output, Plugin, PluginInput, Plugins, Tree, diff,
};
use crate::provision::Planner;

/// What is at an input's path, if anything.
type Existing = host::Result<Option<Rc<Tree>>>;

/// The current content of each plugin's input.
#[derive(Debug)]
pub struct Inputs(BTreeMap<&'static PluginInput, Existing>);

impl Inputs {
    pub fn read(host: &Host, trees: &mut TreeCache) -> Self {
        let mut read = |PluginInput { path, kind, .. }: &PluginInput| match kind {
            InputKind::Directory { .. } => host.tree(path, trees),
            InputKind::OwnFile | InputKind::ForeignFile => Ok(host.entry(path)?.map(Tree::leaf)),
        };
        Self(inputs().into_iter().map(|input| (input, read(input))).collect())
    }
}

/// What a plugin's plan depends on, besides what every output's does.
#[derive(Clone, Copy)]
pub struct Context<'a> {
    pub settings: &'a Settings,
    pub plugins: &'a Plugins,
    pub inputs: &'a Inputs,
    /// Whether a foreign file was rewritten at this boot, which voids the ledger's edits.
    pub is_foreign_file_new: bool,
}

pub type PlannedInputs = BTreeMap<Plugin, PlannedInput>;

/// What the plan means for one plugin.
#[derive(Debug, Default)]
pub struct PlannedInput {
    /// Inputs that mean the same to the plugin have the same fingerprint. `None` if not planned.
    pub fingerprint: Option<u64>,
    /// The pods that would lose their device if the plugin read its input now.
    pub pods_at_risk: BTreeSet<String>,
    /// Whether an input that is no longer wanted stays, because the plugin may still read it.
    pub is_left_behind: bool,
}

pub fn plan<'a>(outputs: &mut Planner<'a>, context: Context<'a>) -> PlannedInputs {
    let plan_one = |plugin: &&dyn super::StockPlugin| {
        let (input, existing) = context.inputs.0.get_key_value(plugin.spec().input?)?;
        let planned = PlannedInput::default();
        let mut planner =
            InputPlanner { outputs, context, plugin: plugin.spec(), input, existing, planned };
        plugin.plan(&mut planner);
        Some((plugin.spec(), planner.planned))
    };
    PLUGINS.iter().filter_map(plan_one).collect()
}

/// The planner of all outputs, with what one plugin needs of it.
pub struct InputPlanner<'p, 'a> {
    pub outputs: &'p mut Planner<'a>,
    pub context: Context<'a>,
    plugin: Plugin,
    input: &'static PluginInput,
    existing: &'a Existing,
    planned: PlannedInput,
}

/// What an input offers for now.
pub struct Settled {
    pub replication: Replication,
    /// Whether the wanted count waits for pods, or for the kubelet.
    pub is_waiting: bool,
}

impl<'a> InputPlanner<'_, 'a> {
    pub fn output(&self) -> Output {
        Output::Input(self.input)
    }

    /// Returns whether the input could be read, and adds a finding if not.
    pub fn is_readable(&mut self) -> bool {
        self.outputs.readable(self.output(), self.existing).is_some()
    }

    /// Returns what is at the input's path.
    pub fn tree(&self) -> Option<&'a Tree> {
        self.existing.as_ref().ok()?.as_deref()
    }

    /// Plans to make an input that is a directory `wanted`, or to remove it.
    pub fn put_tree(&mut self, wanted: Option<&Tree>) {
        let mut changes = diff(self.output(), self.input.path, self.tree(), wanted);
        self.outputs.plan.changes.append(&mut changes);
    }

    /// Returns the existing entry at the input's own path.
    pub fn file(&self) -> Option<&'a Entry> {
        Some(&self.tree()?.entry)
    }

    pub fn holders(&self) -> Vec<&'a Holder> {
        let holders = self.outputs.holders.iter();
        holders.filter(|holder| holder.device.issuer == Some(self.plugin)).collect()
    }

    /// Decides what an `output` with one count for all GPUs offers, keeping every held device.
    pub fn settle(&mut self, output: Output, holders: &[&Holder], counts: Counts) -> Settled {
        let (replication, at_risk) = replicas::settle(counts, holders);
        if !at_risk.is_empty() {
            self.outputs.hold_back(output, at_risk);
            return Settled { replication, is_waiting: true };
        }
        let drops_ids = !replicas::keeps_ids(counts.current, replication);
        let is_waiting = drops_ids && self.outputs.awaits_answer(output);
        Settled { replication: if is_waiting { counts.current } else { replication }, is_waiting }
    }

    /// Notes what the plugin would offer of each holder's resource once it has read its input.
    pub fn will_offer(&mut self, replication_for: impl Fn(&Holder) -> Replication) {
        // A device that the kubelet no longer lists is lost already.
        let offered = self.outputs.request.allocations.offered.as_ref();
        let mut at_risk = self.holders();
        at_risk.retain(|holder| !replicas::covers(replication_for(holder), holder));
        at_risk.retain(|holder| {
            offered.is_none_or(|devices| devices.of(holder.device.gpu).contains(&holder.device))
        });
        self.planned.pods_at_risk = at_risk.into_iter().map(Holder::pod).collect();
    }

    /// Whether the plugin may still read its input; if so, this adds a finding. A plugin fails
    /// without the input that it was patched to read, so the input then stays, without sharing.
    pub fn is_still_read(&mut self) -> bool {
        let (plugins, plugin, path) = (self.context.plugins, self.plugin, self.input.path);
        // A plugin that is restarting just now shows only in the pods that it has served.
        let is_read = plugins.readers(plugin).next().is_some()
            || (!plugins.runs(plugin) && !self.holders().is_empty());
        self.planned.is_left_behind = is_read;
        let message =
            format!("{path} stays, with no sharing in it, because {plugin} may still read it");
        let fix = "take the mount out of the plugin's DaemonSet, then run the same command again";
        self.outputs.report(is_read.then(|| Code::InputLeftBehind.warning(message, fix)));
        is_read
    }

    /// The plugin is reloaded when this `meaning` of its input changes.
    pub fn fingerprint(&mut self, meaning: &impl Hash) {
        let mut hasher = DefaultHasher::new();
        meaning.hash(&mut hasher);
        self.planned.fingerprint = Some(hasher.finish());
    }
}
