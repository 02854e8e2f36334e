//! A view of sysfs in which ROCm's plugin finds an entry for every share.
//!
//! The plugin takes each entry of `/sys/module/amdgpu/drivers/pci:amdgpu` for a GPU.

use std::ffi::OsString;
use std::path::Path;
use std::rc::Rc;

use crate::model::{Entry, Gpu, InputKind, MAX_SHARES_PER_GPU, Tree};

pub const KIND: InputKind = InputKind::Directory { watched: &[ENTRIES, PARTITIONS] };
const ENTRIES: &str = "amdgpu/drivers/pci:amdgpu";
/// It is within what the plugin mounts, and sorts, and so is written, before the entries.
const PARTITIONS: &str = "amdgpu/drivers/partitions";
/// What the plugin reads of a partition, besides its `drm` directory.
const PARENTS_FILES: [&str; 3] =
    ["numa_node", "current_compute_partition", "current_memory_partition"];

/// `gpus` are the GPUs to offer, each with the indexes of its shares.
pub fn view(gpus: &[(&Gpu, Vec<u32>)], boot_id: &str) -> Tree {
    let entries = Tree::directory(gpus.iter().flat_map(|(gpu, indexes)| entries(gpu, indexes)));
    let partitions = Tree::directory(gpus.iter().filter_map(|(gpu, _)| partition(gpu)));
    let partitions = (!partitions.children.is_empty()).then(|| ("partitions", Rc::new(partitions)));
    let drivers = Tree::directory(partitions.into_iter().chain([("pci:amdgpu", Rc::new(entries))]));
    let module = Tree::directory([("drivers", Rc::new(drivers))]);
    let mut tree = Tree::directory([("amdgpu", Rc::new(module))]);
    if !gpus.is_empty() {
        let file = |text: String| Tree::leaf(Entry::File(text.into()));
        // The view outlives a reboot. This sorts, and so is written, after the entries.
        tree.children.insert("boot_id".into(), file(format!("{boot_id}\n")));
        // The plugin reads node numbers once, so new numbers must count as a new input.
        let nodes = gpus.iter().flat_map(|(gpu, _)| gpu.nodes.iter().map(|node| (gpu.id, node)));
        let nodes = nodes.map(|(id, node)| format!("{id} {}\n", node.display())).collect();
        tree.children.insert("nodes".into(), file(nodes));
    }
    tree
}

/// How many shares of `gpu` an existing view offers.
pub fn count_in(view: &Tree, gpu: &Gpu) -> u32 {
    let Some(entries) = view.get(ENTRIES) else { return 0 };
    let has_card = entries.get(card_name(gpu)).is_some();
    let start = format!("{}-share", base_name(gpu));
    let names = entries.children.range(OsString::from(&start)..).map(|(name, _)| name);
    let indexes = names.map_while(|name| name.to_str()?.strip_prefix(&start));
    let highest = indexes.filter_map(|index| index.parse::<u32>().ok()).max();
    highest.map_or(has_card.into(), |index| index.saturating_add(1).min(MAX_SHARES_PER_GPU))
}

/// The plugin wants four hex digits and a colon, which a wider PCI domain lacks.
fn card_name(gpu: &Gpu) -> String {
    format!("{}{}", if gpu.id.pci.domain > 0xffff { "0000:" } else { "" }, gpu.id.pci)
}

fn base_name(gpu: &Gpu) -> String {
    match gpu.partition_directory.as_deref().and_then(Path::file_name) {
        Some(device) => format!("{}-{}", card_name(gpu), device.display()),
        None => card_name(gpu),
    }
}

/// Returns the directory that all the entries of a partition lead to.
fn partition(gpu: &Gpu) -> Option<(String, Rc<Tree>)> {
    let drm = ("drm", Tree::symlink(gpu.partition_directory.as_ref()?.join("drm")));
    let files = PARENTS_FILES.map(|file| (file, Tree::symlink(gpu.pci_directory.join(file))));
    Some((base_name(gpu), Rc::new(Tree::directory(files.into_iter().chain([drm])))))
}

fn entries(gpu: &Gpu, indexes: &[u32]) -> impl Iterator<Item = (String, Rc<Tree>)> {
    let (name, is_partition) = (base_name(gpu), gpu.partition_directory.is_some());
    let link = match is_partition {
        true => Tree::symlink(format!("../partitions/{name}")),
        false => Tree::symlink(&gpu.pci_directory),
    };
    indexes.iter().filter_map(move |index| match index {
        0 if !is_partition => Some((name.clone(), Rc::clone(&link))),
        // The plugin finds `amdgpu_xcp_N` by itself, but not the `amdgpu_xcp.N` of other kernels.
        0 if name.contains("amdgpu_xcp_") => None,
        _ => Some((format!("{name}-share{index}"), Rc::clone(&link))),
    })
}
