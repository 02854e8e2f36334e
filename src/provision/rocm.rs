//! A view of sysfs in which ROCm's plugin finds an entry for every share.
//!
//! The plugin takes each entry of `/sys/module/amdgpu/drivers/pci:amdgpu` for a GPU.

use std::path::{Path, PathBuf};

use crate::model::{Entry, Gpu, StockPlugin, Tree};

pub const ENTRIES: &str = "amdgpu/drivers/pci:amdgpu";
/// What the plugin reads of a partition, besides its `drm` folder.
const PARENTS_FILES: [&str; 3] =
    ["numa_node", "current_compute_partition", "current_memory_partition"];

/// `gpus` are the GPUs to offer, each with its count.
pub fn view(gpus: &[(&Gpu, u32)], boot_id: &str) -> Tree {
    let top = Path::new(StockPlugin::ROCM_INPUT);
    let folder = top.join(ENTRIES);
    let skeleton = folder.ancestors().take_while(|path| path.starts_with(top));
    let mut tree: Tree = skeleton.map(|path| (path.into(), Entry::Folder)).collect();
    for &(gpu, count) in gpus {
        tree.extend(entries(&folder, gpu, count));
    }
    if !gpus.is_empty() {
        // The view outlives a reboot. This sorts, and so is written, after the entries.
        tree.insert(top.join("boot_id"), Entry::File(format!("{boot_id}\n").into()));
        // The plugin reads node numbers once, so new numbers must count as a new input.
        let nodes = gpus.iter().flat_map(|(gpu, _)| gpu.nodes.iter().map(|node| (gpu.id, node)));
        let nodes: String = nodes.map(|(id, node)| format!("{id} {}\n", node.display())).collect();
        tree.insert(top.join("nodes"), Entry::File(nodes.into()));
    }
    tree
}

fn entries(folder: &Path, gpu: &Gpu, count: u32) -> Vec<(PathBuf, Entry)> {
    // The plugin wants four hex digits and a colon, which a wider PCI domain lacks.
    let name = format!("{}{}", if gpu.id.pci.domain > 0xffff { "0000:" } else { "" }, gpu.id.pci);
    let Some(partition) = &gpu.partition_folder else {
        let names = (1..count).map(|share| format!("{name}-share{share}")).chain([name.clone()]);
        return names
            .map(|name| (folder.join(name), Entry::Link(gpu.pci_folder.clone())))
            .collect();
    };
    let device = partition.file_name().unwrap_or_default().to_string_lossy();
    // The plugin finds `amdgpu_xcp_N` by itself, but not the `amdgpu_xcp.N` of other kernels.
    let first = u32::from(device.starts_with("amdgpu_xcp_"));
    let mut entries = Vec::new();
    for share in first..count {
        let entry = folder.join(format!("{name}-{device}-share{share}"));
        entries.push((entry.join("drm"), Entry::Link(partition.join("drm"))));
        entries
            .extend(PARENTS_FILES.map(|it| (entry.join(it), Entry::Link(gpu.pci_folder.join(it)))));
        entries.push((entry, Entry::Folder));
    }
    entries
}
