//! Directory trees as data, and the changes that lead from one to another.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use super::{Change, Entry, Output};

/// An entry and all that is below it. The shares of a GPU have equal trees, so one serves them all.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Tree {
    pub entry: Entry,
    pub children: BTreeMap<OsString, Rc<Tree>>,
}

impl Tree {
    pub fn leaf(entry: Entry) -> Rc<Self> {
        Rc::new(Self { entry, children: BTreeMap::new() })
    }

    pub fn symlink(target: impl Into<PathBuf>) -> Rc<Self> {
        Self::leaf(Entry::Symlink(target.into()))
    }

    pub fn directory(children: impl IntoIterator<Item = (impl Into<OsString>, Rc<Self>)>) -> Self {
        let children = children.into_iter().map(|(name, child)| (name.into(), child)).collect();
        Self { entry: Entry::Directory, children }
    }

    /// Returns what is at a path that is relative to this directory.
    pub fn get(&self, below: impl AsRef<Path>) -> Option<&Self> {
        below.as_ref().iter().try_fold(self, |tree, name| tree.children.get(name).map(Rc::as_ref))
    }
}

/// Returns the changes at `top` and below. Removals come first and from the inside out, then the
/// rest from the outside in.
pub fn diff(
    output: Output,
    top: impl AsRef<Path>,
    existing: Option<&Tree>,
    wanted: Option<&Tree>,
) -> Vec<Change> {
    let mut changes = Vec::new();
    let mut path = top.as_ref().to_owned();
    let mut add = |path: &Path, before: Option<&Entry>, after: Option<&Entry>| {
        let (before, after) = (before.cloned(), after.cloned());
        changes.push(Change { output, path: path.into(), before, after });
    };
    if existing == wanted {
        return changes;
    }
    if let Some(existing) = existing {
        removals(&mut path, existing, wanted, &mut add);
    }
    if let Some(wanted) = wanted {
        additions(&mut path, existing, wanted, &mut add);
    }
    changes
}

type Add<'a> = dyn FnMut(&Path, Option<&Entry>, Option<&Entry>) + 'a;

fn removals(path: &mut PathBuf, existing: &Tree, wanted: Option<&Tree>, add: &mut Add) {
    for (name, child) in existing.children.iter().rev() {
        path.push(name);
        removals(path, child, wanted.and_then(|wanted| wanted.get(name)), add);
        path.pop();
    }
    if wanted.is_none() {
        add(path, Some(&existing.entry), None);
    }
}

fn additions(path: &mut PathBuf, existing: Option<&Tree>, wanted: &Tree, add: &mut Add) {
    let before = existing.map(|existing| &existing.entry);
    if before != Some(&wanted.entry) {
        add(path, before, Some(&wanted.entry));
    }
    for (name, child) in &wanted.children {
        path.push(name);
        additions(path, existing.and_then(|existing| existing.get(name)), child, add);
        path.pop();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_directory_is_emptied_before_it_goes_and_made_before_it_is_filled() {
        let directory = |name| Rc::new(Tree::directory([(name, Tree::symlink("x"))]));
        let same = ("same", directory("a"));
        let existing =
            Tree::directory([("gone", directory("a")), ("link", directory("a")), same.clone()]);
        let wanted = Tree::directory([("link", Tree::symlink("x")), ("new", directory("b")), same]);
        let changes = diff(Output::Aliases, "/top", Some(&existing), Some(&wanted));
        let steps = changes.iter().map(|Change { path, before, after, .. }| {
            (path.to_str().unwrap(), before.is_some(), after.is_some())
        });
        let expected = [
            ("/top/link/a", true, false),
            ("/top/gone/a", true, false),
            ("/top/gone", true, false),
            ("/top/link", true, true),
            ("/top/new", false, true),
            ("/top/new/b", false, true),
        ];
        assert_eq!(Vec::from_iter(steps), expected);
    }
}
