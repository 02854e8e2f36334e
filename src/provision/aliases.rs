//! `/dev/gpushare/shares/<share id>/<node>`: a folder of links for every share.

use std::path::{Path, PathBuf};

use crate::model::{Entry, Shares, Tree};

pub const TOP: &str = "/dev/gpushare";
pub const SHARES: &str = "/dev/gpushare/shares";

/// `keep_folders` leaves the two top folders standing without shares, for a pod that mounts them.
pub fn wanted(shares: &Shares, keep_folders: bool) -> Tree {
    let mut tree = Tree::new();
    for allotment in shares.healthy() {
        for share in allotment.share_ids() {
            let folder = Path::new(SHARES).join(share.to_string());
            for node in &allotment.gpu.nodes {
                let name = node.file_name().unwrap_or_default();
                tree.insert(folder.join(name), Entry::Link(relative_target(node)));
            }
            tree.insert(folder, Entry::Folder);
        }
    }
    if keep_folders || !tree.is_empty() {
        tree.extend([TOP, SHARES].map(|folder| (folder.into(), Entry::Folder)));
    }
    tree
}

/// Relative, so that the link also works where a pod mounts the host's /dev elsewhere.
fn relative_target(node: &Path) -> PathBuf {
    match node.strip_prefix("/dev") {
        Ok(in_dev) => Path::new("../../..").join(in_dev),
        Err(_) => Path::new("../../../..").join(node.strip_prefix("/").unwrap_or(node)),
    }
}
