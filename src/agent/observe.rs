//! Step 1 of a reconcile: read the host, the kubelet and the agent's files. It changes nothing.

use std::path::Path;
use std::rc::Rc;

use super::lock::Lock;
use super::state::{BOOT_FILE, KNOWN_FILE, State};
use crate::config::Settings;
use crate::discover::{self, DiscoveryCache, Options, nvml};
use crate::dra::{self, Claims};
use crate::host::{self, Host, TreeCache};
use crate::model::{
    Code, FaultEvent, Finding, Inventory, KubeletObservation, KubeletReply, Plugins, Runtime,
};
use crate::provision::{ActualOutputs, Ledger, Names, StoredLedger};
use crate::watch::LineParser;
use crate::{device_plugin, kubelet, stock};

/// The GPUs that one scan of the host has found.
pub struct Scan {
    pub inventory: Inventory,
    /// The discovery cache as this scan would leave it.
    pub cache: DiscoveryCache,
}

pub struct Observation {
    pub scan: Scan,
    pub kubelet: KubeletObservation,
    pub runtime: Runtime,
    pub plugins: Plugins,
    /// What currently exists at the agent's outputs.
    pub actual: ActualOutputs,
    /// What currently exists at the stock plugins' inputs.
    pub inputs: stock::Inputs,
    pub names: Names,
    pub stored_claims: Result<Option<Claims>, Finding>,
    pub stored_ledger: StoredLedger,
    /// The ledger to use: the stored one, or else this boot's copy.
    pub ledger: Ledger,
    /// Whether a foreign file was rewritten at this boot, which voids the edits in the ledger.
    pub is_foreign_file_new: bool,
    /// Findings about the agent's files, the disks and the kubelet.
    pub findings: Vec<Finding>,
    /// Findings about sharing, which do not matter to `clean`.
    pub sharing_findings: Vec<Finding>,
    /// Whether there is a problem whose end no event announces.
    pub is_degraded: bool,
}

fn options(settings: &Settings) -> Options {
    Options {
        asks_about_mig: settings.may_share_mig(),
        fatal_xids: settings.fatal_xids.clone(),
        ignored_xids: settings.ignored_xids.clone(),
    }
}

pub fn log_parser(settings: &Settings) -> LineParser {
    let options = options(settings);
    Rc::new(move |line| discover::parse_log_line(line, &options))
}

pub fn unread_log(error: &host::Error) -> Finding {
    let fix = "give the agent /dev/kmsg and CAP_SYSLOG; with the chart, `privileged`";
    Code::ReadFailed.info(format!("{error}; a GPU's faults go unnoticed"), fix)
}

/// Scans the host for GPUs. After an error nothing is known, so nothing may be changed.
pub fn scan(
    host: &Host,
    state: &State,
    settings: &Settings,
    faults: &[FaultEvent],
) -> Result<Scan, Finding> {
    let mut cache = state.read(|boot| boot.cache.clone());
    let mut inventory =
        discover::inventory(host, &mut cache, faults, &options(settings)).map_err(|error| {
            Code::ReadFailed
                .error(format!("{error}; nothing is changed while that lasts"), error.fix())
        })?;
    state.complete(&mut inventory, settings);
    Ok(Scan { inventory, cache })
}

/// The caller queries the kubelet and the runtime after the scan, since only the caller knows how long to wait.
pub fn observe(
    host: &Host,
    state: &State,
    scan: Scan,
    kubelet: KubeletObservation,
    runtime: Runtime,
    trees: &mut TreeCache,
) -> Observation {
    let Scan { inventory, cache } = &scan;
    let (on_gke, names, boot_ledger) =
        state.read(|boot| (boot.on_gke, boot.names.clone(), boot.ledger.clone()));
    let mut plugins = stock::find_plugins(host);
    plugins.on_gke |= on_gke;
    let driver_socket = dra::socket_in(kubelet.reply.root());
    let sockets = device_plugin::existing_sockets(host).chain([driver_socket]);

    let (stored_claims, stored_ledger) = (dra::record::load(host), Ledger::load(host));
    // An unusable ledger is reported below.
    let mut ledger = stored_ledger.clone().ok().flatten().unwrap_or_else(|| boot_ledger.clone());
    // Directories are made even while the ledger cannot be written.
    ledger.directories.extend(boot_ledger.directories);

    let full_disks = full_disks(host);
    let is_degraded = !full_disks.is_empty()
        || matches!(kubelet.reply, KubeletReply::Unreachable { .. })
        || inventory.has_failed_reads
        || nvml::is_unanswered(inventory, cache);
    let unusable = [stored_claims.as_ref().err(), stored_ledger.as_ref().err()];
    let storage_findings = unusable.into_iter().flatten().cloned().chain(full_disks);
    let sharing_findings =
        [state.known_finding(), Lock::waiting_agent(host), nvml::finding(host, inventory, cache)];
    Observation {
        findings: storage_findings.chain(kubelet::kubelet_finding(&kubelet.reply)).collect(),
        sharing_findings: sharing_findings.into_iter().flatten().collect(),
        actual: ActualOutputs::read(host, inventory, sockets, trees),
        inputs: stock::Inputs::read(host, trees),
        is_foreign_file_new: state.is_gke_config_new(&ledger),
        scan,
        kubelet,
        runtime,
        plugins,
        names,
        stored_claims,
        stored_ledger,
        ledger,
        is_degraded,
    }
}

/// Each command checks for itself, since an agent cannot save a finding in a full `/run`.
fn full_disks(host: &Host) -> Vec<Finding> {
    let stores = [
        (BOOT_FILE, "the built-in plugin can give out no share"),
        (KNOWN_FILE, "no claim can be prepared, and no stock plugin's input changed"),
    ];
    let finding = |(file, consequence): (&str, &str)| {
        let directory = Path::new(file).parent().filter(|parent| host.is_full(parent))?.display();
        let message = format!("the file system of {directory} is full, so {consequence}");
        let fix = format!("free some space there: see `df {directory}` and `df -i {directory}`");
        Some(Code::DiskFull.warning(message, fix))
    };
    stores.into_iter().filter_map(finding).collect()
}
