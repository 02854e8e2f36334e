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
use crate::model::{Code, Inventory};
use crate::watch::{Wake, Watcher};

const LOCK_RETRY: Duration = Duration::from_millis(200);

pub struct Start {
    pub agent: Agent,
    pub settings: Settings,
    /// The look by which the settings were checked, if the first pass can go by it.
    pub inventory: Option<Inventory>,
}

/// `None` if a signal ended the wait for another agent's lock.
pub async fn start(
    host: &Host,
    sources: &Sources,
    may_wait: bool,
    watcher: &mut Watcher,
) -> Result<Option<Start>, Refusal> {
    // Checked against the host before the lock is made, so that bad settings leave no trace.
    let mut settings = sources.load(host)?;
    let stored = Memory::load(host);
    let mut memory = stored.clone();
    let mut inventory = look(host, &mut memory, &watcher.incidents(host).0).ok();
    if let Some(inventory) = &inventory {
        decide(&settings, inventory)?;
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
        (settings, inventory) = (sources.load(host)?, None);
    }
    // The lock's last holder may have learnt more than our look did.
    let latest = Memory::load(host);
    if latest != stored {
        (memory, inventory) = (latest, None);
        watcher.rewind();
    }
    Ok(Some(Start { agent: Agent::new(host, memory, lock), settings, inventory }))
}
