//! Telling the stock plugins that their input has changed: once per process and input.

use std::collections::BTreeSet;

use super::memory::Memory;
use crate::host::Host;
use crate::kubelet::{find_plugins, tell_to_reread, ticks_since_boot};
use crate::model::{Code, Finding, InputState, Output, Plugins, StockPlugin};
use crate::provision::{Applied, Plan};

#[derive(Debug, Default)]
pub struct Told {
    pub plugins: BTreeSet<StockPlugin>,
    pub findings: Vec<Finding>,
}

/// `memory.unsettled` holds what earlier passes left untold, and is left holding what this one does.
pub fn tell_plugins(
    host: &Host,
    memory: &mut Memory,
    (plan, applied): (&Plan, &Applied),
    mut plugins: Plugins,
    may_signal: bool,
) -> Told {
    let written: BTreeSet<_> = applied.made.iter().filter_map(|change| change.reader()).collect();
    if !written.is_empty() {
        // One may have started, and read the old input, since the pass began.
        plugins = find_plugins(host);
    }
    let lost_links =
        applied.made.iter().any(|it| it.output == Output::FanOut && it.after.is_none());
    let mut told = Told::default();
    for (plugin, output) in [
        (StockPlugin::Gke, Output::GkeConfig),
        (StockPlugin::Nvidia, Output::NvidiaConfig),
        (StockPlugin::Rocm, Output::RocmView),
    ] {
        let is_whole = !applied.failed.contains(&output);
        let Some(&fingerprint) = plan.fingerprints.get(&plugin).filter(|_| is_whole) else {
            memory.unsettled.extend(written.get(&plugin));
            continue;
        };
        let was_unsettled = memory.unsettled.remove(&plugin);
        let input = InputState {
            fingerprint,
            written: was_unsettled || written.contains(&plugin),
            withdrawn: was_unsettled || (plugin == StockPlugin::Gke && lost_links),
        };
        let feed = memory.feeds.entry(plugin).or_default();
        let readers: Vec<_> = plugins.readers(plugin).filter_map(|process| process.id).collect();
        for process in feed.update(input, &readers, ticks_since_boot()) {
            match may_signal.then(|| tell_to_reread(plugin, process)) {
                Some(Ok(())) => {
                    feed.inform(process);
                    told.plugins.insert(plugin);
                }
                Some(Err(error)) => {
                    told.findings.push(untold(plugin, &error.to_string(), HOST_PID))
                }
                None => {
                    told.findings.push(untold(plugin, "`signal_plugins` is off", "turn that on"))
                }
            }
        }
        if feed.was_written() && plugins.readers(plugin).any(|process| process.id.is_none()) {
            told.findings.push(untold(plugin, "it runs in another PID namespace", HOST_PID));
        }
    }
    told
}

const HOST_PID: &str = "run the agent as root, and in a pod with `hostPID: true`";

fn untold(plugin: StockPlugin, why: &str, remedy: &str) -> Finding {
    Code::PluginNotReloaded.warning(
        format!("{plugin} was not told that its input has changed: {why}"),
        format!("delete the plugin's pod so that it starts again, or {remedy}"),
    )
}
