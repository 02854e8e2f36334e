//! The world-accessible device nodes in `/dev/gpushare/open`, and the symlinks in `/dev/char`.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use rustix::fs::{major, minor};

use crate::model::{DeviceNode, Entry, Tree};

pub const CHAR_LINKS: &str = "/dev/char";
/// The agent's symlinks in /dev/char take this detour, which identifies them without a ledger.
const OWN_PREFIX: &str = "../gpushare/..";

/// The device number of each node that could be inspected. `None` for a stand-in file.
pub type DeviceNumbers = BTreeMap<PathBuf, Option<u64>>;

/// The runtime gives a container's node the mode of the host's path. So a world-accessible node
/// in a private directory lets in any user of a container, and no user of the host.
pub fn open_nodes(nodes: &[DeviceNode], numbers: &DeviceNumbers) -> Option<Rc<Tree>> {
    let open_node = |node: &DeviceNode| {
        let entry = Entry::OpenNode(*numbers.get(&node.host)?);
        Some((node.open_node()?.file_name()?.to_owned(), Tree::leaf(entry)))
    };
    let children: BTreeMap<_, _> = nodes.iter().filter_map(open_node).collect();
    (!children.is_empty()).then(|| Rc::new(Tree { entry: Entry::PrivateDirectory, children }))
}

/// systemd finds a container's devices by these names, and on a reload cuts off those without
/// one. udev makes none for NVIDIA's nodes.
pub fn char_links(nodes: &[DeviceNode], numbers: &DeviceNumbers) -> Tree {
    let link = |DeviceNode { host, .. }: &DeviceNode| {
        let number = (*numbers.get(host)?)?;
        let target = match host.strip_prefix("/dev") {
            Ok(in_dev) => Path::new(OWN_PREFIX).join(in_dev),
            Err(_) => Path::new(OWN_PREFIX).join("..").join(host.strip_prefix("/").ok()?),
        };
        let name = format!("{}:{}", major(number), minor(number));
        Some((name, Tree::symlink(target)))
    };
    Tree::directory(nodes.iter().rev().filter_map(link))
}

pub fn is_our_char_link(entry: &Entry) -> bool {
    matches!(entry, Entry::Symlink(target) if target.starts_with(OWN_PREFIX))
}
