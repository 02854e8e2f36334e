//! The "kubelet" step: comparing the wanted shares with those that the kubelet lists.

use std::collections::BTreeMap;

use super::{Evidence, Seen, USE_KUBECONFIG};
use crate::model::label::NVIDIA_CONFIG;
use crate::model::text::listed;
use crate::model::{Advertise, Code, Finding, Level, Plugin, Plugins, SharedGpu, Snapshot, Vendor};
use crate::stock;

/// The findings that can explain a mismatch, from the start of the chain to its end.
const CAUSES: [Code; 31] = [
    Code::GpuFault,
    Code::ComputeMode,
    Code::LibrariesMissing,
    Code::CdiOff,
    Code::AgentNeeded,
    Code::AgentWaiting,
    Code::NotRegistered,
    Code::SlicesNotPublished,
    Code::DraUnshared,
    Code::WaitingForPods,
    Code::MemoryScattered,
    Code::DiskFull,
    Code::LedgerUnusable,
    Code::GkeConfigInvalid,
    Code::GkeConfigForeign,
    Code::GkeLinksConflict,
    Code::ForeignFile,
    Code::WriteFailed,
    Code::NotApplied,
    Code::LabelCountUnlisted,
    Code::LabelsNotSet,
    Code::LabelsNotCarried,
    Code::NoPlugin,
    Code::PluginConflict,
    Code::PluginNotPatched,
    Code::LinksUnusable,
    Code::IntelCountDiffers,
    Code::PluginNotReloaded,
    Code::UnequalShares,
    Code::MigNotOffered,
    Code::ForeignLinks,
];

const UNEXPLAINED: &str = "the plugin has not read its input, or has not registered yet";
const UNEXPLAINED_FIX: &str =
    "wait a few seconds; then read the plugin's log, and delete its pod once no pod holds a GPU";

pub(super) fn step(snapshot: &mut Snapshot, evidence: &Evidence) -> Seen {
    compare_advertised(snapshot, &evidence.plugins, Level::Error);
    let Snapshot { shares, allocations, .. } = snapshot;
    let advertised = shares.present().map(|shared| allocations.advertised(shared));
    let has_dra = shares.present_in(Advertise::Dra).next().is_some();
    match advertised.sum::<Option<usize>>() {
        Some(count) => Seen::Fine(format!("shares listed: {count}, wanted: {}", shares.total())),
        None if has_dra && allocations.published.is_none() => Seen::unknown(
            "the API server did not say which ResourceSlices it holds",
            USE_KUBECONFIG,
        ),
        None if !allocations.is_current => Seen::unknown(
            "its pod-resources API does not answer",
            "run as root while the kubelet is up; set `kubelet_root` if its root is unusual",
        ),
        None => Seen::unknown(
            "it does not list its devices, or they cannot be traced to these GPUs",
            "compare the wanted shares with `Allocatable` in `kubectl describe node NAME`",
        ),
    }
}

/// GPUs with an equal mismatch share one finding.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Mismatch {
    wanted: u32,
    advertised: usize,
    /// The GPU's plugin, if that takes its count from a flag.
    flag_plugin: Option<Plugin>,
    /// The position of the likeliest cause among the findings.
    cause: Option<usize>,
}

/// Adds a finding for each mismatch.
pub fn compare_advertised(snapshot: &mut Snapshot, plugins: &Plugins, level: Level) {
    let mut groups: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for shared in snapshot.shares.present().filter(|shared| !shared.is_cordoned) {
        let (wanted, advertised) = (shared.count, snapshot.allocations.advertised(shared));
        if let Some(advertised) = advertised.filter(|count| *count != wanted as usize) {
            let plugin = stock::expected_plugin(shared.gpu.vendor, plugins);
            let is_stock = shared.advertise == Advertise::Stock;
            let flag_plugin = plugin.filter(|plugin| is_stock && plugin.count_flag.is_some());
            let cause = cause(snapshot, shared);
            let mismatch = Mismatch { wanted, advertised, flag_plugin, cause };
            groups.entry(mismatch).or_default().push(shared.gpu.id);
        }
    }
    let finding = |(Mismatch { wanted, advertised, flag_plugin, cause }, gpus): (_, Vec<_>)| {
        let flag = flag_plugin.and_then(|plugin| Some((plugin, plugin.count_flag?)));
        let cause = cause.and_then(|position| snapshot.findings.get(position));
        let (cause, fix) = match (cause, flag) {
            (Some(finding), _) => (finding.message.clone(), finding.fix.clone()),
            (None, Some((plugin, flag))) => (
                format!("{plugin} takes its count from a flag"),
                format!("start it with -{flag}={wanted}"),
            ),
            (None, None) => (UNEXPLAINED.into(), UNEXPLAINED_FIX.into()),
        };
        let counts = format!("wanted {wanted}, but advertised {advertised}");
        let message = format!("GPU {}: {counts}. Likely cause: {cause}", listed(gpus));
        Code::AdvertisedDiffers.at(level, message, fix)
    };
    let findings: Vec<_> = groups.into_iter().map(finding).collect();
    findings.into_iter().for_each(|finding| snapshot.add(finding));
}

/// The position among the findings of the one that best explains this GPU's count.
fn cause(snapshot: &Snapshot, shared: &SharedGpu) -> Option<usize> {
    let Snapshot { allocations, findings, .. } = snapshot;
    let is_held = allocations.holders.iter().any(|holder| holder.device.gpu == Some(shared.gpu.id));
    let takes_label =
        shared.gpu.vendor == Vendor::Nvidia && snapshot.labels.contains_key(NVIDIA_CONFIG);
    let obstacle = shared.obstacle.as_ref().map(|obstacle| obstacle.code);
    let lacks_plugin = snapshot.has(Code::NoPlugin) && allocations.advertised(shared) == Some(0);
    let can_explain = |code: &&Code| match (code, shared.advertise) {
        (Code::GpuFault, _) => shared.failure().is_some(),
        (Code::ComputeMode | Code::LibrariesMissing | Code::CdiOff, mode) => {
            mode.is_own() && obstacle == Some(**code)
        }
        (Code::AgentNeeded | Code::NotRegistered, mode) => mode.is_own(),
        (Code::LabelCountUnlisted, mode) => mode == Advertise::Stock,
        (Code::LabelsNotSet | Code::LabelsNotCarried, mode) => {
            mode == Advertise::Stock && takes_label
        }
        (Code::MigNotOffered, _) => shared.gpu.mig.is_some(),
        (
            Code::NoPlugin | Code::PluginNotPatched | Code::PluginNotReloaded | Code::UnequalShares,
            mode,
        ) => !mode.is_own(),
        (Code::SlicesNotPublished | Code::DraUnshared, mode) => mode == Advertise::Dra,
        (Code::MemoryScattered, mode) => mode == Advertise::Builtin,
        (Code::WaitingForPods, Advertise::Builtin) => is_held,
        (Code::WaitingForPods, Advertise::Dra) => shared.held_in_other_modes > 0,
        (Code::WaitingForPods, _) => !lacks_plugin,
        _ => true,
    };
    let is_cause = |finding: &Finding, code: Code| {
        finding.code == code && (finding.level != Level::Info || code == Code::NotApplied)
    };
    let position = |code: &Code| findings.iter().position(|finding| is_cause(finding, *code));
    CAUSES.iter().filter(can_explain).find_map(position)
}
