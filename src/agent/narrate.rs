//! The log of a running agent: what is new since the last pass, and nothing twice.

use tracing::{error, info, warn};

use crate::model::text::{counted, listed, printable};
use crate::model::{Finding, Level, Skipped, Snapshot, Work};
use crate::report;

pub fn narrate(before: &Snapshot, now: &Snapshot, work: &Work) {
    for allotment in now.shares.healthy() {
        let gpu = &allotment.gpu;
        let was = before.shares.healthy().find(|it| it.gpu.id == gpu.id);
        if was
            .is_none_or(|was| (was.count, was.advertise) != (allotment.count, allotment.advertise))
        {
            let model = printable(gpu.model.as_deref().unwrap_or("unknown model"));
            let shares = counted(allotment.count, "share");
            info!(gpu = %gpu.id, "GPU {} ({model}): {shares}, {}", gpu.id, allotment.advertise);
        }
    }
    for device in now.shares.skipped.iter().filter(|it| !before.shares.skipped.contains(it)) {
        let Skipped { pci, reason, detail, .. } = device;
        info!(%pci, %reason, "skipping {pci} ({reason}): {}", printable(detail));
    }
    for line in report::work_lines(work) {
        info!("{line}");
    }
    now.findings.iter().filter(|it| !before.findings.contains(it)).for_each(finding);
    let mut resolved: Vec<_> = before.findings.iter().map(|it| it.code).collect();
    resolved.retain(|code| now.findings.iter().all(|it| it.code != *code));
    resolved.dedup();
    if !resolved.is_empty() {
        info!("resolved: {}", listed(resolved));
    }
}

fn finding(Finding { level, code, message, fix }: &Finding) {
    let text = printable(&format!("[{code}] {message}. Fix: {fix}"));
    match level {
        Level::Error => error!(%code, "{text}"),
        Level::Warning => warn!(%code, "{text}"),
        Level::Info => info!(%code, "{text}"),
    }
}
