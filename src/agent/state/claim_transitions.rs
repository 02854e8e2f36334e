//! The state transitions of the DRA claims.
//!
//! Preparing a claim means recording it. The kubelet is answered only once the record is
//! saved and the CDI devices of the claims in it are made.

use super::{State, trace_holders};
use crate::dra::{self, Claim, Claims, PrepareError, record};
use crate::host;
use crate::kubelet::read_checkpoint;
use crate::model::Finding;

type ClaimResult = Result<Claim, PrepareError>;

impl State {
    /// Adopts the stored claims, unless their file is lost or this boot's copy is ahead of it.
    pub(super) fn claims_read(&self, stored: &Result<Option<Claims>, Finding>) {
        let inner = &mut *self.lock();
        if let (Ok(Some(claims)), false) = (stored, inner.boot.has_unsaved_claims) {
            inner.boot.claims.clone_from(claims);
        }
        inner.stored_claims.clone_from(stored);
    }

    /// An already prepared claim keeps its shares, and needs no response from the API server.
    pub fn prepare(&self, uid: &str, allocated: ClaimResult) -> ClaimResult {
        let stored = record::load(&self.host);
        self.claims_read(&stored);
        stored.map_err(|finding| PrepareError::RecordUnusable(finding.message))?;
        let checkpoint = read_checkpoint(&self.host);
        let (inner, now) = (&mut *self.lock(), (self.clock)());
        let claim = match (inner.boot.claims.get(uid), allocated) {
            (Some(prepared), Err(_)) => return Ok(prepared.clone()),
            (Some(prepared), Ok(allocated)) if dra::is_same_allocation(prepared, &allocated) => {
                Ok(Claim { pods: allocated.pods, ..prepared.clone() })
            }
            (_, allocated) => {
                let allocated = allocated?;
                // A stock plugin may have admitted a pod since the last reconcile.
                inner.boot.tracker.request(&[], checkpoint.as_ref(), now);
                let mut others = inner.boot.claims.clone();
                others.remove(uid);
                let held = trace_holders::allocations(&inner.boot.tracker, &inner.tracer, &others);
                let admitted = dra::admit(allocated.clone(), &inner.inputs.shares, &held);
                let (queued, refused) = (&mut inner.queued_claims, &mut inner.boot.refused_claims);
                match admitted {
                    Err(PrepareError::Full(_)) => queued.insert(uid.into(), allocated),
                    Err(PrepareError::NoShare) => refused.insert(uid.into(), allocated),
                    _ => queued.remove(uid),
                };
                admitted
            }
        };
        if let Ok(claim) = &claim {
            inner.boot.has_unsaved_claims |=
                inner.boot.claims.insert(uid.into(), claim.clone()).as_ref() != Some(claim);
        }
        inner.refresh(now);
        claim
    }

    /// Forgets a claim. This cannot fail, so that a full disk keeps no pod from ending.
    pub fn unprepare(&self, uid: &str) {
        self.forget_claims(|other, _| other == uid);
    }

    /// Forgets claims whose pods are gone and that the kubelet has not unprepared. A claim that
    /// has been prepared again since then is kept.
    pub fn claims_abandoned(&self, abandoned: &Claims) {
        self.forget_claims(|uid, claim| abandoned.get(uid) == Some(claim));
    }

    fn forget_claims(&self, is_gone: impl Fn(&String, &Claim) -> bool) {
        let inner = &mut *self.lock();
        inner.queued_claims.retain(|uid, claim| !is_gone(uid, claim));
        inner.boot.refused_claims.retain(|uid, claim| !is_gone(uid, claim));
        let gone = inner.boot.claims.extract_if(.., |uid, claim| is_gone(uid, claim)).count();
        inner.boot.has_unsaved_claims |= gone > 0;
    }

    /// Returns the claims for which nothing on the node shows a pod.
    pub fn doubted_claims(&self) -> Claims {
        let inner = self.lock();
        let unlisted = dra::unlisted(&inner.allocations, &inner.boot.claims);
        let (queued, refused) = (inner.queued_claims.clone(), inner.boot.refused_claims.clone());
        unlisted.into_iter().chain(queued).chain(refused).collect()
    }

    /// Writes only if the file would change. An unusable file is never overwritten.
    pub fn save_claims(&self) -> host::Result<()> {
        let (claims, stored) = {
            let inner = self.lock();
            let Ok(stored) = inner.stored_claims.clone() else { return Ok(()) };
            (inner.boot.claims.clone(), stored)
        };
        if stored.unwrap_or_default() != claims {
            record::save(&self.host, &claims)?;
        }
        let mut inner = self.lock();
        inner.boot.has_unsaved_claims = inner.boot.claims != claims;
        inner.stored_claims = Ok(Some(claims));
        Ok(())
    }

    /// Saves the claims between two reconciles, with their copy in the boot state. Returns whether
    /// both are saved.
    pub fn save_claims_and_copy(&self) -> bool {
        let is_usable = self.lock().stored_claims.is_ok();
        is_usable && self.save_claims().is_ok() && self.lock().save(&self.host).is_ok()
    }

    /// Whether the claim would outlive a reboot.
    pub fn is_saved(&self, uid: &str, claim: &Claim) -> bool {
        let inner = self.lock();
        let stored = inner.stored_claims.iter().flatten().find_map(|claims| claims.get(uid));
        stored.is_some_and(|stored| stored.devices == claim.devices)
    }
}
