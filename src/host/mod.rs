//! The host's file system, under `--root`.
//!
//! Callers use the host's own paths. Only this module knows where those really are.

mod error;
mod nodes;
mod read;
mod tree;
mod write;

use std::ffi::OsString;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};
use std::{fs, io};

use rustix::fs::{CWD, Mode, OFlags, ResolveFlags, openat2};
use rustix::io::Errno;

pub use error::{Context, Error, Result};
pub use read::{FileStamp, MAX_FILE_BYTES, open_with_flags, read_limited};
pub use tree::TreeCache;
pub use write::{Durability, TEMP_NAME};

/// A directory of this name, and all below it, is the agent's own.
const OWN_DIRECTORY: &str = "gpushare";
/// The kernel has the same limit.
const MAX_LINK_HOPS: u32 = 40;

#[derive(Debug, Clone)]
pub struct Host {
    root: PathBuf,
}

impl Host {
    pub fn new(root: &Path) -> io::Result<Self> {
        let root = root.canonicalize()?;
        if root.is_dir() { Ok(Self { root }) } else { Err(Errno::NOTDIR.into()) }
    }

    /// The machine as this process sees it, for paths that are taken as typed.
    pub fn unrooted() -> Self {
        Self { root: "/".into() }
    }

    /// Returns the whole of the host, for reading. A pod has only some directories under its root,
    /// and finds the others under the root of the host's first process. `None` if it may not look.
    pub fn entire(&self) -> Option<Self> {
        let first_process = Self { root: self.under_root("/proc/1/root".as_ref()) };
        let dev = |host: &Self| {
            fs::metadata(host.under_root("/dev".as_ref())).map(|found| (found.dev(), found.ino()))
        };
        match dev(&first_process) {
            _ if !self.is_rooted() => Some(self.clone()),
            Ok(theirs) if dev(self).is_ok_and(|ours| ours == theirs) => Some(first_process),
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => None,
            // This is a made-up host, which is all there is of it.
            _ => Some(self.clone()),
        }
    }

    fn is_rooted(&self) -> bool {
        self.root.parent().is_some()
    }

    fn under_root(&self, path: &Path) -> PathBuf {
        self.root.join(path.strip_prefix("/").unwrap_or(path))
    }

    /// Follows every symlink in `path` as the host would: absolute targets and `..` stay in the
    /// root. The path need not exist.
    pub fn resolve(&self, path: impl AsRef<Path>) -> Result<PathBuf> {
        let path = path.as_ref();
        if self.has_no_symlinks(path) {
            return Ok(path.components().collect());
        }
        let mut resolved = PathBuf::from("/");
        let mut ahead = steps_in_reverse(path);
        let mut hops = 0;
        while let Some(step) = ahead.pop() {
            if step == ".." {
                resolved.pop();
                continue;
            }
            resolved.push(step);
            // Whatever else is wrong with the path, the caller's own use of it reports.
            let Ok(target) = fs::read_link(self.under_root(&resolved)) else { continue };
            hops += 1;
            if hops > MAX_LINK_HOPS {
                return Err(Errno::LOOP).during("follow", path);
            }
            resolved.pop();
            ahead.extend(steps_in_reverse(&target));
        }
        Ok(resolved)
    }

    fn has_no_symlinks(&self, path: &Path) -> bool {
        self.exists_without_symlinks(path).is_some()
    }

    /// Takes one system call in place of one for each component. Returns `None` if there may be a
    /// symlink on the way, which before Linux 5.6 is always.
    fn exists_without_symlinks(&self, path: &Path) -> Option<bool> {
        if path.is_relative() || path.components().any(|step| step == Component::ParentDir) {
            return None;
        }
        let (flags, rules) = (OFlags::PATH | OFlags::CLOEXEC, ResolveFlags::NO_SYMLINKS);
        match openat2(CWD, self.under_root(path), flags, Mode::empty(), rules) {
            Ok(_) => Some(true),
            Err(error) => (error == Errno::NOENT).then_some(false),
        }
    }

    /// Where this process finds what `path` leads to.
    pub fn locate(&self, path: impl AsRef<Path>) -> Result<PathBuf> {
        let path = path.as_ref();
        Ok(if self.is_rooted() { self.under_root(&self.resolve(path)?) } else { path.into() })
    }

    /// Where this process finds the entry `path` itself, even if it is a symlink. The system's
    /// directories may be symlinks, but one of the agent's own must not: it could redirect a write.
    fn place(&self, path: &Path) -> Result<PathBuf> {
        let directory = path.parent().unwrap_or(path);
        if (self.is_rooted() || is_own(directory)) && self.has_no_symlinks(directory) {
            let mut place = self.under_root(directory);
            place.extend(path.file_name());
            return Ok(place);
        }
        let system: PathBuf = directory.iter().take_while(|name| *name != OWN_DIRECTORY).collect();
        let mut place = self.locate(&system)?;
        let mut own = system.clone();
        for name in directory.iter().skip(system.iter().count()) {
            place.push(name);
            own.push(name);
            if place.is_symlink() {
                return Err(Error::in_the_way(&own, "a symlink", "its own directory"));
            }
        }
        place.extend(path.file_name());
        Ok(place)
    }

    /// Returns the metadata of the entry `path` itself, or `None` if it is absent or unreadable.
    fn lstat(&self, path: &Path) -> Option<fs::Metadata> {
        fs::symlink_metadata(self.place(path).ok()?).ok()
    }
}

/// Whether `path` is, or lies in, one of the agent's own directories.
pub fn is_own(path: &Path) -> bool {
    path.iter().any(|name| name == OWN_DIRECTORY)
}

/// A leading `/` is a step too: pushing it starts again at the root.
fn steps_in_reverse(path: &Path) -> Vec<OsString> {
    let steps = path.components().rev().filter(|step| *step != Component::CurDir);
    steps.map(|step| step.as_os_str().into()).collect()
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn links_never_leave_the_root() {
        let root = tempfile::tempdir().unwrap();
        let host = Host::new(root.path()).unwrap();
        symlink("/etc/passwd", root.path().join("absolute")).unwrap();
        symlink("../../../../etc", root.path().join("climbing")).unwrap();
        symlink("loop", root.path().join("loop")).unwrap();

        assert_eq!(host.locate("/absolute").unwrap(), host.root.join("etc/passwd"));
        assert_eq!(host.resolve("/climbing/./passwd").unwrap(), Path::new("/etc/passwd"));
        assert_eq!(host.read("/absolute").unwrap(), None);
        assert!(host.resolve("/loop").is_err());
    }

    #[test]
    fn a_link_may_replace_a_system_directory_but_not_our_own() {
        let root = tempfile::tempdir().unwrap();
        let host = Host::new(root.path()).unwrap();
        fs::create_dir(root.path().join("disk")).unwrap();
        symlink("/disk", root.path().join("var")).unwrap();
        let file = Path::new("/var/gpushare/state.json");
        assert_eq!(host.place(file).unwrap(), host.root.join("disk/gpushare/state.json"));

        symlink("/etc", root.path().join("disk/gpushare")).unwrap();
        assert!(host.place(file).unwrap_err().to_string().contains("/var/gpushare: a symlink"));
    }
}
