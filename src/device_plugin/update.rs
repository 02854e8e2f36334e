//! Computes the built-in plugin's next device lists, with the phase of each share.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use super::lists::{DeviceLists, ListedShare, NODE_STATUS_DELAY, Resource, Scatter};
use super::{ContainerRequest, Refusal, scatter};
use crate::model::{
    Advertise, Allocations, DeviceName, DriverFiles, GpuId, Holder, MONITOR_RESOURCE, Origin,
    Plugins, Runtime, ShareId, SharedGpu, Shares, Source,
};
use crate::policy::life_cycle::{self, Facts, Occupancy, Phase, Retirement};

const MONITOR_DEVICES: u32 = 100;
/// The least time for which a share is unhealthy before it goes, so that the list is really sent.
const UNHEALTHY_FOR: Duration = Duration::from_millis(500);
/// The time that the scheduler needs to send a Pending pod in the place of one that has ended.
const VACATED_FOR: Duration = Duration::from_secs(5);

/// What the device lists depend on, besides the allocations. Only a reconcile changes it.
#[derive(Debug, Default)]
pub struct ListInputs {
    pub shares: Shares,
    pub driver_files: DriverFiles,
    pub runtime: Runtime,
    pub plugins: Plugins,
    pub monitor: bool,
    pub force: bool,
    /// When the kubelet was observed, unless its response is outstanding.
    pub observed_at: Option<Duration>,
    /// The devices that the kubelet had as healthy then.
    pub allocatable: Arc<BTreeSet<DeviceName>>,
}

/// Each device's share and facts, by resource and id.
type Devices<'a> = BTreeMap<String, BTreeMap<String, (Option<ShareId>, Facts<'a>)>>;

/// Returns the lists that follow `before`, which the kubelet has now. `reserved` counts the shares
/// that claims on the node wait for.
pub fn update(
    inputs: &ListInputs,
    allocations: &Allocations,
    reserved: &BTreeMap<GpuId, usize>,
    before: &DeviceLists,
    now: Duration,
) -> DeviceLists {
    let mut lists = DeviceLists {
        shared_gpus: inputs.shares.all().map(|shared| (shared.gpu.id, shared.clone())).collect(),
        driver_files: inputs.driver_files.clone(),
        runtime: inputs.runtime,
        ..DeviceLists::default()
    };
    let mut all = wanted_or_held(inputs, allocations, reserved, before);
    for (resource, listed) in &before.resources {
        let devices = all.entry(resource.clone()).or_default();
        // While a refusal is held back, the kubelet can ask for nothing else.
        let responded_at = listed.refused_at.map(|at| at + NODE_STATUS_DELAY).unwrap_or_default();
        for (id, device) in &listed.devices {
            if !devices.contains_key(id) {
                let name = DeviceName { resource: resource.clone(), id: id.clone() };
                let is_due = if device.phase == Phase::Retiring(Retirement::Vacated) {
                    now >= device.since.max(responded_at) + VACATED_FOR
                } else {
                    inputs.observed_at.is_some_and(|at| at >= device.since + UNHEALTHY_FOR)
                        && !inputs.allocatable.contains(&name)
                };
                devices.insert(name.id, (device.share, Facts { is_due, ..Facts::default() }));
            }
        }
    }
    for (name, devices) in all {
        let devices = devices.into_iter().filter_map(|(id, (share, facts))| {
            let old = before.device(&name, &id);
            let phase = life_cycle::next(old.map_or(Phase::Gone, |old| old.phase), facts);
            let since = old.filter(|old| old.phase == phase).map_or(now, |old| old.since);
            (phase != Phase::Gone).then_some((id, ListedShare { share, phase, since }))
        });
        let is_contested = inputs.plugins.conflicting_plugin(&name).is_some();
        let previous = before.resources.get(&name);
        let refused_at = previous.and_then(|previous| previous.refused_at);
        let mut resource =
            Resource { devices: devices.collect(), is_contested, scatter: None, refused_at };
        resource.scatter = previous.and_then(|previous| scatter::next(previous, &resource, &lists));
        lists.resources.extend((!resource.devices.is_empty()).then_some((name, resource)));
    }
    lists.provisioned = before.provisioned.clone().filter(|_| needs_no_more(&lists, before));
    lists
}

fn wanted_or_held<'a>(
    inputs: &'a ListInputs,
    allocations: &'a Allocations,
    reserved: &BTreeMap<GpuId, usize>,
    before: &DeviceLists,
) -> Devices<'a> {
    // Not even `force` takes away an id that the kubelet is allocating.
    // Nor is a cordon a change that it could hurry.
    let is_cordoned = |gpu| {
        inputs.shares.present().any(|shared| shared.is_cordoned && Some(shared.gpu.id) == gpu)
    };
    let counts = |holder: &&Holder| {
        !inputs.force || holder.source == Source::Grant || is_cordoned(holder.device.gpu)
    };
    let holders = allocations.holders.iter().filter(counts);
    let monitors = allocations.monitors.iter().filter(counts);
    let mut all = Devices::new();
    let mut list = |resource: &str, id: &str, share, is_wanted, holder: Option<&'a Holder>| {
        let facts = Facts { is_wanted, holder: holder.map(|held| &held.source), is_due: false };
        all.entry(resource.into()).or_default().entry(id.into()).or_insert((share, facts));
    };
    let is_builtin = |shared: &&SharedGpu| shared.advertise == Advertise::Builtin;
    for shared in inputs.shares.shared_gpus.iter().filter(is_builtin) {
        let resource = shared.resource().unwrap_or_default();
        let reserved = reserved.get(&shared.gpu.id).copied().unwrap_or(0);
        let occupancy = Occupancy::new(shared, holders.clone(), reserved);
        let was_listed = |share: ShareId| {
            let listed = before.device(&resource, &share.to_string());
            listed.is_some_and(|device| device.phase != Phase::Retiring(Retirement::Unhealthy))
        };
        for share in occupancy.offered(was_listed).into_iter().filter(|_| !shared.is_cordoned) {
            list(&resource, &share.to_string(), Some(share), true, None);
        }
        // A stock plugin's id under the same name is listed too, in the place of a share.
        for (share, holder) in occupancy.holders() {
            if let Some(name) = holder.device.name().filter(|name| name.resource == resource) {
                let is_wanted =
                    !shared.is_cordoned && occupancy.keeps(share) && name.id == share.to_string();
                list(&resource, &name.id, Some(share), is_wanted, Some(holder));
            }
        }
    }
    for (name, holder) in monitors.filter_map(|holder| Some((holder.device.name()?, holder))) {
        list(MONITOR_RESOURCE, &name.id, None, inputs.monitor, Some(holder));
    }
    for place in (0..MONITOR_DEVICES).filter(|_| inputs.monitor) {
        list(MONITOR_RESOURCE, &format!("all-gpus-{place}"), None, true, None);
    }
    // Shares may be held under a name or a mode that the settings no longer give them.
    for holder in holders {
        if let Origin::Builtin(DeviceName { resource, id }) = &holder.device.origin {
            list(resource, id, holder.device.share, false, Some(holder));
        }
    }
    all
}

/// Withdraws shares after a refusal, so that the pod's successor is not sent here to fail too.
pub fn refused(
    lists: &mut DeviceLists,
    request: ContainerRequest,
    refusal: &Refusal,
    now: Duration,
) {
    let Some(resource) = lists.resources.get_mut(request.resource) else { return };
    resource.refused_at = Some(now);
    if let Refusal::Scattered(_) = refusal {
        let refused_ids = request.required.iter().cloned().collect();
        resource.scatter = Some(Scatter { request: request.count, refused_ids, emptiest: None });
    }
    for device in resource.devices.values_mut() {
        if device.phase == Phase::Retiring(Retirement::Vacated) {
            (device.phase, device.since) = (Phase::Retiring(Retirement::Unhealthy), now);
        }
    }
}

/// Whether every file that Allocate responses refer to was needed `before` as well.
fn needs_no_more(lists: &DeviceLists, before: &DeviceLists) -> bool {
    let has_nodes = |SharedGpu { gpu, advertise, .. }: &SharedGpu| {
        let old = before.shared_gpus.get(&gpu.id).filter(|old| old.count > 0 && old.is_present);
        old.is_some_and(|old| old.gpu.nodes == gpu.nodes && old.advertise == *advertise)
            && lists.driver_files.of(gpu) == before.driver_files.of(gpu)
    };
    lists.monitored().all(has_nodes)
        && lists.resources.keys().all(|name| before.resources.contains_key(name))
}
