//! Findings about what the stock plugins will, and will not, make of the shares.

use strum::VariantArray;

use super::{Limit, PLUGINS, StockPlugin, expected};
use crate::config::Settings;
use crate::model::text::listed;
use crate::model::{
    Advertise, Allocations, Code, Device, Finding, Gpu, GpuId, Level, Plugin, PluginProcess,
    Plugins, Replicas, SharedGpu, Shares, SkipReason, Skipped, Vendor, VisibleGpus,
};

const BUILTIN: &str = "`advertise = \"builtin\"` does not have this limit";

/// Returns the command that applies a patch from `packaging` to a plugin's upstream DaemonSet.
pub fn patch_command(daemon_set: &str, patch: &str) -> String {
    let patch: String = patch.lines().map(str::trim).collect();
    format!("kubectl -n kube-system patch daemonset {daemon_set} -p '{patch}'")
}

pub fn findings(
    settings: &Settings,
    shares: &Shares,
    plugins: &Plugins,
    allocations: &Allocations,
) -> Vec<Finding> {
    let mut findings = Vec::new();
    for &vendor in Vendor::VARIANTS {
        let Some(expected) = expected(vendor, plugins) else { continue };
        let stock = shares.present_of(vendor).filter(|shared| shared.advertise == Advertise::Stock);
        let running =
            plugins.running.iter().filter(|process| process.plugin.vendor == Some(vendor));
        let (plugin, stock, running) = (expected.spec(), stock.collect(), running.collect());
        let gpus = VendorGpus { vendor, shares, allocations, plugin, stock, running };
        findings.extend(gpus.ignored_but_offered());
        findings.extend(gpus.offered_twice());
        findings.extend(gpus.unhealthy_but_offered());
        findings.extend(gpus.instances_not_offered());
        if !gpus.stock.is_empty() {
            findings.extend(gpus.absent());
            findings.extend(gpus.unequal());
            findings.extend(gpus.limit(expected));
            findings.extend(gpus.running.iter().filter_map(|process| unpatched(process, settings)));
        }
    }
    findings
}

fn unpatched(process: &PluginProcess, settings: &Settings) -> Option<Finding> {
    let plugin = (process.reads_input == Some(false)).then_some(process.plugin)?;
    if process.has_stale_mount {
        return Some(Code::PluginNotPatched.warning(
            format!("{plugin} is set up to read the agent's input, but the directory that it has mounted was deleted or moved"),
            "delete its pod, so that the new one mounts the directory anew",
        ));
    }
    let fix = PLUGINS.iter().find(|other| other.spec() == plugin)?.patch_advice(settings)?;
    let input = plugin.input?.path;
    let message = format!("{plugin} runs but does not read {input}, so it does not see the shares");
    Some(Code::PluginNotPatched.warning(message, fix))
}

/// One vendor's GPUs and plugins.
struct VendorGpus<'a> {
    vendor: Vendor,
    shares: &'a Shares,
    allocations: &'a Allocations,
    /// The plugin that such a node usually runs.
    plugin: Plugin,
    /// The present GPUs in `stock` mode.
    stock: Vec<&'a SharedGpu>,
    running: Vec<&'a PluginProcess>,
}

impl VendorGpus<'_> {
    /// Reports a missing plugin, unless one that the agent does not know offers the GPUs.
    fn absent(&self) -> Option<Finding> {
        let is_offered =
            self.stock.iter().any(|shared| self.allocations.advertised(shared) > Some(0));
        let message =
            format!("{} is not running, so nothing offers the shares to pods", self.plugin);
        let remedy = self.plugin.start_advice;
        let fix = format!(
            "{remedy}, or do without it by `advertise = \"builtin\"`; before the kubelet has started, this is normal"
        );
        (self.running.is_empty() && !is_offered).then(|| Code::NoPlugin.warning(message, fix))
    }

    fn unequal(&self) -> Option<Finding> {
        let lowest = self.stock.iter().map(|shared| shared.count).min();
        let count = match self.shares.replicas_of(self.vendor) {
            _ if self.plugin.has_count_per_gpu => return None,
            _ if self.plugin.count_flag.is_some() => lowest?,
            Replicas::Each(count) => count,
            Replicas::Unwanted | Replicas::Undecided => return None,
        };
        let others = self.shares.present_of(self.vendor);
        // A resource of MIG instances has a count of its own.
        let given = |shared: &SharedGpu| match shared.stock_resource.as_deref()
            == self.plugin.resource
            || shared.gpu.mig.is_none()
        {
            true => Some(count),
            false => self
                .stock
                .iter()
                .filter(|other| other.stock_resource == shared.stock_resource)
                .map(|other| other.count)
                .min(),
        };
        let others = others.filter(|shared| {
            given(shared).is_some_and(|given| given != shared.count) && !shared.advertise.is_own()
        });
        let others =
            listed(others.map(|shared| format!("{} wants {}", shared.gpu.id, shared.count)));
        // The count is lower on purpose while pods of another mode hold shares.
        let is_lowered = self.stock.iter().any(|shared| shared.held_in_other_modes > 0);
        let message =
            format!("{} takes one count for all GPUs, {count}, but {others}", self.plugin);
        let fix = format!("give these GPUs the same count; {BUILTIN}");
        (!others.is_empty() && !is_lowered).then(|| Code::UnequalShares.warning(message, fix))
    }

    fn limit(&self, plugin: &dyn StockPlugin) -> Option<Finding> {
        self.stock.iter().find(|shared| shared.count != 1)?;
        let Limit { what, advice } = plugin.limit(&self.stock)?;
        let message = format!("{} {what}", self.plugin);
        Some(Code::PluginLimit.info(message, format!("{advice}; {BUILTIN}")))
    }

    /// Reports an ignored GPU that a plugin may offer. It is an error if the kubelet lists the GPU
    /// or, without the kubelet's list, if a plugin runs that has no way to leave the GPU out.
    fn ignored_but_offered(&self) -> Option<Finding> {
        let is_shared = |gpu| self.shares.present().any(|shared| shared.gpu.id == gpu);
        let ignored = self.shares.skipped.iter().filter(|device| {
            device.reason == SkipReason::Ignored
                && device.vendor == Some(self.vendor)
                && self.kubelet_lists(|gpu| gpu.pci == device.pci && !is_shared(gpu)) != Some(false)
        });
        let name = |device: &Skipped| match self
            .shares
            .present()
            .any(|shared| shared.gpu.id.pci == device.pci)
        {
            true => format!("{} (a MIG instance of it)", device.pci),
            false => device.pci.to_string(),
        };
        let ignored = listed(ignored.map(name));
        // An input that leaves the GPU out has it listed only until the plugin has restarted.
        let is_confirmed = self.allocations.offered.is_some() && !self.plugin.has_count_per_gpu;
        let mut whole = self.shares.unshared.iter().filter(|shared| shared.gpu.skip.is_none());
        let is_sure = whole.any(|shared| self.is_surely_offered(&shared.gpu));
        let (level, verb) = match is_confirmed || is_sure {
            _ if ignored.is_empty() => return None,
            true => (Level::Error, "offers"),
            false if self.stock.is_empty() || self.plugin.has_count_per_gpu => return None,
            false => (Level::Warning, "may offer"),
        };
        let plugin = self.running.first().map_or(self.plugin, |process| process.plugin);
        let message = format!("{plugin} {verb} GPU {ignored} to pods, although a rule ignores it");
        let fix = format!("hide the GPU from the plugin as docs/plugins.md says; {BUILTIN}");
        Some(Code::IgnoredGpuOffered.at(level, message, fix))
    }

    /// Reports a GPU that both the agent and a plugin offer. This goes by the kubelet's list if
    /// there is one, and else by whether a plugin runs that cannot leave the GPU out.
    fn offered_twice(&self) -> Option<Finding> {
        let is_offered = |shared: &&SharedGpu| {
            let is_listed = self.kubelet_lists(|gpu| gpu == shared.gpu.id);
            is_listed.unwrap_or_else(|| self.is_surely_offered(&shared.gpu))
        };
        let own = self.shares.present_of(self.vendor).filter(|shared| shared.advertise.is_own());
        let gpus = listed(own.filter(is_offered).map(|shared| shared.gpu.id));
        let plugin = self.running.first().filter(|_| !gpus.is_empty())?.plugin;
        let message = format!("{plugin} offers GPU {gpus}, which is the agent's to offer");
        let fix = format!(
            "hide the GPU from it as docs/plugins.md says, or take it off this node: {}",
            plugin.stop_advice
        );
        Some(Code::PluginConflict.error(message, fix))
    }

    /// Reports a faulty GPU whose free shares the agent cannot take off offer.
    fn unhealthy_but_offered(&self) -> Option<Finding> {
        let is_held = |device: &Device| {
            self.allocations.holders.iter().any(|holder| holder.device == *device)
        };
        let is_offered = |shared: &&SharedGpu| match &self.allocations.offered {
            Some(offered) => offered.of(Some(shared.gpu.id)).iter().any(|device| !is_held(device)),
            None => !self.plugin.has_count_per_gpu,
        };
        let of_plugins =
            self.shares.present_of(self.vendor).filter(|shared| !shared.advertise.is_own());
        let faulty = of_plugins.filter(|shared| shared.unhealthy_reason().is_some());
        let gpus = listed(faulty.filter(is_offered).map(|shared| shared.gpu.id));
        let verb =
            if self.allocations.offered.is_some() { "still offers" } else { "may still offer" };
        let plugin = self.running.first().map_or(self.plugin, |process| process.plugin);
        let message = format!("{plugin} {verb} GPU {gpus} to pods, although it is unhealthy");
        let fix =
            format!("keep new pods off with `kubectl cordon` until the GPU is mended; {BUILTIN}");
        (!gpus.is_empty()).then(|| Code::UnhealthyGpuOffered.warning(message, fix))
    }

    /// Reports MIG instances of which the kubelet lists fewer shares than a plugin could offer.
    fn instances_not_offered(&self) -> Option<Finding> {
        let is_short = |shared: &&SharedGpu| match shared.advertise {
            Advertise::Stock => {
                !self.running.is_empty()
                    && self
                        .allocations
                        .advertised(shared)
                        .is_some_and(|count| count < shared.count.min(2) as usize)
            }
            Advertise::Links => !self.running.is_empty(),
            Advertise::Builtin | Advertise::Dra => false,
        };
        let instances =
            self.shares.present_of(self.vendor).filter(|shared| shared.gpu.mig.is_some());
        let gpus = listed(instances.filter(is_short).map(|shared| shared.gpu.id));
        let message = format!("{} does not share the MIG instance {gpus}", self.plugin);
        let fix = format!("in `stock` mode, {}; {BUILTIN}", self.plugin.mig_advice);
        (!gpus.is_empty()).then(|| Code::MigNotOffered.warning(message, fix))
    }

    /// Whether the kubelet lists a matching GPU for a vendor's plugin. `None` if it gave no list.
    fn kubelet_lists(&self, matches: impl Fn(GpuId) -> bool) -> Option<bool> {
        let offered = self.allocations.offered.as_ref()?;
        let mut devices =
            offered.gpus().filter(|gpu| matches(*gpu)).flat_map(|gpu| offered.of(Some(gpu)));
        Some(devices.any(|device| device.issuer.is_some()))
    }

    /// Whether a plugin runs that cannot leave the GPU out.
    fn is_surely_offered(&self, gpu: &Gpu) -> bool {
        self.running.iter().any(|process| match &process.visible_gpus {
            _ if process.plugin.vendor != Some(gpu.vendor) => false,
            VisibleGpus::All => true,
            VisibleGpus::InDev(names) => {
                gpu.nodes.iter().any(|node| names.iter().any(|name| node.ends_with(name)))
            }
            VisibleGpus::Unknown => false,
        })
    }
}
