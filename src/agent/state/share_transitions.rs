//! The state transitions of the shares.
//!
//! Each ends by refreshing the device lists under the same lock, so the kubelet is never granted an
//! id that its list is about to lose.

use std::collections::{BTreeMap, HashSet};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;

use super::{Inner, State, trace_holders};
use crate::device_plugin::{
    self, Allocator, ContainerRequest, DeviceLists, ListInputs, Provisioned, Refusal,
};
use crate::dra::DriverState;
use crate::kubelet::read_checkpoint;
use crate::model::{Allocations, ContainerEdits, DeviceName, KubeletObservation, Runtime, Shares};
use crate::policy;
use crate::stock::Tracer;

/// The shares and their holders, as they were when the device lists were made from them.
pub struct Decided {
    pub shares: Shares,
    pub allocations: Allocations,
    pub lists: Arc<DeviceLists>,
}

impl State {
    pub fn device_lists(&self) -> watch::Receiver<Arc<DeviceLists>> {
        self.lock().lists.subscribe()
    }

    pub fn driver_states(&self) -> watch::Receiver<DriverState> {
        self.lock().driver.subscribe()
    }

    /// Returns who holds what, with the ids traced by `tracer`.
    pub fn allocations(&self, tracer: &Tracer) -> Allocations {
        self.read(|boot| trace_holders::allocations(&boot.tracker, tracer, &boot.claims))
    }

    /// Whether [`State::observed`] would change anything.
    pub fn would_learn_from(&self, observation: &KubeletObservation) -> bool {
        self.read(|boot| {
            let mut tracker = boot.tracker.clone();
            tracker.observe(observation);
            tracker != boot.tracker
        })
    }

    /// Records a reconcile's decision. From here on no unwanted share gets a new holder, so the
    /// reconcile can safely remove what the returned holders do not need.
    pub fn shares_decided(
        &self,
        mut inputs: ListInputs,
        tracer: Tracer,
        driver_socket: Option<PathBuf>,
    ) -> Decided {
        let inner = &mut *self.lock();
        if !inputs.force {
            let held = trace_holders::allocations(&inner.boot.tracker, &tracer, &inner.boot.claims);
            policy::leave_room_for_other_modes(&mut inputs.shares, &held);
        }
        let may_stand = device_plugin::stand_with_inputs(&inner.lists(), &inner.inputs, &inputs);
        (inner.inputs, inner.tracer, inner.driver_socket) = (inputs, tracer, driver_socket);
        inner.refresh_or_keep(may_stand, (self.clock)());
        let lists = inner.lists();
        inner.boot.tracker.adopt(lists.adopted());
        let shares = inner.inputs.shares.clone();
        Decided { shares, allocations: inner.allocations.clone(), lists }
    }

    /// Records how far a reconcile could create what the responses to Allocate refer to.
    pub fn provisioned(&self, provisioned: Provisioned) {
        let mut inner = self.lock();
        if inner.lists().provisioned.as_ref() != Some(&provisioned) {
            inner.edit_lists(|lists| lists.provisioned = Some(provisioned));
        }
    }
}

impl Allocator for State {
    fn lists(&self) -> Arc<DeviceLists> {
        self.lock().lists()
    }

    fn prefer(&self, request: ContainerRequest) -> Result<Vec<String>, Refusal> {
        let ContainerRequest { resource, available, required, .. } = request;
        // The required ids are held by an init container of the pod that is being admitted.
        let free: HashSet<_> = available.iter().filter(|id| !required.contains(id)).collect();
        let is_free = |name: &DeviceName| name.resource == resource && free.contains(&name.id);
        let (mut inner, now) = (self.lock(), (self.clock)());
        if inner.boot.tracker.release(is_free, now) {
            inner.refresh(now);
        }
        device_plugin::prefer(&inner.lists(), request)
            .inspect_err(|refusal| inner.refused(request, refusal, now))
    }

    fn allocate(
        &self,
        resource: &str,
        ids: &[String],
        runtime: Runtime,
    ) -> Result<ContainerEdits, Refusal> {
        let checkpoint = read_checkpoint(&self.host);
        let device = |id: &String| DeviceName { resource: resource.into(), id: id.clone() };
        let devices: Vec<_> = ids.iter().map(device).collect();
        let (mut inner, now) = (self.lock(), (self.clock)());
        inner.boot.tracker.request(&devices, checkpoint.as_ref(), now);
        inner.refresh(now);
        let request =
            ContainerRequest { resource, available: ids, required: &[], count: ids.len() };
        let edits = device_plugin::allocate(&inner.lists(), resource, ids, runtime)
            .inspect_err(|refusal| inner.refused(request, refusal, now))?;

        let ungranted = inner.boot.tracker.clone();
        inner.boot.tracker.grant(&devices, now);
        if let Err(error) = inner.save(&self.host) {
            inner.boot.tracker = ungranted;
            return Err(Refusal::Unrecorded(error));
        }
        inner.refresh(now);
        Ok(edits)
    }
}

impl Inner {
    pub(super) fn lists(&self) -> Arc<DeviceLists> {
        Arc::clone(&self.lists.borrow())
    }

    /// Follows a change of the holders.
    pub(super) fn refresh(&mut self, now: Duration) {
        self.refresh_or_keep(true, now);
    }

    /// The lists are kept if they `may_stand` by their inputs, and do so by their holders.
    fn refresh_or_keep(&mut self, may_stand: bool, now: Duration) {
        let held = trace_holders::allocations(&self.boot.tracker, &self.tracer, &self.boot.claims);
        let mut reserved = BTreeMap::new();
        for device in self.queued_claims.values().flat_map(|claim| &claim.devices) {
            *reserved.entry(device.gpu).or_default() += device.shares.len();
        }
        let lists = self.lists();
        let stands = may_stand
            && reserved.is_empty()
            && self.reserved.is_empty()
            && device_plugin::stand_with_holders(&lists, &self.inputs, &self.allocations, &held);
        (self.allocations, self.reserved) = (held, reserved);
        if stands {
            self.lists_kept_at = Some(now);
        } else {
            self.rebuild_lists(&lists, now);
        }
        let socket = self.driver_socket.clone();
        let driver = DriverState::new(socket, &self.boot.claims, &self.inputs.shares);
        if *self.driver.borrow() != driver {
            self.driver.send_replace(driver);
        }
    }

    fn rebuild_lists(&mut self, before: &DeviceLists, now: Duration) {
        let lists =
            device_plugin::update(&self.inputs, &self.allocations, &self.reserved, before, now);
        let cannot_record = self.save_failure.clone();
        self.lists.send_replace(Arc::new(DeviceLists { cannot_record, ..lists }));
        self.lists_kept_at = None;
    }

    /// Brings the phases up to date, for a change after which they matter to the kubelet.
    fn catch_up(&mut self) {
        if let Some(kept_at) = self.lists_kept_at {
            self.rebuild_lists(&self.lists(), kept_at);
        }
    }

    pub(super) fn edit_lists(&mut self, edit: impl FnOnce(&mut DeviceLists)) {
        self.catch_up();
        self.lists.send_modify(|lists| edit(Arc::make_mut(lists)));
    }

    fn refused(&mut self, request: ContainerRequest, refusal: &Refusal, now: Duration) {
        self.catch_up();
        let mut before = DeviceLists::clone(&self.lists());
        device_plugin::refused(&mut before, request, refusal, now);
        self.rebuild_lists(&before, now);
    }
}
