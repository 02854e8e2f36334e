//! Preparing a claim is recording it: each pass makes the CDI devices of what is recorded.

use super::pass::Agent;
use crate::model::{Claim, Claims};
use crate::policy;
use crate::provision::claims;

impl Agent {
    /// One that is recorded already does not need the API server's answer.
    pub fn prepare(
        &mut self,
        uid: &str,
        allocated: Result<Claim, String>,
    ) -> Result<Claim, String> {
        let mut all = self.memory.known_claims(&self.host).map_err(|finding| finding.message)?;
        let allocated = allocated.or_else(|error| all.get(uid).cloned().ok_or(error))?;
        let claim = policy::admit(uid, allocated, &all, &self.snapshot)?;
        if all.insert(uid.into(), claim.clone()).as_ref() != Some(&claim) {
            self.record(all)?;
        }
        Ok(claim)
    }

    pub fn unprepare(&mut self, uids: &[String]) -> Result<(), String> {
        let mut all = self.memory.known_claims(&self.host).map_err(|finding| finding.message)?;
        match all.extract_if(.., |uid, _| uids.contains(uid)).count() {
            0 => Ok(()),
            _ => self.record(all),
        }
    }

    fn record(&mut self, all: Claims) -> Result<(), String> {
        claims::save(&self.host, &all).map_err(|error| error.to_string())?;
        self.memory.claims = all;
        Ok(())
    }

    /// Whether the last pass has made the claim's CDI devices.
    pub fn check_prepared(&self, claim: &Claim) -> Result<(), String> {
        let mut gpus = claim.devices.iter().map(|device| device.gpu);
        match gpus.find(|gpu| !self.cdi_gpus.contains(gpu)) {
            None => Ok(()),
            Some(gpu) => Err(format!(
                "GPU {gpu} is gone, or its CDI spec could not be written: see the agent's log"
            )),
        }
    }
}
