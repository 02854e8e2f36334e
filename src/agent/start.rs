//! Getting to the first pass: good settings, and the lock.

use std::time::Duration;

use tokio::time::sleep;
use tracing::info;

use super::lock::Lock;
use super::memory::Memory;
use super::pass::Agent;
use super::survey::{decide, look};
use super::{Refusal, systemd};
use crate::config::{Settings, Sources};
use crate::host::Host;
use crate::model::Code;
use crate::watch::{Wake, Watcher};

const LOCK_RETRY: Duration = Duration::from_millis(200);

/// `None` if a signal ended the wait for another agent's lock.
pub async fn start(
    host: &Host,
    sources: &Sources,
    may_wait: bool,
    watcher: &mut Watcher,
) -> Result<Option<(Agent, Settings)>, Refusal> {
    // Checked against the host before the lock is made, so that bad settings leave no trace.
    let mut settings = sources.load(host)?;
    let stored = Memory::load(host);
    let mut memory = stored.clone();
    if let Ok(inventory) = look(host, &mut memory, &watcher.incidents(host).0) {
        decide(&settings, &inventory)?;
    }

    let mut has_waited = false;
    let lock = loop {
        match Lock::take(host) {
            Ok(lock) => break lock,
            Err(held) if !may_wait || held.code != Code::AgentRunning => {
                return Err(Refusal::Failed(held));
            }
            Err(_) if has_waited => {}
            Err(held) => {
                info!("waiting: {}", held.message);
                systemd::status("waiting for another agent's lock");
                has_waited = true;
            }
        }
        tokio::select! {
            Wake::Stop = watcher.next() => return Ok(None),
            () = sleep(LOCK_RETRY) => {}
        }
    };
    if has_waited {
        settings = sources.load(host)?;
    }
    // The lock's last holder may have learnt more than our look did.
    let latest = Memory::load(host);
    if latest != stored {
        memory = latest;
        watcher.rewind();
    }
    Ok(Some((Agent::new(host, memory, lock), settings)))
}
