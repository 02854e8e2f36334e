//! Tells when the device lists need not be computed again, which takes long on a large node.
//!
//! The kubelet sees no difference between a healthy share that is offered and one that is held. So
//! while only such shares change hands, their phases in the lists may lag behind.

use std::collections::BTreeSet;

use super::lists::{DeviceLists, ListedShare};
use super::update::ListInputs;
use crate::model::{Advertise, Allocations, Device, DeviceName, Origin};
use crate::policy::life_cycle::Phase;

/// Whether `lists` that were made from `before` stand under the inputs `after`, as time goes by.
pub fn stand_with_inputs(lists: &DeviceLists, before: &ListInputs, after: &ListInputs) -> bool {
    let mut resources = lists.resources.iter();
    before.shares.shared_gpus == after.shares.shared_gpus
        && before.shares.unshared == after.shares.unshared
        && before.driver_files == after.driver_files
        && (before.runtime, before.monitor, before.force)
            == (after.runtime, after.monitor, after.force)
        && resources.all(|(name, resource)| {
            resource.is_contested == after.plugins.conflicting_plugin(name).is_some()
        })
        && !lists.awaits_kubelet()
}

/// Whether `lists` that stand for the holders `before` stand for those `after` too.
pub fn stand_with_holders(
    lists: &DeviceLists,
    inputs: &ListInputs,
    before: &Allocations,
    after: &Allocations,
) -> bool {
    let [before, after] = [before, after].map(|Allocations { holders, monitors, .. }| {
        BTreeSet::from_iter(holders.iter().chain(monitors).map(|holder| &holder.device))
    });
    let changed = BTreeSet::from_iter(before.symmetric_difference(&after).map(|device| device.gpu));
    let is_harmless = |device: &&Device| match &device.origin {
        Origin::Builtin(name) => is_healthy_when_free(lists, name),
        // It takes the place of a listed share.
        Origin::OtherPlugin(_) | Origin::Claim { .. } => {
            let shared = device.gpu.and_then(|gpu| lists.shared_gpus.get(&gpu));
            shared.is_none_or(|shared| shared.advertise != Advertise::Builtin)
        }
    };
    // Under `force` it also matters what shows that a device is held.
    !inputs.force
        && before.union(&after).filter(|held| changed.contains(&held.gpu)).all(is_harmless)
}

fn is_healthy_when_free(lists: &DeviceLists, name: &DeviceName) -> bool {
    let listed = lists.resources.get(&name.resource).zip(lists.device(&name.resource, &name.id));
    listed.is_some_and(|(resource, device)| {
        resource.scatter.is_none()
            && !device.phase.is_retiring()
            && lists.is_healthy(resource, ListedShare { phase: Phase::Offered, ..device })
    })
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;
    use std::time::Duration;

    use proptest::prelude::*;
    use proptest::test_runner::{RngSeed, TestRunner};

    use super::*;
    use crate::device_plugin::update;
    use crate::model::{Code, Gpu, GpuId, Holder, Obstacle, SharedGpu, Source, Vendor};

    const GPUS: [&str; 2] = ["0000-01-00-0", "0000-02-00-0"];
    const COUNT: u32 = 3;

    fn gpu(id: &str, trouble: u8) -> SharedGpu {
        let mode = if trouble == 0 { Advertise::Dra } else { Advertise::Builtin };
        let obstacle = Obstacle { code: Code::CdiOff, cause: "", fix: String::new() };
        SharedGpu {
            is_cordoned: trouble == 1,
            obstacle: (trouble == 2).then_some(obstacle),
            ..SharedGpu::new(Gpu::example(Vendor::Amd, id, "/dev/dri/renderD128"), COUNT, mode)
        }
    }

    fn allocations(held: Vec<(usize, u32, u8)>) -> Allocations {
        let holder = |(gpu, index, kind): (usize, u32, u8)| {
            let share = GPUS[gpu].parse::<GpuId>().unwrap().share(index);
            let resource = if kind < 2 { "amd.com/gpu" } else { "gpushare.io/amd" };
            let name = DeviceName { resource: resource.into(), id: share.to_string() };
            let origin = if kind == 0 { Origin::OtherPlugin(name) } else { Origin::Builtin(name) };
            let device = Device { gpu: Some(share.gpu), share: Some(share), ..Device::new(origin) };
            Holder { container: Default::default(), device, source: Source::PodResources }
        };
        Allocations { holders: held.into_iter().map(holder).collect(), ..Allocations::default() }
    }

    /// Each device with its health, and whether Allocate would refuse it.
    fn seen(lists: &DeviceLists) -> Vec<(&String, bool, bool)> {
        let devices = lists.resources.values().flat_map(|resource| {
            resource.devices.iter().map(|(id, device)| {
                (id, lists.is_healthy(resource, *device), device.phase.is_retiring())
            })
        });
        devices.collect()
    }

    #[test]
    fn lists_that_stand_equal_new_ones_for_the_kubelet() {
        let held = || prop::collection::vec((0..2_usize, 0..=COUNT, 0..10_u8), 0..4);
        let config = ProptestConfig {
            cases: 2000,
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..Default::default()
        };
        let skipped = std::cell::Cell::new(0);
        let outcome = TestRunner::new(config).run(
            &([0..8_u8, 0..8], held(), held()),
            |(troubles, before, after)| {
                let mut inputs = ListInputs::default();
                inputs.shares.shared_gpus =
                    GPUS.into_iter().zip(troubles).map(|(id, trouble)| gpu(id, trouble)).collect();
                let next = |held, lists: &_| {
                    update(&inputs, held, &BTreeMap::new(), lists, Duration::ZERO)
                };
                let (before, after) = (allocations(before), allocations(after));
                let lists = next(&before, &DeviceLists::default());
                if stand_with_holders(&lists, &inputs, &before, &after) {
                    skipped.set(skipped.get() + 1);
                    let new = next(&after, &lists);
                    prop_assert_eq!(seen(&lists), seen(&new));
                }
                Ok(())
            },
        );
        outcome.unwrap();
        assert!(skipped.get() > 200, "{skipped:?}");
    }
}
