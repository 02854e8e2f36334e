//! inotify, for what no uevent announces: NVIDIA's device nodes, sockets, edits and deletions.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use inotify::{EventMask, Inotify, WatchDescriptor, WatchMask};
use rustix::io::Errno;

use super::Wake;
use super::readiness::Readiness;
use crate::host::TEMP_NAME;
use crate::model::{Code, Finding};

const ENTRY_CHANGES: WatchMask = WatchMask::CREATE
    .union(WatchMask::DELETE)
    .union(WatchMask::MOVE)
    .union(WatchMask::MOVE_SELF)
    .union(WatchMask::ONLYDIR)
    .union(WatchMask::MASK_ADD);

/// The entries of one directory whose names start with a prefix.
#[derive(Debug, Clone)]
pub struct WatchedPath {
    /// The directory as this process sees it. It need not exist yet.
    pub directory: PathBuf,
    pub prefix: OsString,
    /// Whether writes to the entries count. In /dev they would come with every use of a device.
    pub content: bool,
    pub wake: Wake,
}

pub struct Directories {
    events: Events,
    readiness: Readiness,
    /// What [`Directories::drain_events`] has read, for [`Directories::next`] to report.
    unreported: Option<Wake>,
}

struct Events {
    inotify: Inotify,
    watches: HashMap<WatchDescriptor, Vec<WatchedPath>>,
    /// The files that were written to and not yet closed, each with its directory's watch.
    open_files: HashMap<PathBuf, WatchDescriptor>,
}

impl Directories {
    fn new() -> io::Result<Self> {
        let inotify = Inotify::init()?;
        let readiness = Readiness::of(&inotify)?;
        let events = Events { inotify, watches: HashMap::new(), open_files: HashMap::new() };
        Ok(Self { events, readiness, unreported: None })
    }

    /// Replaces the watched paths. If one of them fails, the others are still watched.
    fn watch(&mut self, paths: Vec<WatchedPath>) -> io::Result<()> {
        let earlier = std::mem::take(&mut self.events.watches);
        let outcomes: Vec<_> = paths.into_iter().map(|watched| self.add(watched)).collect();
        for watch in earlier.into_keys().filter(|watch| !self.events.watches.contains_key(watch)) {
            // The kernel has already dropped the watch of a directory that is gone.
            self.events.inotify.watches().remove(watch).ok();
        }
        self.events.open_files.retain(|_, watch| self.events.watches.contains_key(watch));
        outcomes.into_iter().collect()
    }

    pub fn is_being_written(&self, file: &Path) -> bool {
        self.events.open_files.contains_key(file)
    }

    /// Forgets the open files. A file that is truncated by its path never has a close event.
    pub fn forget_writers(&mut self) {
        self.drain_events();
        self.events.open_files.clear();
    }

    /// For a directory that is not there, the nearest one above it is watched for its arrival.
    fn add(&mut self, watched: WatchedPath) -> io::Result<()> {
        let mut mask = ENTRY_CHANGES;
        mask.set(WatchMask::MODIFY | WatchMask::CLOSE_WRITE, watched.content);
        let error = match self.events.inotify.watches().add(&watched.directory, mask) {
            Ok(watch) => {
                self.events.watches.entry(watch).or_default().push(watched);
                return Ok(());
            }
            Err(error) => error,
        };
        let is_absent = matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory);
        let (parent, name) = (watched.directory.parent(), watched.directory.file_name());
        let (true, Some(parent), Some(name)) = (is_absent, parent, name) else { return Err(error) };
        let (directory, prefix) = (parent.into(), name.into());
        self.add(WatchedPath { directory, prefix, content: false, wake: watched.wake })?;
        // The directory may have appeared between the two attempts.
        if watched.directory.is_dir() { self.add(watched) } else { Ok(()) }
    }

    /// Reads events until none is left. Returns whether one was about the configuration.
    pub fn drain_events(&mut self) -> bool {
        let wake = std::iter::from_fn(|| self.events.read().ok()).flatten().max();
        self.unreported = self.unreported.max(wake);
        wake == Some(Wake::Config)
    }

    /// Reads the events, and returns the wake-up that they have for [`Directories::next`].
    pub fn waiting(&mut self) -> &mut Option<Wake> {
        self.drain_events();
        &mut self.unreported
    }

    pub async fn next(&mut self) -> Wake {
        match self.unreported.take() {
            Some(wake) => wake,
            None => self.readiness.until(|| self.events.read()).await,
        }
    }
}

impl Events {
    fn read(&mut self) -> io::Result<Option<Wake>> {
        let mut buffer = [0; 16 << 10];
        let mut wake = None;
        for event in self.inotify.read_events(&mut buffer)? {
            if event.mask.contains(EventMask::Q_OVERFLOW) {
                self.open_files.clear();
                wake = wake.max(Some(Wake::Config));
            }
            let paths = self.watches.get(&event.wd).map_or(&[][..], Vec::as_slice);
            wake = wake.max(wake_for(paths, event.name));
            let configs = paths.iter().filter(|watched| watched.wake == Wake::Config);
            for file in configs.filter_map(|config| Some(config.directory.join(event.name?))) {
                match event.mask.contains(EventMask::MODIFY) {
                    true => self.open_files.insert(file, event.wd.clone()),
                    false => self.open_files.remove(&file),
                };
            }
        }
        Ok(wake)
    }
}

/// Watches exactly `paths`, and first creates the inotify instance if `slot` has none.
pub fn watch_paths(slot: &mut Option<Directories>, paths: Vec<WatchedPath>) -> Result<(), Finding> {
    let directories = slot.take().map_or_else(Directories::new, Ok).map_err(watch_failed)?;
    slot.insert(directories).watch(paths).map_err(watch_failed)
}

/// The kernel's errors for its two inotify limits name neither, so the fix does.
fn watch_failed(error: io::Error) -> Finding {
    let fix = match Errno::from_io_error(&error) {
        Some(Errno::MFILE) => {
            "raise the sysctl fs.inotify.max_user_instances, or the process's limit on open files"
        }
        Some(Errno::NOSPC) => "raise the sysctl fs.inotify.max_user_watches",
        _ => "run the agent as root",
    };
    Code::WatchFailed
        .warning(format!("cannot watch for changes by inotify ({error}), so some show late"), fix)
}

/// An event without a name is about the directory itself.
fn wake_for(paths: &[WatchedPath], name: Option<&OsStr>) -> Option<Wake> {
    // A failing write creates and removes its temporary file, which must not trigger the retry.
    if name == Some(TEMP_NAME.as_ref()) {
        return None;
    }
    let name = name.map(OsStr::as_bytes);
    let matches = |prefix: &OsStr| name.is_none_or(|name| name.starts_with(prefix.as_bytes()));
    paths.iter().filter(|watched| matches(&watched.prefix)).map(|watched| watched.wake).max()
}
