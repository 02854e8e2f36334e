//! One writer at a time.
//!
//! A POSIX record lock names its holder without anything being written, ends with its process,
//! and does not pass to the NVML child.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{FlockOperation, fcntl_lock};
use rustix::io::Errno;
use rustix::process::{Flock, FlockType, fcntl_getlk};

use crate::host::{self, Host};
use crate::model::{Code, Finding};
use crate::provision::write_failed;

pub const FILE: &str = "/run/gpushare/lock";

#[derive(Debug)]
pub struct Lock {
    file: File,
    /// System folders that had to be made for it, for the ledger.
    pub made_folders: Vec<PathBuf>,
}

impl Lock {
    /// Does not wait. The finding has the code `agent-running` if waiting would help.
    pub fn take(host: &Host) -> Result<Self, Finding> {
        let path = Path::new(FILE);
        let failed = |error: host::Error| write_failed("lock", &error);
        let mut made_folders = host.missing_folders(path);
        made_folders.retain(|folder| !host::is_own(folder));
        host.make_parents(path).map_err(failed)?;
        let lock = Self { file: host.open_lock(path).map_err(failed)?, made_folders };
        match fcntl_lock(&lock.file, FlockOperation::NonBlockingLockExclusive) {
            // `clean` may have removed the file between our opening and our locking it.
            Ok(()) if !lock.is_in_place(host) => Err(lock.held()),
            Ok(()) => Ok(lock),
            Err(Errno::AGAIN | Errno::ACCESS) => Err(lock.held()),
            Err(errno) => Err(failed(host::Error::new("lock", path, errno.into()))),
        }
    }

    /// Whether some agent holds it. `None` without the right to look. Never call this while holding
    /// it, since closing any descriptor of the file ends the process's lock.
    pub fn is_taken(host: &Host) -> Option<bool> {
        let Some(file) = host.open(FILE).ok()? else { return Some(false) };
        Some(fcntl_getlk(&file, &Flock::from(FlockType::WriteLock)).ok()?.is_some())
    }

    /// False once another program has deleted the file, when the lock keeps nobody out.
    pub fn is_in_place(&self, host: &Host) -> bool {
        self.file.metadata().is_ok_and(|file| file.nlink() > 0) && host.exists(FILE)
    }

    fn held(&self) -> Finding {
        let holder = fcntl_getlk(&self.file, &Flock::from(FlockType::WriteLock));
        let name = match holder.ok().flatten().and_then(|lock| lock.pid) {
            Some(pid) => format!("pid {pid}"),
            None => "in another PID namespace".into(),
        };
        Code::AgentRunning.error(
            format!("another gpushare-agent ({name}) is running and holds {FILE}"),
            "stop it first; to change its settings, edit its config, which it reloads by itself",
        )
    }
}
