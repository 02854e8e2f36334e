//! Planning the view, which has a count for each GPU.

use super::view;
use crate::model::{Advertise, Gpu, Holder, MAX_SHARES_PER_GPU, Replicas, Shares, Vendor};
use crate::provision::Request;
use crate::stock::InputPlanner;

pub fn plan(planner: &mut InputPlanner) {
    if !planner.is_readable() {
        return;
    }
    let existing = planner.tree();
    let (Request { shares, inventory, .. }, output) = (planner.outputs.request, planner.output());
    let amd = inventory.gpus.iter().filter(|gpu| gpu.vendor == Vendor::Amd);
    let (mut gpus, mut is_held) = (Vec::new(), false);
    for gpu in amd {
        let (count, current) =
            (wanted_count(shares, gpu), existing.map_or(0, |view| view::count_in(view, gpu)));
        // A view that was emptied while the driver was away comes back large enough.
        let was_emptied = current == 0 && existing.is_some();
        let dropped = count..if was_emptied { MAX_SHARES_PER_GPU } else { current };
        let dropped_index = |holder: &Holder| {
            let share = holder.device.share.filter(|share| share.gpu == gpu.id)?;
            dropped.contains(&share.index).then_some(share.index)
        };
        let mut at_risk = planner.holders();
        at_risk.retain(|holder| dropped_index(holder).is_some());
        let held: Vec<_> = at_risk.iter().copied().filter_map(dropped_index).collect();
        let is_unsure = count < current && held.is_empty() && planner.outputs.awaits_answer(output);
        is_held |= is_unsure || !held.is_empty();
        planner.outputs.hold_back(output, at_risk);
        let indexes = match held.iter().max() {
            // Of a faulty GPU only the held shares stay, once all holders are known.
            Some(_) if gpu.fault.is_some() && !planner.outputs.plan.may_miss_holders => held,
            Some(highest) => (0..current.max(highest + 1)).collect(),
            None => (0..if is_unsure { current } else { count }).collect::<Vec<_>>(),
        };
        gpus.extend((!indexes.is_empty()).then_some((gpu, indexes)));
    }
    let is_wanted =
        has_stock_gpus(shares) || is_held || (existing.is_some() && planner.is_still_read());
    let boot_id = &planner.outputs.actual.boot_id;
    let wanted = is_wanted.then(|| view::view(&gpus, boot_id));
    planner.fingerprint(&wanted);
    planner.put_tree(wanted.as_ref());
}

/// Whether an AMD GPU, usable yet or not, is meant for the plugin.
fn has_stock_gpus(shares: &Shares) -> bool {
    shares.replicas_of(Vendor::Amd) != Replicas::Unwanted
}

/// Where no GPU is meant for the plugin, it gets each one unshared, as it would without a view.
fn wanted_count(shares: &Shares, gpu: &Gpu) -> u32 {
    let is_skipped = shares.unshared.iter().any(|shared| shared.gpu.id == gpu.id);
    match shares.present().find(|shared| shared.gpu.id == gpu.id) {
        Some(shared) if shared.failure().is_some() => 0,
        Some(shared) if shared.advertise == Advertise::Stock => shared.available(),
        Some(shared) if shared.advertise.is_own() => 0,
        _ => u32::from(!has_stock_gpus(shares) && !is_skipped),
    }
}
