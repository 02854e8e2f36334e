//! Builds the allocations by tracing the tracker's ids and the prepared claims to GPUs and shares.

use crate::dra::{self, Claims};
use crate::model::{
    Allocation, Allocations, Container, Device, Holder, Holding, KubeletObservation, ListedDevice,
    MONITOR_RESOURCE, Offered, Origin, Source,
};
use crate::policy::AllocationTracker;
use crate::stock::Tracer;

/// Returns what the kubelet lists and offers, without the holders.
pub fn listed(tracer: &Tracer, observation: &KubeletObservation, is_complete: bool) -> Allocations {
    let listing = observation.reply.listing();
    let allocatable = listing.and_then(|listing| listing.offered.as_ref());
    let recorded = observation.checkpoint.iter().flatten().flat_map(|(uid, allocations)| {
        allocations.iter().filter_map(|Allocation { container, device }| {
            let container = Container { name: container.clone(), ..Container::default() };
            let source = Source::Checkpoint { pod_uid: uid.clone() };
            Some(Holder { container, device: tracer.trace(device)?, source })
        })
    });
    Allocations {
        recorded: recorded.collect(),
        is_current: listing.is_some(),
        is_complete,
        offered: allocatable.map(|ids| Offered::new(ids.iter().filter_map(|id| tracer.trace(id)))),
        listed: listing.map(|listing| listing.containers.clone()).unwrap_or_default(),
        ..Allocations::default()
    }
}

/// Returns the holders and the monitors alone.
pub fn allocations(tracker: &AllocationTracker, tracer: &Tracer, claims: &Claims) -> Allocations {
    let mut allocations = Allocations::default();
    for (Holding { container, device }, source) in tracker.holdings() {
        let holder = |device| Holder { container: container.clone(), device, source };
        match device {
            ListedDevice::Claimed { claim, device } => {
                // A device whose name is no GPU id is not one of ours.
                let Ok(gpu) = device.parse() else { continue };
                dra::add_listed(&mut allocations, claims, &container, &claim, gpu);
            }
            ListedDevice::Plugin(name) if name.resource == MONITOR_RESOURCE => {
                allocations.monitors.push(holder(Device::new(Origin::Builtin(name))));
            }
            ListedDevice::Plugin(name) => {
                let Some(mut device) = tracer.trace(&name) else { continue };
                if tracker.has_adopted(&name) {
                    (device.origin, device.issuer) = (Origin::Builtin(name), None);
                }
                allocations.holders.push(holder(device));
            }
        }
    }
    dra::add_unlisted(&mut allocations, claims);
    allocations
}
