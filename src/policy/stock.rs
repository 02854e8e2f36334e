//! What the stock plugins will, and will not, make of the shares.

use strum::VariantArray;

use crate::config::Settings;
use crate::model::text::listed;
use crate::model::{
    Advertise, Allotment, Code, Finding, Level, PluginProcess, Plugins, Replicas, Shares,
    SkipReason, StockPlugin, Vendor,
};

const BUILTIN: &str = "the planned `builtin` mode will not have this limit";

pub fn plugin_findings(settings: &Settings, shares: &Shares, plugins: &Plugins) -> Vec<Finding> {
    let mut findings = Vec::new();
    for &vendor in Vendor::VARIANTS {
        let stock = shares.healthy_of(vendor).filter(|it| it.advertise == Advertise::Stock);
        let node = Node {
            settings,
            shares,
            plugin: match vendor {
                Vendor::Nvidia if plugins.on_gke => StockPlugin::Gke,
                Vendor::Nvidia => StockPlugin::Nvidia,
                Vendor::Amd => StockPlugin::Rocm,
                Vendor::Intel => StockPlugin::Intel,
            },
            stock: stock.collect(),
            running: plugins.running.iter().filter(|it| it.plugin.vendor() == vendor).collect(),
        };
        findings.extend(node.ignored_but_offered());
        if !node.stock.is_empty() {
            findings.extend([node.absent(), node.unequal(), node.limit()].into_iter().flatten());
            findings.extend(node.unpatched());
        }
    }
    findings
}

/// One vendor's GPUs and plugins.
struct Node<'a> {
    settings: &'a Settings,
    shares: &'a Shares,
    /// The plugin that such a node usually runs.
    plugin: StockPlugin,
    stock: Vec<&'a Allotment>,
    running: Vec<&'a PluginProcess>,
}

impl Node<'_> {
    fn absent(&self) -> Option<Finding> {
        self.running.is_empty().then(|| {
            Code::NoPlugin.warning(
                format!("{} is not running, so nothing offers the shares to pods", self.plugin),
                "deploy it as docs/plugins.md says; before the kubelet has started, this is normal",
            )
        })
    }

    fn unpatched(&self) -> impl Iterator<Item = Finding> {
        let deaf = self.running.iter().filter(|process| process.reads_input == Some(false));
        deaf.filter_map(|&&PluginProcess { plugin, .. }| {
            let input = match plugin {
                StockPlugin::Gke => StockPlugin::GKE_INPUT,
                StockPlugin::Nvidia if !self.settings.nvidia_config_label => {
                    StockPlugin::NVIDIA_INPUT
                }
                StockPlugin::Rocm => StockPlugin::ROCM_INPUT,
                StockPlugin::Nvidia | StockPlugin::Intel => return None,
            };
            Some(Code::PluginNotPatched.warning(
                format!("{plugin} runs but does not read {input}, so it does not see the shares"),
                "mount that input into its pod as docs/plugins.md says",
            ))
        })
    }

    /// ROCm's view has a count for each GPU. The other plugins take one for all.
    fn unequal(&self) -> Option<Finding> {
        let count = match (self.plugin, self.shares.nvidia_replicas) {
            (StockPlugin::Gke | StockPlugin::Nvidia, Replicas::Each(count)) => count,
            (StockPlugin::Intel, _) => self.smallest(),
            _ => return None,
        };
        let others = self.shares.healthy_of(self.plugin.vendor()).filter(|it| it.count != count);
        let others = listed(others.map(|it| format!("{} wants {}", it.gpu.id, it.count)));
        (!others.is_empty()).then(|| {
            Code::UnequalShares.warning(
                format!("{} takes one count for all GPUs, {count}, but {others}", self.plugin),
                format!("give these GPUs the same count; {BUILTIN}"),
            )
        })
    }

    fn limit(&self) -> Option<Finding> {
        let (limit, advice) = match self.plugin {
            _ if self.stock.iter().all(|allotment| allotment.count == 1) => return None,
            StockPlugin::Gke => (
                "refuses a container that asks for more than one shared GPU",
                "ask for `nvidia.com/gpu: 1`".into(),
            ),
            StockPlugin::Rocm if self.stock.len() > 1 => (
                "fills one GPU with pods before it uses the next",
                "keep the count as low as one GPU can bear".into(),
            ),
            StockPlugin::Intel => (
                "reads nothing that the agent can write",
                format!("start it with -shared-dev-num={}", self.smallest()),
            ),
            StockPlugin::Nvidia | StockPlugin::Rocm => return None,
        };
        Some(
            Code::PluginLimit
                .info(format!("{} {limit}", self.plugin), format!("{advice}; {BUILTIN}")),
        )
    }

    /// An error only where a plugin is seen that has no way to leave the GPU out.
    fn ignored_but_offered(&self) -> Option<Finding> {
        let vendor = Some(self.plugin.vendor());
        let ignored = self.shares.skipped.iter().filter(|it| it.reason == SkipReason::Ignored);
        let ignored = listed(ignored.filter(|it| it.vendor == vendor).map(|it| it.pci));
        let offers_all = |process: &&&PluginProcess| match process.plugin {
            StockPlugin::Rocm => process.reads_input == Some(false),
            _ => process.id.is_some() && !process.filters_gpus,
        };
        let (level, plugin, verb) = match self.running.iter().find(offers_all) {
            _ if ignored.is_empty() => return None,
            Some(process) => (Level::Error, process.plugin, "offers"),
            None if self.stock.is_empty() || self.plugin == StockPlugin::Rocm => return None,
            None => (Level::Warning, self.plugin, "may offer"),
        };
        Some(Code::IgnoredGpuOffered.at(
            level,
            format!("{plugin} finds GPUs by itself, and {verb} the ignored GPU {ignored} too"),
            format!("hide the GPU from the plugin as docs/plugins.md says; {BUILTIN}"),
        ))
    }

    fn smallest(&self) -> u32 {
        self.stock.iter().map(|allotment| allotment.count).min().unwrap_or(1)
    }
}
