//! The ids of generic-device-plugin: a SHA-1 over a counter and the host paths of a group.
//!
//! A hash cannot be read, so the groups that the plugin could have been given are tried.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use sha1_smol::Sha1;

use crate::model::{DevNames, DeviceName, Gpu, GpuId, MAX_SHARES_PER_GPU, ShareId, Vendor};

/// For each id its GPU, and its share if the group was made of aliases.
pub type Traced = BTreeMap<String, (GpuId, Option<ShareId>)>;

pub fn is_one(id: &str) -> bool {
    id.len() == 40 && id.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// The plugin also serves cameras and serial ports.
pub fn suggests_gpu(resource: &str) -> bool {
    resource.to_ascii_lowercase().contains("gpu")
}

pub fn trace(names: &BTreeSet<&DeviceName>, gpus: &[&Gpu], dev: &DevNames) -> Traced {
    let mut open: BTreeSet<&str> = names.iter().map(|name| name.id.as_str()).collect();
    let limit = match names.iter().any(|name| suggests_gpu(&name.resource)) {
        true => MAX_SHARES_PER_GPU,
        false => dev.aliases.iter().map(|share| share.index.saturating_add(1)).max().unwrap_or(0),
    };
    let mut traced = Traced::new();
    for index in 0..limit.min(MAX_SHARES_PER_GPU) {
        for gpu in gpus {
            if open.is_empty() {
                return traced;
            }
            let share = gpu.id.share(index);
            let aliases: Vec<_> = gpu.nodes.iter().map(|node| share.alias(node)).collect();
            for (counter, own, share) in [(0, &aliases, Some(share)), (index, &gpu.nodes, None)] {
                for id in groups(gpu.vendor, own).map(|group| hash(counter, &group)) {
                    if open.remove(id.as_str()) {
                        traced.insert(id, (gpu.id, share));
                    }
                }
            }
        }
    }
    traced
}

/// Every ordering of every choice among the paths and the control node that has one of the paths.
fn groups(vendor: Vendor, own: &[PathBuf]) -> impl Iterator<Item = Vec<&Path>> {
    let control = (vendor == Vendor::Amd).then_some(Path::new("/dev/kfd"));
    let paths: Vec<_> = own.iter().map(PathBuf::as_path).chain(control).collect();
    let longer = move |groups: &Vec<Vec<_>>| {
        let extended = groups.iter().flat_map(|group| {
            let unused = paths.iter().filter(|path| !group.contains(*path));
            unused.map(|path| [group.as_slice(), &[*path]].concat())
        });
        Some(extended.collect::<Vec<_>>()).filter(|groups| !groups.is_empty())
    };
    let all = std::iter::successors(Some(vec![Vec::new()]), longer).flatten();
    all.filter(move |group| group.iter().any(|path| Some(*path) != control))
}

fn hash(counter: u32, group: &[&Path]) -> String {
    let mut hash = Sha1::from(counter.to_string());
    group.iter().for_each(|path| hash.update(path.as_os_str().as_encoded_bytes()));
    hash.hexdigest()
}
