//! From what is wanted and what was found to a list of changes.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};

use super::fanout::{Dev, LinkNames};
use super::{Found, Ledger, aliases, gke, labels, nvidia, rocm, write_failed};
use crate::host;
use crate::model::{
    Advertise, Allotment, Change, Code, Entry, Finding, Inventory, Output, Plugins, Replicas,
    Shares, SkipReason, StockPlugin, Tree, Vendor,
};

#[derive(Debug)]
pub struct Request<'a> {
    pub inventory: &'a Inventory,
    pub shares: &'a Shares,
    pub plugins: &'a Plugins,
    /// `None` if there is one that cannot be used.
    pub ledger: Option<&'a Ledger>,
    pub force: bool,
    pub nvidia_config_label: bool,
    /// Whether this is `clean`, which keeps no empty folders and has no advice on sharing.
    pub cleaning: bool,
}

#[derive(Debug, Default)]
pub struct Plan {
    /// In the order in which they are safe to make.
    pub changes: Vec<Change>,
    pub findings: Vec<Finding>,
    /// The ledger once all changes are made.
    pub ledger: Ledger,
    pub link_names: LinkNames,
    /// What each plugin's input will mean to it.
    pub fingerprints: BTreeMap<StockPlugin, u64>,
}

impl Plan {
    pub fn new(request: &Request, found: &Found, link_names: &LinkNames) -> Self {
        let ledger = request.ledger.cloned().unwrap_or_default();
        let mut plan = Self { ledger, link_names: link_names.clone(), ..Self::default() };
        plan.dev(request, found);
        plan.gke_config(request, found);
        plan.nvidia_config(request, found);
        plan.rocm_view(request, found);
        plan.labels(request, found);
        plan
    }

    /// Links go before their aliases do and come after them, so that none dangles on the way.
    fn dev(&mut self, request: &Request, found: &Found) {
        let nvidia = || request.shares.healthy_of(Vendor::Nvidia);
        let mut links = Vec::new();
        if let Some(occupants) = self.readable(Output::FanOut, &found.nvidia_names) {
            let dev = Dev { occupants, reserved: &request.inventory.nvidia_minors };
            let (linked, unlinked): (Vec<_>, Vec<_>) = nvidia()
                .partition(|it| it.advertise == Advertise::Links || !request.plugins.on_gke);
            links =
                diff(Output::FanOut, &dev.our_links(), &dev.wanted(&linked, &mut self.link_names));
            if !request.cleaning {
                self.findings.extend(dev.findings(nvidia()));
            }
            if unlinked.iter().any(|allotment| allotment.count > 1) {
                self.findings.push(Code::GkeNoLinks.info(
                    "on GKE, `stock` makes no /dev/nvidiaN links: they would multiply the count on \
                     an old plugin and keep a new one restarting",
                    "nothing to do; `--advertise links` makes them for a plugin from before April 2025",
                ));
            }
        }
        self.changes.extend(links.extract_if(.., |change| change.after.is_none()));
        if let Some(standing) = self.readable(Output::Aliases, &found.aliases) {
            let wanted = aliases::wanted(request.shares, !request.cleaning && !standing.is_empty());
            self.changes.extend(diff(Output::Aliases, standing, &wanted));
        }
        self.changes.append(&mut links);
    }

    fn gke_config(&mut self, request: &Request, found: &Found) {
        let standing = found.gke_config.as_ref().ok().and_then(Option::as_ref);
        self.fingerprint(StockPlugin::Gke, &gke::meaning(standing));
        let count = match self.gke_replicas(request, found) {
            _ if request.ledger.is_none() => return,
            Replicas::Each(count) => Some(count),
            Replicas::Unwanted if !self.ledger.gke_config.is_empty() => None,
            Replicas::Unwanted | Replicas::Undecided => return,
        };
        if self.readable(Output::GkeConfig, &found.gke_config).is_none() {
            return;
        }
        match gke::wanted(standing, &self.ledger.gke_config, count, request.force) {
            Ok(outcome) => {
                let wanted = outcome.content.map(|text| Entry::File(text.into()));
                self.fingerprint(StockPlugin::Gke, &gke::meaning(wanted.as_ref()));
                self.change(Output::GkeConfig, StockPlugin::GKE_INPUT, standing, wanted);
                self.ledger.gke_config = Vec::from_iter(outcome.edit);
                self.findings.extend(outcome.finding);
            }
            Err(finding) => self.findings.push(finding),
        }
    }

    /// An old plugin multiplies the config's count by the names in /dev, so the two never mix.
    fn gke_replicas(&mut self, request: &Request, found: &Found) -> Replicas {
        let replicas = request.shares.nvidia_replicas;
        if !request.plugins.on_gke {
            return Replicas::Unwanted;
        }
        let (Replicas::Each(2..), Ok(occupants)) = (replicas, &found.nvidia_names) else {
            return replicas;
        };
        let has_links = |it: &Allotment| it.advertise == Advertise::Links && it.count > 1;
        let dev = Dev { occupants, reserved: &request.inventory.nvidia_minors };
        let (replicas, whose, fix) = if request.shares.healthy_of(Vendor::Nvidia).any(has_links) {
            (Replicas::Unwanted, "another GPU's", "give all NVIDIA GPUs the same `advertise`")
        } else if dev.foreign_links().next().is_some() {
            let fix = "remove them once no pod uses them, or use `--advertise links`";
            (Replicas::Undecided, "someone else's", fix)
        } else {
            return replicas;
        };
        let message = format!(
            "{} does not get the count: {whose} /dev/nvidiaN links would multiply it",
            StockPlugin::GKE_INPUT
        );
        self.findings.push(Code::GkeLinksConflict.warning(message, fix));
        replicas
    }

    fn nvidia_config(&mut self, request: &Request, found: &Found) {
        let (plugin, path) = (StockPlugin::Nvidia, StockPlugin::NVIDIA_INPUT);
        let Some(standing) = self.readable(Output::NvidiaConfig, &found.nvidia_config) else {
            return;
        };
        let is_ours = self.owns(path, standing.as_ref(), nvidia::is_ours);
        let count = match request.shares.nvidia_replicas {
            Replicas::Each(count) => Some(count),
            Replicas::Undecided => return,
            Replicas::Unwanted => {
                (is_ours && standing.is_some() && self.is_still_read(request, plugin, path))
                    .then_some(1)
            }
        };
        self.fingerprint(plugin, &count);
        self.file(
            Output::NvidiaConfig,
            path,
            standing.as_ref(),
            is_ours,
            count.map(nvidia::config),
        );
    }

    fn rocm_view(&mut self, request: &Request, found: &Found) {
        let Some(standing) = self.readable(Output::RocmView, &found.rocm_view) else { return };
        let (plugin, shares) = (StockPlugin::Rocm, request.shares);
        let gpus: Option<Vec<_>> = if shares.feeds_rocm {
            let stock =
                shares.healthy_of(Vendor::Amd).filter(|it| it.advertise == Advertise::Stock);
            Some(stock.map(|it| (&it.gpu, it.count)).collect())
        } else if !standing.is_empty()
            && self.is_still_read(request, plugin, StockPlugin::ROCM_INPUT)
        {
            let is_ignored = |pci| {
                shares.skipped.iter().any(|it| it.pci == pci && it.reason == SkipReason::Ignored)
            };
            let amd = request.inventory.gpus.iter().filter(|gpu| gpu.vendor == Vendor::Amd);
            Some(amd.filter(|gpu| !is_ignored(gpu.id.pci)).map(|gpu| (gpu, 1)).collect())
        } else {
            None
        };
        let wanted = gpus.map(|gpus| rocm::view(&gpus, &found.boot_id)).unwrap_or_default();
        self.fingerprint(plugin, &wanted);
        self.changes.extend(diff(Output::RocmView, standing, &wanted));
    }

    /// A plugin fails without the input that it was patched to read, so an unshared one stays.
    fn is_still_read(&mut self, request: &Request, plugin: StockPlugin, path: &str) -> bool {
        let is_read = request.plugins.readers(plugin).next().is_some();
        self.findings.extend(is_read.then(|| {
            Code::InputLeftBehind.warning(
                format!("{path} stays, with no sharing in it, because {plugin} still reads it"),
                "take the mount out of the plugin's DaemonSet, then run the same command again",
            )
        }));
        is_read
    }

    fn labels(&mut self, request: &Request, found: &Found) {
        let (labels, finding) = labels::wanted(request.shares, request.nvidia_config_label);
        self.findings.extend(finding);
        let Some(standing) = self.readable(Output::Labels, &found.labels) else { return };
        let is_ours = self.owns(labels::FILE, standing.as_ref(), labels::is_ours);
        let content = (!labels.is_empty()).then(|| labels::for_nfd(&labels));
        self.file(Output::Labels, labels::FILE, standing.as_ref(), is_ours, content);
    }

    fn owns(&self, path: &str, standing: Option<&Entry>, looks_ours: fn(&str) -> bool) -> bool {
        match standing {
            None => true,
            Some(Entry::File(content)) => {
                self.ledger.files.contains(Path::new(path))
                    || str::from_utf8(content).is_ok_and(looks_ours)
            }
            Some(_) => false,
        }
    }

    /// Plans a file that is the agent's from first line to last.
    fn file(
        &mut self,
        output: Output,
        path: &str,
        standing: Option<&Entry>,
        is_ours: bool,
        content: Option<String>,
    ) {
        self.ledger.files.remove(Path::new(path));
        if is_ours {
            self.ledger.files.extend(content.as_ref().map(|_| PathBuf::from(path)));
            self.change(output, path, standing, content.map(|text| Entry::File(text.into())));
        } else if content.is_some() {
            self.findings.push(Code::ForeignFile.error(
                format!("the {output} cannot be written: someone else's {path} is in the way"),
                format!("move {path} away"),
            ));
        }
    }

    fn change(&mut self, output: Output, path: &str, before: Option<&Entry>, after: Option<Entry>) {
        if before != after.as_ref() {
            self.changes.push(Change { output, path: path.into(), before: before.cloned(), after });
        }
    }

    fn readable<'a, T>(&mut self, output: Output, found: &'a host::Result<T>) -> Option<&'a T> {
        found.as_ref().map_err(|error| self.findings.push(write_failed(output, error))).ok()
    }

    fn fingerprint(&mut self, plugin: StockPlugin, meaning: &impl Hash) {
        let mut hasher = DefaultHasher::new();
        meaning.hash(&mut hasher);
        self.fingerprints.insert(plugin, hasher.finish());
    }
}

/// Removals come first and from the inside out, then the rest from the outside in.
fn diff(output: Output, standing: &Tree, wanted: &Tree) -> Vec<Change> {
    let gone = standing.keys().rev().filter(|path| !wanted.contains_key(*path));
    let new = wanted.keys().filter(|path| standing.get(*path) != wanted.get(*path));
    let change = |path: &PathBuf| Change {
        output,
        path: path.clone(),
        before: standing.get(path).cloned(),
        after: wanted.get(path).cloned(),
    };
    gone.chain(new).map(change).collect()
}
