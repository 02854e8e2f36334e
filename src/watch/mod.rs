//! Signals, uevents, inotify and the kernel's log, as wake-ups.
//!
//! An event only triggers a reconcile. GPU faults alone are kept, since no scan could find them.

mod backoff;
mod directories;
mod kernel_log;
mod readiness;
mod signals;
mod socket_directory;
mod throttle;
mod uevents;

use std::future::pending;
use std::io;
use std::path::Path;

use tracing::warn;

pub use backoff::Backoff;
pub use directories::WatchedPath;
use directories::{Directories, watch_paths};
pub use kernel_log::{KernelLog, LineParser};
pub use socket_directory::DirectoryWatch;
pub use throttle::Throttle;

use crate::host::{self, Host};
use crate::model::{FaultEvent, Finding};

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
    watches_host: bool,
    directories: Option<Directories>,
    kernel_log: Option<KernelLog>,
    kernel_log_failure: Option<host::Error>,
}

impl Watcher {
    /// Listens only for signals until [`Watcher::watch_host`] is called.
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            signals: signals::Signals::new()?,
            uevents: None,
            watches_host: false,
            directories: None,
            kernel_log: None,
            kernel_log_failure: None,
        })
    }

    /// A source that fails costs only speed, since the resync sees everything.
    pub fn watch_host(&mut self, is_gpu_driver: fn(&str) -> bool) {
        let slow = |error| warn!("cannot listen to uevents, so changes show late: {error}");
        self.uevents = uevents::Uevents::new(is_gpu_driver).map_err(slow).ok();
        self.watches_host = true;
    }

    /// Call before each scan of the host, so that no change falls between the two.
    pub fn watch(&mut self, paths: impl FnOnce() -> Vec<WatchedPath>) -> Result<(), Finding> {
        if self.watches_host { watch_paths(&mut self.directories, paths()) } else { Ok(()) }
    }

    /// Whether a program has written to this file of the configuration, and still has it open.
    pub fn is_being_written(&self, file: &Path) -> bool {
        self.directories.as_ref().is_some_and(|directories| directories.is_being_written(file))
    }

    /// Reads the waiting inotify events, and keeps their wake-up for [`Watcher::next`].
    /// Returns whether one was about the configuration.
    pub fn drain_events(&mut self) -> bool {
        self.directories.as_mut().is_some_and(Directories::drain_events)
    }

    /// Whether inotify has a wake-up for [`Watcher::next`].
    pub fn has_events(&mut self) -> bool {
        self.directories.as_mut().is_some_and(|directories| directories.waiting().is_some())
    }

    /// Drops the waiting inotify events, unless one is about the configuration.
    pub fn discard_host_events(&mut self) {
        if let Some(directories) = &mut self.directories {
            directories.waiting().take_if(|wake| *wake == Wake::Host);
        }
    }

    pub fn forget_writers(&mut self) {
        self.directories.iter_mut().for_each(Directories::forget_writers);
    }

    /// Why the kernel's log cannot be read, if it cannot.
    pub fn kernel_log_failure(&self) -> Option<&host::Error> {
        self.kernel_log_failure.as_ref()
    }

    /// Returns the fault events since the last call. `parse` also serves until the next.
    pub fn faults(&mut self, host: &Host, parse: LineParser) -> Vec<FaultEvent> {
        if self.kernel_log.as_ref().is_none_or(KernelLog::was_deleted) {
            self.kernel_log_failure = None;
            let opened = KernelLog::open(host, parse.clone());
            let remember = |error| self.kernel_log_failure = Some(error);
            self.kernel_log = opened.map_err(remember).ok().flatten();
        }
        self.kernel_log.iter_mut().for_each(|log| log.set_parser(parse.clone()));
        let mut faults = self.kernel_log.as_mut().map(KernelLog::faults).unwrap_or_default();
        faults.extend(self.uevents.iter_mut().flat_map(|uevents| uevents.pending.drain(..)));
        faults
    }

    /// Makes the next call of [`Watcher::faults`] start with the log's oldest record.
    pub fn rewind(&mut self) {
        self.kernel_log = None;
    }

    /// Waits for the next wake-up. It is safe to cancel.
    pub async fn next(&mut self) -> Wake {
        tokio::select! {
            biased;
            wake = self.signals.next() => wake,
            wake = or_never(self.uevents.as_mut().map(uevents::Uevents::next)) => wake,
            wake = or_never(self.directories.as_mut().map(Directories::next)) => wake,
            wake = or_never(self.kernel_log.as_mut().map(KernelLog::next)) => wake,
        }
    }
}

/// Awaits `future`, or never completes if there is none.
pub async fn or_never<T>(future: Option<impl Future<Output = T>>) -> T {
    match future {
        Some(future) => future.await,
        None => pending().await,
    }
}
