//! The agent that holds the lock, and what it knows of its last reconcile.

use std::collections::BTreeSet;

use super::apply::Outcome;
use super::lock::Lock;
use super::state::State;
use crate::device_plugin::Allocator;
use crate::dra::{Claim, PrepareError};
use crate::host::Host;
use crate::model::{Finding, GpuId, Inventory, KubeletObservation, KubeletReply, Snapshot};

/// Only it may change the host.
pub struct Agent {
    pub host: Host,
    pub state: State,
    pub lock: Lock,
    /// The node as the last reconcile left it.
    pub snapshot: Snapshot,
    pub inventory: Inventory,
    pub last_reply: KubeletReply,
    /// The GPUs that the CDI specs really give out.
    pub cdi_gpus: BTreeSet<GpuId>,
    /// Why the last reconcile could not save the claims.
    pub claims_failure: Option<String>,
}

impl Agent {
    pub fn new(host: &Host, state: State, lock: Lock) -> Self {
        let (snapshot, inventory, last_reply, cdi_gpus, claims_failure) = Default::default();
        Self {
            host: host.clone(),
            state,
            lock,
            snapshot,
            inventory,
            last_reply,
            cdi_gpus,
            claims_failure,
        }
    }

    /// Takes the lock anew if another program has deleted its file.
    pub fn keep_lock(&mut self) -> Result<(), Finding> {
        if !self.lock.is_in_place(&self.host) {
            self.lock = Lock::take(&self.host).map_err(|refusal| refusal.finding)?;
        }
        Ok(())
    }

    /// Keeps the last shares in the report of a reconcile that could change nothing.
    pub fn report_failure(&mut self, finding: Finding) -> Outcome {
        self.snapshot.findings = vec![finding];
        self.cdi_gpus.clear();
        Outcome { has_failed: true, ..Outcome::default() }
    }

    /// Whether this observation of the kubelet could change the result of the last reconcile.
    pub fn would_change(&self, observation: &KubeletObservation) -> bool {
        let lists = self.state.lists();
        observation.reply != self.last_reply
            || !self.snapshot.allocations.is_complete
            || lists.devices().any(|device| device.phase.is_retiring() && !device.phase.is_in_use())
            || self.state.would_learn_from(observation)
    }

    /// Checks that the claim is saved, and that its CDI devices are made.
    pub fn check_prepared(&self, uid: &str, claim: &Claim) -> Result<(), PrepareError> {
        let unsaved = self.claims_failure.as_ref().filter(|_| !self.state.is_saved(uid, claim));
        if let Some(failure) = unsaved {
            return Err(PrepareError::Unsaved(failure.clone()));
        }
        let missing = claim.devices.iter().find(|device| !self.cdi_gpus.contains(&device.gpu));
        missing.map_or(Ok(()), |device| Err(PrepareError::NoCdiDevice(device.gpu)))
    }
}
