//! inotify, for what no uevent announces: NVIDIA's nodes, sockets, edits and deletions.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};

use std::io;
use std::path::PathBuf;

use inotify::{EventMask, Inotify, WatchDescriptor, WatchMask};

use tracing::warn;

use super::Wake;
use super::readiness::Readiness;
use crate::host::DRAFT_NAME;

const ENTRY_CHANGES: WatchMask = WatchMask::CREATE
    .union(WatchMask::DELETE)
    .union(WatchMask::MOVE)
    .union(WatchMask::MOVE_SELF)
    .union(WatchMask::ONLYDIR)
    .union(WatchMask::MASK_ADD);

/// The entries of one folder whose names start with a prefix.
#[derive(Debug, Clone)]
pub struct Interest {
    /// A path of this process. It need not exist yet.
    pub folder: PathBuf,
    pub prefix: OsString,
    /// Whether writes to the entries count. In /dev they would come with every use of a device.
    pub content: bool,
    pub wake: Wake,
}

pub struct Folders {
    inotify: Inotify,
    readiness: Readiness,
    watches: HashMap<WatchDescriptor, Vec<Interest>>,
    has_warned: bool,
}

impl Folders {
    pub fn new() -> io::Result<Self> {
        let inotify = Inotify::init()?;
        let readiness = Readiness::of(&inotify)?;
        Ok(Self { inotify, readiness, watches: HashMap::new(), has_warned: false })
    }

    pub fn aim(&mut self, interests: Vec<Interest>) {
        let earlier = std::mem::take(&mut self.watches);
        for interest in interests {
            if let Err(error) = self.add(interest)
                && !std::mem::replace(&mut self.has_warned, true)
            {
                warn!("cannot watch every folder, so some changes show late: {error}");
            }
        }
        for watch in earlier.into_keys().filter(|watch| !self.watches.contains_key(watch)) {
            // The kernel has already dropped the watch of a folder that is gone.
            self.inotify.watches().remove(watch).ok();
        }
    }

    /// For a folder that is not there, the nearest one above it is watched for its arrival.
    fn add(&mut self, interest: Interest) -> io::Result<()> {
        let mut mask = ENTRY_CHANGES;
        mask.set(WatchMask::MODIFY | WatchMask::CLOSE_WRITE, interest.content);
        let error = match self.inotify.watches().add(&interest.folder, mask) {
            Ok(watch) => {
                self.watches.entry(watch).or_default().push(interest);
                return Ok(());
            }
            Err(error) => error,
        };
        let is_absent =
            matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory);
        let (true, Some(above), Some(name)) =
            (is_absent, interest.folder.parent(), interest.folder.file_name())
        else {
            return Err(error);
        };
        self.add(Interest {
            folder: above.into(),
            prefix: name.into(),
            content: false,
            ..interest
        })?;
        // It may have come between the two attempts.
        if interest.folder.is_dir() { self.add(interest) } else { Ok(()) }
    }

    pub async fn next(&mut self) -> Wake {
        let mut buffer = [0; 16 << 10];
        let read = || {
            let events = self.inotify.read_events(&mut buffer)?;
            let wakes = events.filter_map(|event| match self.watches.get(&event.wd) {
                _ if event.mask.contains(EventMask::Q_OVERFLOW) => Some(Wake::Config),
                interests => wake_for(interests?, event.name),
            });
            Ok(wakes.max())
        };
        self.readiness.until(read).await
    }
}

/// An event without a name is about the folder itself.
fn wake_for(interests: &[Interest], name: Option<&OsStr>) -> Option<Wake> {
    // A write that keeps failing makes and removes its draft, and must not wake the next attempt.
    if name == Some(DRAFT_NAME.as_ref()) {
        return None;
    }
    let concerned = interests.iter().filter(|interest| {
        name.is_none_or(|name| {
            name.as_encoded_bytes().starts_with(interest.prefix.as_encoded_bytes())
        })
    });
    concerned.map(|interest| interest.wake).max()
}
