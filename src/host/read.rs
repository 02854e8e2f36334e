//! Reading files without blocking on a FIFO, opening a device node or loading a huge file.

use std::fs::{self, File, FileType, Metadata};
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use rustix::fs::{FsWord, OFlags, PROC_SUPER_MAGIC, StatVfsMountFlags, statfs, statvfs};
use serde::{Deserialize, Serialize};

use super::nodes::can_make_nodes;
use super::{Context, Error, Host, Result};
use crate::model::Entry;

pub const MAX_FILE_BYTES: u64 = 16 << 20;
const SYSFS_MAGIC: FsWord = 0x6265_6572;

/// The identity of a directory entry, which changes when the entry is created again.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct FileStamp {
    inode: u64,
    modified: Option<(i64, i64)>,
}

impl Host {
    pub fn open(&self, path: impl AsRef<Path>) -> Result<Option<File>> {
        open_regular(&self.locate(&path)?).unless_absent("read", path)
    }

    pub fn read(&self, path: impl AsRef<Path>) -> Result<Option<Vec<u8>>> {
        read_limited(&self.locate(&path)?, MAX_FILE_BYTES).unless_absent("read", path)
    }

    /// A sysfs or procfs file as trimmed text. An empty one counts as absent.
    pub fn attribute(&self, path: impl AsRef<Path>) -> Result<Option<String>> {
        let text = self.read(path)?.map(|bytes| String::from_utf8_lossy(&bytes).trim().to_owned());
        Ok(text.filter(|text| !text.is_empty()))
    }

    /// The names in a directory, sorted. An absent directory has none.
    pub fn list(&self, path: impl AsRef<Path>) -> Result<Vec<String>> {
        let path = path.as_ref();
        let entries = fs::read_dir(self.locate(path)?).unless_absent("list", path)?;
        let mut names = Vec::new();
        for entry in entries.into_iter().flatten() {
            names.extend(entry.during("list", path)?.file_name().into_string());
        }
        names.sort_unstable();
        Ok(names)
    }

    /// The names of the symlinks in a directory, with their targets.
    pub fn links(&self, directory: impl AsRef<Path>) -> Result<Vec<(String, PathBuf)>> {
        let (place, names) = (self.locate(&directory)?, self.list(&directory)?);
        let link = |name| fs::read_link(place.join(&name)).ok().map(|target| (name, target));
        Ok(names.into_iter().filter_map(link).collect())
    }

    /// The directories among the first `limit` entries of a directory. If that cannot be listed,
    /// there are none.
    pub fn subdirectories(&self, path: &Path, limit: usize) -> Vec<PathBuf> {
        let entries = self.locate(path).into_iter().flat_map(fs::read_dir).flatten();
        let is_directory = |entry: &fs::DirEntry| entry.file_type().is_ok_and(|kind| kind.is_dir());
        let directories = entries.take(limit).flatten().filter(is_directory);
        directories.map(|entry| path.join(entry.file_name())).collect()
    }

    pub fn exists(&self, path: impl AsRef<Path>) -> bool {
        let known =
            if self.is_rooted() { self.exists_without_symlinks(path.as_ref()) } else { None };
        known.unwrap_or_else(|| self.locate(path).is_ok_and(|place| place.exists()))
    }

    /// Whether `path` is a device node itself, and not a symlink to one.
    pub fn is_node(&self, path: impl AsRef<Path>) -> Result<bool> {
        let path = path.as_ref();
        let found = fs::symlink_metadata(self.place(path)?).unless_absent("inspect", path)?;
        // Without privileges a made-up host cannot hold device nodes, so empty files stand in. On a
        // real host, such a file is what a runtime's bind mount has left.
        let is_stand_in = |file: &Metadata| {
            self.is_rooted() && file.is_file() && file.len() == 0 && !can_make_nodes()
        };
        Ok(found.is_some_and(|found| found.file_type().is_char_device() || is_stand_in(&found)))
    }

    pub fn is_socket(&self, path: &Path) -> bool {
        self.lstat(path).is_some_and(|found| found.file_type().is_socket())
    }

    pub fn metadata(&self, path: impl AsRef<Path>) -> Option<fs::Metadata> {
        fs::metadata(self.locate(path).ok()?).ok()
    }

    /// Whether the file system that has, or would have, `path` has no block or no inode left.
    pub fn is_full(&self, path: &Path) -> bool {
        let found = path.ancestors().find_map(|ancestor| statfs(self.locate(ancestor).ok()?).ok());
        let Some(usage) = found else { return false };
        (usage.f_blocks > 0 && usage.f_bavail == 0) || (usage.f_files > 0 && usage.f_ffree == 0)
    }

    /// Whether the file system that has, or would have, `path` is mounted read-only.
    pub fn is_read_only(&self, path: &Path) -> bool {
        let found = path.ancestors().find_map(|ancestor| statvfs(self.locate(ancestor).ok()?).ok());
        found.is_some_and(|mount| mount.f_flag.contains(StatVfsMountFlags::RDONLY))
    }

    pub fn modified(&self, path: impl AsRef<Path>) -> Option<SystemTime> {
        self.metadata(path)?.modified().ok()
    }

    pub fn stamp(&self, path: impl AsRef<Path>) -> Option<FileStamp> {
        let place = self.place(path.as_ref()).ok()?;
        let found = fs::symlink_metadata(&place).ok()?;
        // The kernel's own files get new times whenever they drop out of its cache.
        let kind = statfs(place.parent()?).ok()?.f_type;
        let has_times = kind != SYSFS_MAGIC && kind != PROC_SUPER_MAGIC;
        let modified = has_times.then(|| (found.mtime(), found.mtime_nsec()));
        Some(FileStamp { inode: found.ino(), modified })
    }

    /// Returns what is at `path`. A symlink is reported, not followed.
    pub fn entry(&self, path: impl AsRef<Path>) -> Result<Option<Entry>> {
        let path = path.as_ref();
        let place = self.place(path)?;
        let found = fs::symlink_metadata(&place);
        found.and_then(|found| entry_at(&place, found.file_type())).unless_absent("read", path)
    }

    /// Reads one of the agent's own files, which is never a symlink.
    pub fn own_file(&self, path: impl AsRef<Path>) -> Result<Option<Vec<u8>>> {
        match self.entry(&path)? {
            None => Ok(None),
            Some(Entry::File(content)) => Ok(Some(content)),
            Some(_) => Err(Error::in_the_way(path.as_ref(), "something else", "a plain file")),
        }
    }
}

fn entry_at(place: &Path, kind: FileType) -> io::Result<Entry> {
    if kind.is_dir() {
        Ok(Entry::Directory)
    } else if kind.is_symlink() {
        fs::read_link(place).map(Entry::Symlink)
    } else if kind.is_file() {
        match read_limited(place, MAX_FILE_BYTES) {
            Err(error) if error.kind() == ErrorKind::FileTooLarge => Ok(Entry::Other),
            content => content.map(Entry::File),
        }
    } else {
        Ok(Entry::Other)
    }
}

fn open_regular(place: &Path) -> io::Result<File> {
    if !fs::metadata(place)?.is_file() {
        return Err(io::Error::new(ErrorKind::InvalidInput, "not a regular file"));
    }
    open_with_flags(place, OFlags::NONBLOCK)
}

/// Opens a path of this process read-only, with further `flags`.
pub fn open_with_flags(place: &Path, flags: OFlags) -> io::Result<File> {
    File::options().read(true).custom_flags(flags.bits().cast_signed()).open(place)
}

/// Reads a regular file, at a path of this process, that has at most `limit` bytes.
pub fn read_limited(place: &Path, limit: u64) -> io::Result<Vec<u8>> {
    // Most files of the kernel's fit a page, and so take one read and not several small ones.
    let mut content = Vec::with_capacity(4096);
    open_regular(place)?.take(limit + 1).read_to_end(&mut content)?;
    content.shrink_to_fit();
    if content.len() as u64 > limit { Err(ErrorKind::FileTooLarge.into()) } else { Ok(content) }
}
