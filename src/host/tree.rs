//! Reading the agent's own directories, which on a large node have a hundred thousand entries.

use std::collections::{BTreeMap, HashMap};
use std::ffi::{OsStr, OsString};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use rustix::fs::{AtFlags, CWD, FileType, Mode, OFlags, RawDir, openat, readlinkat, statat};
use rustix::time::{ClockId, clock_gettime};

use super::{Context, Error, Host, Result};
use crate::model::{Entry, Tree};

/// A file system's clock may be so coarse that two changes within this time get the same stamp.
const CLOCK_STEP_SECONDS: i64 = 2;
/// The agent's own trees are five deep.
const MAX_DEPTH: usize = 64;

/// A directory's device, inode and time of change.
type Stamp = (u64, u64, i64, u64);
type Directories = HashMap<Stamp, Rc<Tree>>;

/// The directories with nothing but symlinks that the last read of each tree found. A symlink
/// cannot be edited, so such a directory is the same for as long as its stamp is.
#[derive(Debug, Default)]
pub struct TreeCache(BTreeMap<PathBuf, Directories>);

impl Host {
    /// Reads one of the agent's own directories recursively, without crossing symlinks or mounts.
    pub fn tree(&self, top: impl AsRef<Path>, cache: &mut TreeCache) -> Result<Option<Rc<Tree>>> {
        let settled_before = clock_gettime(ClockId::Realtime).tv_sec - CLOCK_STEP_SECONDS;
        self.tree_as_of(top.as_ref(), cache, settled_before)
    }

    fn tree_as_of(
        &self,
        top: &Path,
        cache: &mut TreeCache,
        settled_before: i64,
    ) -> Result<Option<Rc<Tree>>> {
        let earlier = cache.0.remove(top).unwrap_or_default();
        let Some(entry) = self.entry(top)? else { return Ok(None) };
        if entry != Entry::Directory {
            return Err(Error::in_the_way(top, "a symlink or a file", "its own directory"));
        }
        let mut reader = Reader {
            host: self,
            path: top.into(),
            device: None,
            settled_before,
            current: Directories::with_capacity(earlier.len()),
            earlier,
            last: None,
            buffer: Vec::with_capacity(32 << 10),
        };
        let tree = reader.directory(CWD, self.place(top)?.as_os_str(), 0)?;
        cache.0.insert(top.into(), reader.current);
        Ok(tree)
    }
}

/// Its methods return `None` for an entry that has just been removed.
struct Reader<'a> {
    host: &'a Host,
    /// The host's path of the entry that is being read.
    path: PathBuf,
    device: Option<u64>,
    settled_before: i64,
    earlier: Directories,
    current: Directories,
    /// The directory that was read last, which the next one mostly equals.
    last: Option<Rc<Tree>>,
    buffer: Vec<u8>,
}

impl Reader<'_> {
    fn directory(
        &mut self,
        at: BorrowedFd,
        name: &OsStr,
        depth: usize,
    ) -> Result<Option<Rc<Tree>>> {
        let found =
            statat(at, name, AtFlags::SYMLINK_NOFOLLOW).unless_absent("list", &self.path)?;
        let Some(found) = found else { return Ok(None) };
        if *self.device.get_or_insert(found.st_dev) != found.st_dev {
            return Ok(Some(Tree::leaf(Entry::Directory)));
        }
        let stamp = (found.st_dev, found.st_ino, found.st_ctime, found.st_ctime_nsec);
        if let Some(tree) = self.earlier.get(&stamp) {
            self.current.insert(stamp, Rc::clone(tree));
            return Ok(Some(Rc::clone(tree)));
        }
        let Some(tree) = self.children(at, name, depth)? else { return Ok(None) };
        let tree = self.last.take_if(|last| **last == tree).unwrap_or_else(|| Rc::new(tree));
        let is_symlink = |child: &Rc<Tree>| matches!(child.entry, Entry::Symlink(_));
        if found.st_ctime < self.settled_before && tree.children.values().all(is_symlink) {
            self.current.insert(stamp, Rc::clone(&tree));
        }
        self.last = Some(Rc::clone(&tree));
        Ok(Some(tree))
    }

    fn children(&mut self, at: BorrowedFd, name: &OsStr, depth: usize) -> Result<Option<Tree>> {
        if depth > MAX_DEPTH {
            return Err(Error::new(
                "list",
                &self.path,
                io::Error::other("it is nested too deeply"),
            ));
        }
        let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let listed = openat(at, name, flags, Mode::empty())
            .and_then(|directory| Ok((self.names(directory.as_fd())?, directory)));
        let Some((names, directory)) = listed.unless_absent("list", &self.path)? else {
            return Ok(None);
        };
        let mut children: Vec<(OsString, Rc<Tree>)> = Vec::with_capacity(names.len());
        for (name, kind) in names {
            self.path.push(&name);
            let child = self.child(directory.as_fd(), &name, kind, depth + 1)?;
            self.path.pop();
            let before = children.last().map(|(_, before)| before);
            let child = before.filter(|before| Some(*before) == child.as_ref()).cloned().or(child);
            children.extend(child.map(|child| (name, child)));
        }
        Ok(Some(Tree::directory(children)))
    }

    fn names(&mut self, directory: BorrowedFd) -> rustix::io::Result<Vec<(OsString, FileType)>> {
        let mut entries = RawDir::new(directory, self.buffer.spare_capacity_mut());
        let mut names = Vec::new();
        while let Some(entry) = entries.next().transpose()? {
            let name = OsStr::from_bytes(entry.file_name().to_bytes());
            names.extend((name != "." && name != "..").then(|| (name.into(), entry.file_type())));
        }
        Ok(names)
    }

    fn child(
        &mut self,
        at: BorrowedFd,
        name: &OsStr,
        kind: FileType,
        depth: usize,
    ) -> Result<Option<Rc<Tree>>> {
        match kind {
            FileType::Directory => self.directory(at, name, depth),
            FileType::Symlink => {
                let target = readlinkat(at, name, Vec::new()).unless_absent("read", &self.path)?;
                Ok(target.map(|target| Tree::symlink(OsString::from_vec(target.into_bytes()))))
            }
            // Some file systems list no kinds.
            _ => match self.host.entry(&self.path)? {
                Some(Entry::Directory) => self.directory(at, name, depth),
                entry => Ok(entry.map(Tree::leaf)),
            },
        }
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::symlink;
    use std::thread::sleep;
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_cached_tree_shows_every_change() {
        let root = tempfile::tempdir().unwrap();
        let (host, at) = (Host::new(root.path()).unwrap(), |path: &str| root.path().join(path));
        for share in ["top/a", "top/b"] {
            fs::create_dir_all(at(share)).unwrap();
            symlink("node", at(share).join("link")).unwrap();
        }
        fs::write(at("top/file"), "old").unwrap();
        let read = |cache: &mut _| host.tree_as_of("/top".as_ref(), cache, i64::MAX).unwrap();
        let mut cache = TreeCache::default();
        let mut before = read(&mut cache).unwrap();
        let share = |tree: &Tree| Rc::clone(&tree.children[OsStr::new("a")]);
        assert!(Rc::ptr_eq(&share(&before), &share(&read(&mut cache).unwrap())));

        let relink =
            || fs::remove_file(at("top/a/link")).and_then(|()| symlink("x", at("top/a/link")));
        let edits: [&dyn Fn() -> io::Result<()>; 5] = [
            &relink,
            &|| fs::write(at("top/file"), "new"),
            &|| fs::write(at("top/b/file"), ""),
            &|| fs::write(at("top/b/file"), "new"),
            &|| fs::rename(at("top/a"), at("top/c")),
        ];
        for edit in edits {
            // The test counts every stamp as settled, so it has to outwait a tick of the clock.
            sleep(Duration::from_millis(20));
            edit().unwrap();
            let after = read(&mut cache).unwrap();
            assert_ne!(after, before);
            assert_eq!(Some(&after), read(&mut TreeCache::default()).as_ref());
            before = after;
        }
    }

    #[test]
    fn a_directory_that_has_just_changed_is_not_cached() {
        let root = tempfile::tempdir().unwrap();
        let (host, mut cache) = (Host::new(root.path()).unwrap(), TreeCache::default());
        fs::create_dir(root.path().join("top")).unwrap();
        let before = clock_gettime(ClockId::Realtime).tv_sec - 60;
        host.tree_as_of("/top".as_ref(), &mut cache, before).unwrap();
        assert!(cache.0.values().all(Directories::is_empty));
    }

    #[test]
    fn a_tree_without_end_is_an_error() {
        let root = tempfile::tempdir().unwrap();
        fs::create_dir_all(root.path().join("top/".repeat(100))).unwrap();
        let read = Host::new(root.path()).unwrap().tree("/top", &mut TreeCache::default());
        assert!(read.unwrap_err().to_string().ends_with("it is nested too deeply"));
    }
}
