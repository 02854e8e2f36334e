//! Reading the current state of each of the agent's outputs.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use super::nodes::{self, DeviceNumbers};
use super::nvidia_links::{self, LinkNames, Occupant, Occupants, is_our_target, share_of};
use super::{aliases, cdi, labels, ledger};
use crate::host::{Host, Result, TreeCache};
use crate::model::{DevNames, DeviceNode, Entry, InputKind, Inventory, PluginInput, ShareId, Tree};

/// The single files that the agent maintains.
pub const FILES: [&str; 4] = [cdi::GPUS_FILE, cdi::CLAIMS_FILE, labels::FILE, ledger::FILE];

/// Returns the directories whose every entry the agent maintains, with at most `limit` per-share
/// directories under each parent.
pub fn own_directories(host: &Host, inputs: &[&PluginInput], limit: usize) -> Vec<PathBuf> {
    let mut directories = vec![aliases::TOP.into(), DeviceNode::OPEN_NODES.into()];
    let mut parents: Vec<PathBuf> = vec![ShareId::DIRECTORIES.into()];
    for PluginInput { path, kind, .. } in inputs {
        if let InputKind::Directory { watched } = kind {
            directories.push(path.into());
            parents.extend(watched.iter().map(|below| Path::new(path).join(below)));
        }
    }
    for parent in parents {
        directories.extend(host.subdirectories(&parent, limit));
        directories.push(parent);
    }
    directories
}

/// The outputs as they are on the host. Each is read on its own, so that one unreadable output
/// does not stop the others.
#[derive(Debug)]
pub struct ActualOutputs {
    /// All of /dev/gpushare, including the world-accessible nodes.
    pub(super) aliases: Result<Option<Rc<Tree>>>,
    /// The shares that have a directory in there.
    pub(super) alias_shares: BTreeSet<ShareId>,
    pub(super) nvidia_names: Result<Occupants>,
    pub(super) labels: Result<Option<Entry>>,
    pub(super) are_labels_read_only: bool,
    pub(super) cdi_spec: Result<Option<Entry>>,
    pub(super) claims_spec: Result<Option<Entry>>,
    /// All symlinks in /dev/char, whoever made them.
    pub(super) char_links: Result<Tree>,
    pub(super) device_numbers: DeviceNumbers,
    pub(super) sockets: Vec<PathBuf>,
    pub boot_id: String,
}

impl ActualOutputs {
    /// `sockets` are the paths at which the agent's own sockets may exist. An unreadable boot id
    /// counts as empty.
    pub fn read(
        host: &Host,
        inventory: &Inventory,
        sockets: impl Iterator<Item = PathBuf>,
        trees: &mut TreeCache,
    ) -> Self {
        let boot_id = host.attribute("/proc/sys/kernel/random/boot_id");
        let nodes = inventory.driver_files.by_gpu.values().flat_map(|files| &files.nodes);
        let number =
            |node: &DeviceNode| Some((node.host.clone(), host.device_number(&node.host).ok()?));
        let as_child = |(name, target): (String, PathBuf)| (name, Tree::symlink(target));
        let as_tree = |links: Vec<_>| Tree::directory(links.into_iter().map(as_child));
        let top = host.tree(aliases::TOP, trees).map(|top| Some(with_open_nodes(host, top?)));
        Self {
            alias_shares: top.iter().flatten().flat_map(|top| aliases::shares_in(top)).collect(),
            aliases: top,
            nvidia_names: nvidia_names(host),
            labels: host.entry(labels::FILE),
            are_labels_read_only: host.is_read_only(labels::FILE.as_ref()),
            cdi_spec: host.entry(cdi::GPUS_FILE),
            claims_spec: host.entry(cdi::CLAIMS_FILE),
            char_links: host.links(nodes::CHAR_LINKS).map(as_tree),
            device_numbers: nodes.filter_map(number).collect(),
            sockets: sockets.filter(|path| host.is_socket(path)).collect(),
            boot_id: boot_id.ok().flatten().unwrap_or_default(),
        }
    }

    /// `remembered` still names the share of a symlink that someone has deleted.
    pub fn dev_names(&self, remembered: &LinkNames) -> DevNames {
        let (mut own_links, mut foreign_links) = (remembered.clone(), BTreeMap::new());
        for (&number, occupant) in self.nvidia_names.iter().flatten() {
            match occupant {
                Occupant::Ours(target) => {
                    own_links.extend(share_of(target).map(|share| (number, share)))
                }
                Occupant::ForeignLink { end, .. } => {
                    foreign_links.extend(end.clone().map(|end| (number, end)))
                }
                Occupant::Node => drop(own_links.remove(&number)),
            }
        }
        DevNames { own_links, foreign_links, aliases: self.alias_shares.clone() }
    }

    pub fn paths_in_cdi_spec(&self) -> BTreeSet<PathBuf> {
        match &self.cdi_spec {
            Ok(Some(Entry::File(content))) => cdi::host_paths(content),
            _ => BTreeSet::new(),
        }
    }

    pub fn nvidia_link_count(&self) -> usize {
        let occupants = self.nvidia_names.iter().flatten();
        occupants.filter(|(number, occupant)| occupant.is_extra_name(**number)).count()
    }

    pub(super) fn has_open_node(&self, path: &Path) -> bool {
        let (Ok(Some(top)), Ok(below)) = (&self.aliases, path.strip_prefix(aliases::TOP)) else {
            return false;
        };
        top.get(below).is_some()
    }
}

/// Looks at the modes and device numbers, which matter only for the world-accessible nodes.
fn with_open_nodes(host: &Host, mut top: Rc<Tree>) -> Rc<Tree> {
    fn inspect(host: &Host, path: &Path, tree: &mut Rc<Tree>) {
        let tree = Rc::make_mut(tree);
        tree.entry = host.as_open_node(path, tree.entry.clone());
        tree.children.iter_mut().for_each(|(name, child)| inspect(host, &path.join(name), child));
    }
    if let Some(open) = Rc::make_mut(&mut top).children.get_mut(OsStr::new(aliases::OPEN)) {
        inspect(host, DeviceNode::OPEN_NODES.as_ref(), open);
    }
    top
}

fn nvidia_names(host: &Host) -> Result<Occupants> {
    let mut occupants = Occupants::new();
    for number in
        host.list(nvidia_links::DIRECTORY)?.iter().filter_map(|name| nvidia_links::number(name))
    {
        let occupant = match host.entry(nvidia_links::path(number))? {
            None => continue,
            Some(Entry::Symlink(target)) if is_our_target(&target) => Occupant::Ours(target),
            Some(Entry::Symlink(target)) => {
                Occupant::ForeignLink { end: end_of(host, &target), target }
            }
            Some(_) => Occupant::Node,
        };
        occupants.insert(number, occupant);
    }
    Ok(occupants)
}

/// Returns the device node that a foreign symlink in /dev leads to. A path through the agent's own
/// symlinks does not count: the share that it added would remove the symlink that it depends on.
fn end_of(host: &Host, target: &Path) -> Option<PathBuf> {
    let mut path = Path::new("/dev").join(target);
    for _ in 0..8 {
        path = host.resolve(path.parent()?).ok()?.join(path.file_name()?);
        match host.entry(&path).ok()?? {
            Entry::Symlink(target) if !is_our_target(&target) => path.set_file_name(target),
            _ => return host.is_node(&path).ok()?.then_some(path),
        }
    }
    None
}
