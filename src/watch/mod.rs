//! Signals, uevents and inotify, as wake-ups. None says what happened, only "look again".

mod folders;
mod readiness;
mod signals;
mod uevents;

use std::future::pending;
use std::io;

use tracing::warn;

pub use folders::Interest;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Wake {
    Host,
    /// A config file was touched, and may still be half written.
    Config,
    Hangup,
    Stop,
}

pub struct Watcher {
    signals: signals::Signals,
    uevents: Option<uevents::Uevents>,
    folders: Option<folders::Folders>,
}

impl Watcher {
    /// Hears only signals, until [`Watcher::watch_host`].
    pub fn new() -> io::Result<Self> {
        Ok(Self { signals: signals::Signals::new()?, uevents: None, folders: None })
    }

    /// A source that fails costs only speed, since the resync sees everything.
    pub fn watch_host(&mut self) {
        let slow =
            |source, error| warn!("cannot listen to {source}, so changes show late: {error}");
        self.uevents = uevents::Uevents::new().map_err(|error| slow("uevents", error)).ok();
        self.folders = folders::Folders::new().map_err(|error| slow("inotify", error)).ok();
    }

    /// Call before each look at the host, so that no change falls between the two.
    pub fn aim(&mut self, interests: impl FnOnce() -> Vec<Interest>) {
        if let Some(folders) = &mut self.folders {
            folders.aim(interests());
        }
    }

    /// Safe to cancel.
    pub async fn next(&mut self) -> Wake {
        let Self { signals, uevents, folders } = self;
        tokio::select! {
            biased;
            wake = signals.next() => wake,
            wake = or_never(uevents.as_mut().map(uevents::Uevents::next)) => wake,
            wake = or_never(folders.as_mut().map(folders::Folders::next)) => wake,
        }
    }
}

pub async fn or_never<T>(future: Option<impl Future<Output = T>>) -> T {
    match future {
        Some(future) => future.await,
        None => pending().await,
    }
}
