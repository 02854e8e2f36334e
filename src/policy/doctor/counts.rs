//! Shares wanted against shares that the kubelet lists.

use std::collections::BTreeMap;

use super::Seen;
use crate::model::text::listed;
use crate::model::{Code, Evidence, Finding, Level, Snapshot, Vendor};

/// What can make the two differ, from the start of the chain to its end.
const CAUSES: [Code; 14] = [
    Code::WaitingForPods,
    Code::GkeConfigInvalid,
    Code::GkeConfigForeign,
    Code::GkeLinksConflict,
    Code::WriteFailed,
    Code::NotApplied,
    Code::NoPlugin,
    Code::PluginConflict,
    Code::PluginNotPatched,
    Code::LinksUnusable,
    Code::IntelCountDiffers,
    Code::PluginNotReloaded,
    Code::UnequalShares,
    Code::ForeignLinks,
];

pub(super) fn step(snapshot: &mut Snapshot, _: &Evidence) -> Seen {
    advertised_differs(snapshot, Level::Error).into_iter().for_each(|it| snapshot.add(it));
    let Snapshot { shares, usage, .. } = snapshot;
    let advertised: Option<usize> = shares.healthy().map(|it| usage.advertised(&it.gpu)).sum();
    let (why, fix) = match advertised {
        Some(count) => {
            return Seen::Fine(format!("shares listed: {count}, wanted: {}", shares.total()));
        }
        None if !usage.is_current => (
            "its pod-resources API does not answer",
            "run as root while the kubelet is up; set `kubelet_root` if its root is unusual",
        ),
        None => (
            "it does not list its devices, or they cannot be traced to these GPUs",
            "compare the wanted shares with `Allocatable` in `kubectl describe node NAME`",
        ),
    };
    Seen::Unknown { why: why.into(), fix }
}

/// One finding for all GPUs with the same two numbers, with the likeliest cause.
pub fn advertised_differs(snapshot: &Snapshot, level: Level) -> Vec<Finding> {
    let mut groups: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for allotment in snapshot.shares.healthy() {
        let advertised = snapshot.usage.advertised(&allotment.gpu);
        if let Some(advertised) = advertised.filter(|count| *count != allotment.count as usize) {
            groups
                .entry((allotment.count, advertised, allotment.gpu.vendor == Vendor::Intel))
                .or_default()
                .push(allotment.gpu.id);
        }
    }
    let is_cause = |it: &&Finding| it.level != Level::Info || it.code == Code::NotApplied;
    let cause = CAUSES
        .iter()
        .find_map(|code| snapshot.findings.iter().filter(is_cause).find(|it| it.code == *code));
    let finding = |((wanted, advertised, is_intel), gpus): (_, Vec<_>)| {
        let (cause, fix) = match cause {
            Some(finding) => (finding.message.as_str(), finding.fix.clone()),
            None if is_intel => (
                "Intel's plugin takes its count from a flag",
                format!("start it with -shared-dev-num={wanted}"),
            ),
            None => (
                "the plugin has not read its input, or has not registered yet",
                "wait a few seconds; then read the plugin's log, and delete its pod once no pod \
                 holds a GPU"
                    .into(),
            ),
        };
        let message = format!(
            "GPU {}: wanted {wanted}, but advertised {advertised}. Likely cause: {cause}",
            listed(gpus)
        );
        Code::AdvertisedDiffers.at(level, message, fix)
    };
    groups.into_iter().map(finding).collect()
}
