//! `/dev/gpushare/shares/<share id>/<node>`: a directory of symlinks for every share.

use std::collections::BTreeSet;
use std::path::Path;
use std::rc::Rc;

use crate::model::{Gpu, ShareId, Tree};

pub const TOP: &str = "/dev/gpushare";
/// The names of [`ShareId::DIRECTORIES`] and of the world-accessible nodes' directory in [`TOP`].
pub const SHARES: &str = "shares";
pub const OPEN: &str = "open";

/// Returns the directory [`SHARES`].
pub fn tree(shares: &BTreeSet<ShareId>, gpus: &[Gpu]) -> Tree {
    let directories = gpus.iter().flat_map(|gpu| {
        let aliases = gpu.nodes.iter().filter_map(|node| Some((node.file_name()?, link_to(node))));
        let directory = Rc::new(Tree::directory(aliases));
        let shares = shares.range(gpu.id.share(0)..=gpu.id.share(u32::MAX));
        shares.map(move |share| (share.to_string(), Rc::clone(&directory)))
    });
    Tree::directory(directories)
}

/// Returns the shares that have a directory in the tree of [`TOP`].
pub fn shares_in(top: &Tree) -> BTreeSet<ShareId> {
    let names = top.get(SHARES).into_iter().flat_map(|shares| shares.children.keys());
    names.filter_map(|name| name.to_str()?.parse().ok()).collect()
}

/// The symlink is relative, so that it also works where a pod mounts the host's /dev elsewhere.
fn link_to(node: &Path) -> Rc<Tree> {
    Tree::symlink(match node.strip_prefix("/dev") {
        Ok(in_dev) => Path::new("../../..").join(in_dev),
        Err(_) => Path::new("../../../..").join(node.strip_prefix("/").unwrap_or(node)),
    })
}
