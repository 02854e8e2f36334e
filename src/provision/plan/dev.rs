//! Planning everything in /dev: aliases, device nodes and symlinks.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use super::Planner;
use crate::model::{DeviceNode, Holder, Inventory, Output, ShareId, SharedGpu, Tree, diff};
use crate::provision::aliases;
use crate::provision::nvidia_links::{self, Dev, Occupants};

impl Planner<'_> {
    /// Returns what is at each /dev/nvidiaN, with the symlinks to adopt counted as ours.
    pub(super) fn occupants(&mut self) -> Option<Occupants> {
        let occupants = self.readable(Output::NvidiaLinks, &self.actual.nvidia_names)?;
        if !self.request.adopt_links {
            return Some(occupants.clone());
        }
        let dev = Dev { occupants, reserved: &self.request.inventory.nvidia_minors };
        let held = self.holders.iter().filter_map(|holder| holder.device.link).collect();
        let gpus = self.request.shares.linkable();
        Some(dev.adopt(gpus, &held, &self.plan.names.link_names))
    }

    fn dev_names(&self) -> Option<Dev<'_>> {
        let reserved = &self.request.inventory.nvidia_minors;
        Some(Dev { occupants: self.occupants.as_ref()?, reserved })
    }

    pub fn has_own_links(&self) -> bool {
        self.dev_names().is_some_and(|dev| dev.has_own_links())
    }

    pub fn has_foreign_links(&self) -> bool {
        self.dev_names().is_some_and(|dev| dev.foreign_links().next().is_some())
    }

    /// Plans the changes in /dev, and puts them ahead of any that were planned earlier.
    ///
    /// Symlinks are removed before their aliases and made after them, so that none ever dangles.
    pub fn dev(&mut self) {
        let later_changes = std::mem::take(&mut self.plan.changes);
        let Inventory { gpus, nvidia_minors, .. } = self.request.inventory;
        let mut links = Vec::new();
        // A plugin that scans /dev knows of no fault but a missing name.
        let is_listed =
            |shared: &&SharedGpu| shared.advertise.is_own() || shared.failure().is_none();
        let listed = self.request.shares.present().filter(is_listed);
        let mut shares: BTreeSet<_> = listed.flat_map(SharedGpu::share_ids).collect();
        self.keep_held_shares(&mut shares);
        if let (Some(occupants), Ok(actual)) = (self.occupants.clone(), &self.actual.nvidia_names) {
            let dev = Dev { occupants: &occupants, reserved: nvidia_minors };
            let wanted = self.links(&dev);
            shares.extend(wanted.values());
            let wanted = nvidia_links::tree(&wanted, gpus);
            let existing = dev.replaceable(actual);
            links =
                diff(Output::NvidiaLinks, nvidia_links::DIRECTORY, Some(&existing), Some(&wanted));
        }
        links.extend(self.char_links());
        self.plan.changes.extend(links.extract_if(.., |change| change.after.is_none()));
        if let Some(existing) = self.readable(Output::Aliases, &self.actual.aliases) {
            let wanted = self.own_directory(&shares, existing.is_some());
            let mut changes =
                diff(Output::Aliases, aliases::TOP, existing.as_deref(), wanted.as_ref());
            for change in &mut changes {
                if change.path.starts_with(DeviceNode::OPEN_NODES) {
                    change.output = Output::OpenNodes;
                }
            }
            self.plan.changes.append(&mut changes);
        }
        self.plan.changes.extend(links.into_iter().chain(later_changes));
    }

    /// Returns the wanted /dev/gpushare. Once it `exists`, it keeps the directory of the shares even
    /// without any, for a pod that mounts it.
    fn own_directory(&mut self, shares: &BTreeSet<ShareId>, exists: bool) -> Option<Tree> {
        let shares = aliases::tree(shares, &self.request.inventory.gpus);
        let has_shares = !shares.children.is_empty() || (exists && !self.request.cleaning);
        let shares = has_shares.then(|| (aliases::SHARES, Rc::new(shares)));
        let open_nodes = self.open_nodes().map(|nodes| (aliases::OPEN, nodes));
        Some(Tree::directory(shares.into_iter().chain(open_nodes)))
            .filter(|top| !top.children.is_empty())
    }

    fn is_present(&self, share: ShareId) -> bool {
        self.request.inventory.gpus.iter().any(|gpu| gpu.id == share.gpu)
    }

    /// Adds to `shares` those that are no longer wanted, but whose aliases a pod may still need.
    fn keep_held_shares(&mut self, shares: &mut BTreeSet<ShareId>) {
        let existing = &self.actual.alias_shares;
        let mut kept = BTreeSet::new();
        for holder in self.holders {
            let device = &holder.device;
            let is_whole_gpu = device.issuer.is_some() && device.replica.or(device.link).is_none();
            let mut unwanted = match device.share {
                // A stock plugin gave it the GPU's own node.
                _ if is_whole_gpu => continue,
                // Only a container that was given the alias itself needs a lost one back.
                Some(share) if device.issuer.is_none() || existing.contains(&share) => {
                    [share].into()
                }
                // An id that could not be traced may stand for any alias.
                None if device.issuer.is_none() && device.gpu.is_none() => existing.clone(),
                _ => continue,
            };
            unwanted.retain(|share| self.is_present(*share) && !shares.contains(share));
            self.hold_back(Output::Aliases, (!unwanted.is_empty()).then_some(holder));
            kept.extend(unwanted);
        }
        shares.append(&mut kept);
        let unwanted = existing.difference(shares).filter(|share| self.is_present(**share));
        let unwanted = Vec::from_iter(unwanted.copied());
        if !unwanted.is_empty() && self.awaits_answer(Output::Aliases) {
            shares.extend(unwanted);
        }
    }

    fn links(&mut self, dev: &Dev) -> BTreeMap<u32, ShareId> {
        let request = self.request;
        let nvidia = || request.shares.linkable();
        let mut linked: Vec<_> = nvidia().filter(|shared| !shared.advertise.is_own()).collect();
        linked.retain(|shared| {
            shared.failure().is_none() && !self.unlinked_gpus.contains(&shared.gpu.id)
        });
        let mut wanted = dev.wanted(&linked, &mut self.plan.names.link_names);
        for (number, share) in self.plan.names.link_names.clone() {
            if !self.is_present(share) || wanted.contains_key(&number) {
                continue;
            }
            let exists = dev.occupants.contains_key(&number);
            let needs_link = |Holder { device, .. }: &&Holder| {
                device.link == Some(number) || (exists && device.share == Some(share))
            };
            let holders: Vec<_> = self.holders.iter().filter(needs_link).collect();
            if !holders.is_empty() || (exists && self.awaits_answer(Output::NvidiaLinks)) {
                wanted.insert(number, share);
                self.hold_back(Output::NvidiaLinks, holders);
            }
        }

        if !request.cleaning {
            self.report(dev.findings(nvidia()));
        }
        wanted
    }
}
