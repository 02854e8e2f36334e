//! Signals the stock plugins to reload a changed input, once per process and input.

use std::collections::BTreeSet;

use super::plan::Plan;
use super::state::PluginReloads;
use crate::containers::{seconds_in_ticks, ticks_since_boot};
use crate::host::Host;
use crate::kubelet::signal_reload;
use crate::model::{self, Code, Finding, Level, Output, Plugin, Plugins};
use crate::provision::Applied;
use crate::stock::{self, InputState, find_plugins};

const HOST_PID_FIX: &str = "run the agent as root, and in a pod with `hostPID: true`";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Signalling {
    Off,
    /// A command signals at once, since it will not be running later.
    AtOnce,
    /// `clean` must not forget a signal that is still owed, so it reports that as an error.
    LastChance,
    /// A plugin that was just signalled is signalled again only once its input has settled.
    Damped,
}

#[derive(Debug, Default)]
pub struct Reloaded {
    /// The reload state to store.
    pub reloads: PluginReloads,
    /// The plugins that were signalled.
    pub plugins: BTreeSet<Plugin>,
    /// Whether a signal was deferred, so that another reconcile is needed.
    pub has_deferred: bool,
    /// Whether a signal waits for pods to end, or for the kubelet to list them.
    pub is_waiting: bool,
    pub has_failed: bool,
    pub findings: Vec<Finding>,
}

/// `reloads.unsettled` carries the reloads that are still due from one reconcile to the next.
pub fn reload_plugins(
    host: &Host,
    mut reloads: PluginReloads,
    plan: &Plan,
    applied: &Applied,
    mut plugins: Plugins,
    signalling: Signalling,
) -> Reloaded {
    let written: BTreeSet<_> = applied.made.iter().copied().flat_map(stock::outdated_by).collect();
    if !written.is_empty() {
        // A plugin may have started, and read the old input, since the reconcile began.
        plugins = find_plugins(host);
    }
    let level = if signalling == Signalling::LastChance { Level::Error } else { Level::Warning };
    let mut reloaded = Reloaded::default();
    for (&plugin, planned) in &plan.inputs {
        let output = plugin.input.map(Output::Input);
        let is_intact = output.is_some_and(|output| !applied.failed.contains(&output));
        let Some(fingerprint) = planned.fingerprint.filter(|_| is_intact) else {
            reloads.unsettled.extend(written.contains(plugin).then(|| plugin.key.into()));
            continue;
        };
        let was_unsettled = reloads.unsettled.remove(plugin.key);
        let elsewhere = applied.made.iter().copied().filter(|change| Some(change.output) != output);
        let input = InputState {
            fingerprint,
            written: was_unsettled || written.contains(plugin),
            withdrawn: was_unsettled
                || elsewhere.flat_map(stock::outdated_by).any(|other| other == plugin),
        };
        let reload = reloads.reloads.entry(plugin.key.into()).or_default();
        let now = ticks_since_boot();
        let readers: Vec<_> = plugins.readers(plugin).filter_map(|process| process.id).collect();
        let stale = reload.update(input, &readers, now);
        if reload.was_written() && plugins.readers(plugin).any(|process| process.id.is_none()) {
            let finding = not_reloaded(plugin, "it runs in another PID namespace", HOST_PID_FIX);
            reloaded.findings.push(finding);
        }

        let action = format!("reloading {plugin}");
        let pods_at_risk = Some(&planned.pods_at_risk).filter(|pods| !pods.is_empty());
        match (signalling, pods_at_risk) {
            _ if stale.is_empty() => {}
            (_, Some(pods)) => {
                reloaded.is_waiting = true;
                reloaded.findings.push(model::waiting_for(pods, &action, level));
            }
            (Signalling::Off, _) => {
                let finding = not_reloaded(plugin, "`signal_plugins` is off", "turn that on");
                reloaded.findings.push(finding);
            }
            // Pods may have started since the input was written.
            (_, None) if plan.outputs.may_miss_holders && !input.written => {
                reloaded.is_waiting = true;
                reloaded.findings.push(model::waiting_for_kubelet(&action, level));
            }
            (Signalling::Damped, _) if !reload.is_settled(now, seconds_in_ticks(1)) => {
                reloaded.has_deferred = true
            }
            (Signalling::AtOnce | Signalling::LastChance | Signalling::Damped, _) => {
                for process in stale {
                    match signal_reload(plugin, process) {
                        Ok(()) => {
                            reload.signalled(process, now);
                            reloaded.plugins.insert(plugin);
                        }
                        Err(error) => {
                            reloaded.has_failed = true;
                            let finding = not_reloaded(plugin, &error.to_string(), HOST_PID_FIX);
                            reloaded.findings.push(Finding { level, ..finding });
                        }
                    }
                }
            }
        }
    }
    Reloaded { reloads, ..reloaded }
}

fn not_reloaded(plugin: Plugin, why: &str, remedy: &str) -> Finding {
    let message = format!("{plugin} was not told that its input has changed: {why}");
    let fix = format!("{remedy}; or delete the plugin's pod, once no pod holds one of its GPUs");
    Code::PluginNotReloaded.warning(message, fix)
}
