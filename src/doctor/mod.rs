//! Checking each step from the PCI bus to a pod. What cannot be observed is never reported as fine.

mod containers;
mod counts;
mod evidence;
mod labels;
mod limits;
mod plugins;

use std::collections::BTreeMap;

pub use counts::compare_advertised;
pub use evidence::{Evidence, GuardedNode};

use crate::model::text::{counted, listed};
use crate::model::{Check, Code, Finding, Level, Output, SkipReason, Snapshot, Verdict};

/// What a step observed. A finding against the step still overrides `Fine`.
enum Seen {
    Fine(String),
    Lacking(String),
    Unknown { why: String, fix: &'static str },
}

impl Seen {
    fn unknown(why: impl Into<String>, fix: &'static str) -> Self {
        Self::Unknown { why: why.into(), fix }
    }
}

type Step = fn(&mut Snapshot, &Evidence) -> Seen;

/// How close a GPU is to being usable.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Stage {
    Absent,
    OnTheBus,
    Usable,
}

/// Each step, with the stage that it needs and the findings that count against it.
const STEPS: [(&str, Stage, Step, &[Code]); 9] = [
    (
        "PCI devices",
        Stage::Absent,
        pci,
        &[Code::ReadFailed, Code::GpuVanished, Code::GpuFault, Code::GpuUnsupported],
    ),
    ("drivers", Stage::OnTheBus, drivers, &[]),
    ("device nodes", Stage::OnTheBus, nodes, &[Code::NodeHidden]),
    ("aliases and inputs", Stage::Usable, outputs, &OUTPUT_CODES),
    ("plugin", Stage::Usable, plugins::step, &plugins::CODES),
    ("kubelet", Stage::Usable, counts::step, &[Code::AdvertisedDiffers]),
    ("labels", Stage::Usable, labels::step, &labels::CODES),
    ("containers", Stage::Usable, containers::step, &containers::CODES),
    ("memory limits", Stage::Usable, limits::step, &limits::CODES),
];

const OUTPUT_CODES: [Code; 12] = [
    Code::ClaimsUnusable,
    Code::DiskFull,
    Code::ForeignFile,
    Code::GkeConfigForeign,
    Code::GkeConfigInvalid,
    Code::GkeLinksConflict,
    Code::KnownUnusable,
    Code::LedgerUnusable,
    Code::NodeLabelsUnknown,
    Code::NotApplied,
    Code::WaitingForPods,
    Code::WriteFailed,
];

const USE_HOST_PID: &str = "run it as root on the node, or set `hostPID: true` in the agent's pod";
const USE_KUBECONFIG: &str = "run `doctor` in the agent's pod, or with its KUBECONFIG";

/// Runs every step, and adds to the snapshot the findings that only `doctor` makes.
pub fn diagnose(snapshot: &mut Snapshot, evidence: &Evidence) -> Vec<Check> {
    if !evidence.sees_processes {
        snapshot.add(Code::NoHostPid.warning(
            "the node's processes cannot be seen from here, so no plugin can be checked or \
             restarted",
            "kubectl patch daemonset NAME -p '{\"spec\":{\"template\":{\"spec\":{\"hostPID\":true}}}}'",
        ));
    }
    let furthest = match (snapshot.shares.present().count(), snapshot.shares.pending().count()) {
        _ if snapshot.shares.awaits_labels => Stage::Usable,
        (0, 0) => Stage::Absent,
        (0, _) => Stage::OnTheBus,
        _ => Stage::Usable,
    };
    // The step "kubelet" runs last, since what any other finds may be the cause of its count.
    let mut steps = Vec::from_iter(STEPS.into_iter().enumerate());
    steps.sort_by_key(|(_, (step, ..))| *step == "kubelet");
    let mut checks = BTreeMap::new();
    for (position, (step, needs, run, codes)) in steps {
        if furthest < needs {
            let detail = "no GPU got this far".into();
            checks.insert(position, Check { step, verdict: Verdict::NotChecked, detail });
            continue;
        }
        let (mut verdict, mut detail) = match run(snapshot, evidence) {
            Seen::Fine(detail) => (Verdict::Ok, detail),
            Seen::Lacking(detail) => (Verdict::Warning, detail),
            Seen::Unknown { why, fix } => {
                let message = format!("{step}: not checked, since {why}");
                snapshot.add(Code::NotChecked.warning(message, fix));
                (Verdict::NotChecked, why)
            }
        };
        // The findings are sorted by level, gravest first.
        let mut serious = snapshot.findings.iter().filter(|finding| finding.level != Level::Info);
        if let Some(gravest) = serious.find(|finding| codes.contains(&finding.code)) {
            detail = match verdict {
                // That finding does not explain what was not checked.
                Verdict::NotChecked => format!("see {}; also, {detail}", gravest.code),
                _ => format!("{detail}; see {}", gravest.code),
            };
            verdict =
                if gravest.level == Level::Error { Verdict::Failed } else { Verdict::Warning };
        }
        checks.insert(position, Check { step, verdict, detail });
    }
    checks.into_values().collect()
}

fn pci(snapshot: &mut Snapshot, _: &Evidence) -> Seen {
    let shares = &snapshot.shares;
    let (pending, gpus) = (shares.pending().count(), shares.present().count());
    let others = counted(shares.skipped.len() - pending, "device");
    Seen::Fine(format!("{} to share, {others} passed over", counted(gpus + pending, "GPU")))
}

/// Reports the GPUs that are pending for `reason`, if there are any.
fn pending(snapshot: &Snapshot, reason: SkipReason) -> Option<Seen> {
    let gpus = snapshot.shares.pending().filter(|device| device.reason == reason);
    let gpus = listed(gpus.map(|device| device.pci));
    (!gpus.is_empty()).then(|| Seen::Lacking(format!("none for {gpus}; see {}", Code::GpuNotReady)))
}

fn drivers(snapshot: &mut Snapshot, _: &Evidence) -> Seen {
    let fine = Seen::Fine("each GPU is bound to its vendor's driver".into());
    pending(snapshot, SkipReason::NoDriver).unwrap_or(fine)
}

fn nodes(snapshot: &mut Snapshot, _: &Evidence) -> Seen {
    let nodes = snapshot.shares.present().flat_map(|shared| &shared.gpu.nodes);
    let nodes = listed(nodes.map(|node| node.display()));
    match pending(snapshot, SkipReason::NoDeviceNode) {
        Some(lacking) => lacking,
        None if nodes.is_empty() => Seen::Lacking("none without a driver".into()),
        None => Seen::Fine(nodes),
    }
}

fn outputs(snapshot: &mut Snapshot, evidence: &Evidence) -> Seen {
    let outdated = listed(evidence.outdated.iter().filter(|output| **output != Output::Labels));
    if outdated.is_empty() {
        let shares = counted(snapshot.shares.total(), "share");
        return Seen::Fine(format!("up to date for {shares}"));
    }
    snapshot.add(not_applied(Level::Error, &outdated));
    Seen::Lacking(format!("out of date: {outdated}"))
}

pub fn not_applied(level: Level, outputs: &str) -> Finding {
    let message = format!("these do not match the wanted shares yet: {outputs}");
    let fix = "run `gpushare-agent --once`, with any flags that set these shares; --dry-run shows \
               the changes";
    Code::NotApplied.at(level, message, fix)
}
