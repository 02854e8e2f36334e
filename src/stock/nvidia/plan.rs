//! Planning the plugin's config file, and the label that picks an entry of its ConfigMap.

use std::collections::{BTreeMap, BTreeSet};

use super::config::{self, CONFIG_MAP_COUNTS, Config};
use super::{FILE, MIG_PREFIX, Nvidia, RESOURCE, SPEC};
use crate::model::label::{NVIDIA_CONFIG, NVIDIA_ENTRY_PREFIX, nvidia_config_in};
use crate::model::{Advertise, Code, Holder, Output, Replicas, Shares, Vendor};
use crate::stock::replicas::{Counts, replication_of};
use crate::stock::{InputPlanner, StockPlugin};

pub fn config_file(planner: &mut InputPlanner) {
    if !planner.is_readable() {
        return;
    }
    let file = planner.outputs.own_file(planner.output(), FILE, planner.file(), config::is_ours);
    let shares = planner.outputs.request.shares;
    let mut wanted = instance_counts(shares);
    let has_instances = !wanted.is_empty();
    match shares.replicas_of(Vendor::Nvidia) {
        Replicas::Each(count) => wanted.insert(RESOURCE.into(), count),
        Replicas::Undecided => return,
        Replicas::Unwanted => None,
    };
    // The pods of a plugin that is known not to read the file lose nothing when it goes.
    let plugins = planner.context.plugins;
    let is_unread = plugins.runs(SPEC) && plugins.readers(SPEC).next().is_none();
    let holders = if is_unread && wanted.is_empty() { Vec::new() } else { planner.holders() };

    let current = Config::parse(file.text.unwrap_or_default());
    // Between the old instances and the new, the plugin must not take the GPU for a whole one.
    let stays_mixed =
        current.is_mixed && !wanted.is_empty() && planner.context.settings.may_share_mig();
    let is_mixed =
        settle_strategy(planner, &holders, current.is_mixed, has_instances || stays_mixed);
    let mut config = Config { is_mixed, ..Config::default() };
    let named = wanted.keys().chain(current.replicas.keys()).map(String::as_str);
    for resource in BTreeSet::from_iter(named.chain(holders.iter().copied().map(resource_of))) {
        let mut holders = holders.clone();
        holders.retain(|holder| resource_of(holder) == resource);
        let counts = Counts {
            wanted: wanted.get(resource).copied().and_then(replication_of),
            current: current.replicas.get(resource).copied(),
            was_lost: file.was_lost,
        };
        let replication = planner.settle(planner.output(), &holders, counts).replication;
        config.replicas.extend(replication.map(|count| (resource.into(), count)));
    }
    let is_ours = planner.file().is_some() && file.text.is_some();
    let is_needed =
        !wanted.is_empty() || config != Config::default() || (is_ours && planner.is_still_read());
    planner.will_offer(|holder| config.replicas.get(resource_of(holder)).copied());
    let text = is_needed.then(|| config.text());
    planner.fingerprint(&text);
    planner.outputs.put(file, text);
}

/// The resource whose entry in the config decides the holder's id.
fn resource_of(holder: &Holder) -> &str {
    let resource = holder.device.name().map(|name| name.resource.trim_end_matches(".shared"));
    resource.filter(|resource| resource.starts_with(MIG_PREFIX)).unwrap_or(RESOURCE)
}

/// Returns the smallest count among the MIG instances of each profile's resource.
fn instance_counts(shares: &Shares) -> BTreeMap<String, u32> {
    let mut counts = BTreeMap::new();
    let stock = shares.shared_gpus.iter().filter(|shared| shared.advertise == Advertise::Stock);
    for shared in stock.filter(|shared| shared.gpu.mig_profile().is_some()) {
        let count = counts
            .entry(Nvidia.resource_of_gpu(&shared.gpu).unwrap_or_default())
            .or_insert(u32::MAX);
        *count = shared.available().min(*count);
    }
    counts
}

/// `mixed` drops the id of each GPU that is split, and going back drops those of its instances.
fn settle_strategy(
    planner: &mut InputPlanner,
    holders: &[&Holder],
    is_mixed: bool,
    wanted: bool,
) -> bool {
    if is_mixed == wanted {
        return wanted;
    }
    let gpus = &planner.outputs.request.inventory.gpus;
    let parents = gpus.iter().filter_map(|gpu| gpu.mig.as_ref()?.parent_uuid.as_ref());
    let has_parent = |holder: &Holder| {
        holder
            .device
            .name()
            .is_some_and(|name| parents.clone().any(|uuid| name.id.starts_with(uuid)))
    };
    let mut at_risk = holders.to_vec();
    at_risk
        .retain(|holder| if wanted { has_parent(holder) } else { resource_of(holder) != RESOURCE });
    let must_wait = !at_risk.is_empty() || planner.outputs.awaits_answer(planner.output());
    planner.outputs.hold_back(planner.output(), at_risk);
    if must_wait { is_mixed } else { wanted }
}

pub fn config_label(planner: &mut InputPlanner) {
    let Some(count) = label_count(planner) else { return };
    let entry = format!("{NVIDIA_ENTRY_PREFIX}{count}");
    planner.outputs.plan.labels.insert(NVIDIA_CONFIG.into(), entry);
}

/// For NVIDIA's Helm chart the label is the input, and so it waits for pods as a file does.
fn label_count(planner: &mut InputPlanner) -> Option<u32> {
    let shares = planner.outputs.request.shares;
    let is_on = planner.context.settings.nvidia_config_label;
    let file = planner.outputs.labels_file();
    let unwritten = planner.outputs.plan.names.unwritten_labels.as_deref();
    let current = unwritten.or(file.as_ref().and_then(|file| file.text)).and_then(nvidia_config_in);
    let mut was_lost = is_on && file.is_some_and(|file| file.was_lost);
    let is_lowered = shares.present_of(Vendor::Nvidia).any(|shared| shared.held_in_other_modes > 0);
    let mut entries = CONFIG_MAP_COUNTS.into_iter();
    let wanted = match shares.replicas_of(Vendor::Nvidia) {
        _ if !is_on => None,
        Replicas::Unwanted => None,
        Replicas::Undecided => return current,
        Replicas::Each(count) if CONFIG_MAP_COUNTS.contains(&count) => Some(count),
        Replicas::Each(count) if is_lowered => entries.rfind(|entry| *entry < count),
        // A label that names a missing entry would leave the node without any GPUs.
        Replicas::Each(count) => {
            let outcome = current.map(|kept| format!("the label for {kept} stays"));
            let outcome = outcome.unwrap_or("no label picks one".into());
            let message = format!("the ConfigMap has no entry for {count} shares, so {outcome}");
            let fix = format!("use one of these counts: {CONFIG_MAP_COUNTS:?}");
            planner.outputs.report([Code::LabelCountUnlisted.warning(message, fix)]);
            was_lost = true;
            current
        }
    };
    let current_replicas = current.and_then(replication_of);
    let counts =
        Counts { wanted: wanted.and_then(replication_of), current: current_replicas, was_lost };
    let mut holders = planner.holders();
    holders.retain(|holder| resource_of(holder) == RESOURCE);
    let settled = planner.settle(Output::Labels, &holders, counts);
    match settled.replication {
        _ if !settled.is_waiting => wanted,
        Some(needed) => CONFIG_MAP_COUNTS.into_iter().find(|entry| *entry >= needed),
        None => current,
    }
}
