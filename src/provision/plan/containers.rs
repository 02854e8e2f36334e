//! Planning what the agent's own plugin and driver, and Docker and Podman, give to containers.

use std::rc::Rc;

use super::{Planner, Request};
use crate::model::{Advertise, Change, DeviceNode, Entry, Gpu, Holder, Output, Tree, diff};
use crate::provision::cdi::{self, CLAIMS_FILE, GPUS_FILE, SpecGpus};
use crate::provision::nodes;

impl<'a> Planner<'a> {
    pub(super) fn open_nodes(&mut self) -> Option<Rc<Tree>> {
        let Request { plugin, shares, .. } = self.request;
        let is_wanted = |mode| mode == Advertise::Builtin || plugin.has_monitors;
        let wanted = shares.present().filter(|shared| is_wanted(shared.advertise));
        let mut gpus: Vec<_> = wanted.map(|shared| &shared.gpu).collect();
        let is_by_plugin = |holder: &Holder| !holder.device.is_of(Advertise::Dra);
        gpus.extend(self.kept(Output::OpenNodes, &gpus, is_by_plugin));
        nodes::open_nodes(&self.nodes_of(&gpus), &self.actual.device_numbers)
    }

    /// Plans the symlinks in /dev/char. Someone else's symlink of the same name will do as well.
    pub(super) fn char_links(&mut self) -> Vec<Change> {
        let mut gpus: Vec<_> = self.cdi_gpus().all().collect();
        gpus.retain(|gpu| self.request.inventory.driver_files.of(gpu).needs_char_links);
        let mut wanted = nodes::char_links(&self.nodes_of(&gpus), &self.actual.device_numbers);
        let existing = match &self.actual.char_links {
            Err(_) if wanted.children.is_empty() => None,
            actual => self.readable(Output::CharLinks, actual),
        };
        let Some(existing) = existing else { return Vec::new() };
        let mut ours = existing.clone();
        ours.children.retain(|_, link| nodes::is_our_char_link(&link.entry));
        wanted.children.retain(|name, _| ours.get(name).is_some() || existing.get(name).is_none());
        diff(Output::CharLinks, nodes::CHAR_LINKS, Some(&ours), Some(&wanted))
    }

    pub fn cdi_specs(&mut self) {
        let (request, actual) = (self.request, self.actual);
        cdi::number(&mut self.plan.names.cdi_indexes, request.shares);
        if let Some(existing) = self.readable(Output::CdiSpec, &actual.cdi_spec) {
            let file = self.own_file(Output::CdiSpec, GPUS_FILE, existing.as_ref(), cdi::is_ours);
            let gpus = self.cdi_gpus();
            let indexes = &self.plan.names.cdi_indexes;
            self.put(file, cdi::of_gpus(&gpus, indexes, &request.inventory.driver_files));
            if self.is_in_ledger(GPUS_FILE) {
                self.plan.cdi_gpus = gpus.all().map(|gpu| gpu.id).collect();
            }
        }
        if let Some(devices) = &request.claims.cdi_devices
            && let Some(existing) = self.readable(Output::ClaimsSpec, &actual.claims_spec)
        {
            let file =
                self.own_file(Output::ClaimsSpec, CLAIMS_FILE, existing.as_ref(), cdi::is_ours);
            self.put(file, cdi::of_claims(devices));
        }
        if !request.claims.gpus.is_empty() && !self.is_in_ledger(CLAIMS_FILE) {
            self.plan.cdi_gpus.clear();
        }
    }

    /// Removes the sockets that nothing serves any more. The servers make their own sockets.
    pub fn sockets(&mut self) {
        let Request { plugin, claims, shares, .. } = self.request;
        let is_served =
            |path| plugin.sockets.contains(path) || claims.socket.as_ref() == Some(path);
        for path in self.actual.sockets.iter().filter(|path| !is_served(*path)) {
            let (output, before) = (Output::Sockets, Some(Entry::Other));
            self.plan.changes.push(Change { output, path: path.clone(), before, after: None });
        }
        let is_retiring = |name| plugin.retiring.contains(name);
        let holders = self.holders.iter().chain(self.monitors);
        let retiring = holders.filter(|holder| holder.device.name().is_some_and(is_retiring));
        self.hold_back(Output::Sockets, retiring);
        // The shares that are held in another mode are missing from the new mode's device list.
        for shared in shares.shared_gpus.iter().filter(|shared| shared.held_in_other_modes > 0) {
            let holders =
                self.holders.iter().filter(|holder| !holder.device.is_of(shared.advertise));
            let holders = holders.filter(|holder| holder.device.gpu == Some(shared.gpu.id));
            self.hold_back(Output::Sockets, holders);
        }
    }

    fn cdi_gpus(&mut self) -> SpecGpus<'a> {
        let Request { inventory, shares, claims, .. } = self.request;
        let shared: Vec<_> = shares.present().map(|shared| &shared.gpu).collect();
        let mut kept = self.kept(Output::CdiSpec, &shared, |_| true);
        // The kubelet lists a claim only some time after it has had it prepared.
        for gpu in inventory.gpus.iter().filter(|gpu| claims.gpus.contains(&gpu.id)) {
            kept.extend((!is_among(gpu, &shared) && !is_among(gpu, &kept)).then_some(gpu));
        }
        SpecGpus { shared, kept }
    }

    /// Returns the GPUs beyond `wanted` that the agent has given to a holder for which `counts` is
    /// true, and holds `output` back for those holders.
    fn kept(
        &mut self,
        output: Output,
        wanted: &[&Gpu],
        counts: fn(&Holder) -> bool,
    ) -> Vec<&'a Gpu> {
        let own = self.holders.iter().filter(|holder| holder.device.is_own()).chain(self.monitors);
        let own: Vec<_> = own.filter(|holder| counts(holder)).collect();
        let mut kept = Vec::new();
        for gpu in self.request.inventory.gpus.iter().filter(|gpu| !is_among(gpu, wanted)) {
            // A monitor was given every GPU that has world-accessible nodes.
            let nodes = self.nodes_of(&[gpu]);
            let mut open_nodes = nodes.iter().filter_map(DeviceNode::open_node);
            let has_open_nodes = open_nodes.any(|path| self.actual.has_open_node(&path));
            let mut holders = own.clone();
            holders.retain(|holder| holder.device.gpu.map_or(has_open_nodes, |id| id == gpu.id));
            let is_kept = !holders.is_empty() || (has_open_nodes && self.awaits_answer(output));
            kept.extend(is_kept.then_some(gpu));
            self.hold_back(output, holders);
        }
        kept
    }

    fn nodes_of(&self, gpus: &[&Gpu]) -> Vec<DeviceNode> {
        let driver_files = &self.request.inventory.driver_files;
        gpus.iter().flat_map(|gpu| driver_files.of(gpu).nodes.clone()).collect()
    }
}

/// Compares ids, since a rule's `memory` makes a shared GPU differ from the inventory's.
fn is_among(gpu: &Gpu, gpus: &[&Gpu]) -> bool {
    gpus.iter().any(|other| other.id == gpu.id)
}
