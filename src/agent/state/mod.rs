//! All state that the agent keeps. It changes only by the transitions that this module names.
//!
//! The event loop and the kubelet's calls both use it. Its lock is never held across a wait for the
//! kubelet, the API server or a disk: the only file written under it is the boot state, in `/run`.

mod across_reboots;
mod claim_transitions;
mod share_transitions;
mod trace_holders;
mod until_reboot;
mod usage_transitions;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tokio::sync::watch;

pub use across_reboots::{KNOWN_FILE, Known};
pub use share_transitions::Decided;
pub use trace_holders::listed;
pub use until_reboot::{BOOT_FILE, BootState};

use super::observe::{Observation, Scan};
use crate::config::Settings;
use crate::device_plugin::{DeviceLists, ListInputs};
use crate::discover::nvml;
use crate::dra::{self, Claims, DriverState};
use crate::host::{self, FileStamp, Host};
use crate::model::{Allocations, Finding, GpuId, Inventory, NodeMetadata};
use crate::provision::{Ledger, Names};
use crate::stock::{GkeConfigSeen, ReloadState, Tracer};

/// A source of the time since boot.
pub type Clock = Arc<dyn Fn() -> Duration + Send + Sync>;

/// A shared handle to the state. Loading it writes nothing, and nor does a transition until it is
/// saved. Only a grant of a share and the transitions of the usage save themselves.
#[derive(Clone)]
pub struct State {
    host: Host,
    clock: Clock,
    inner: Arc<Mutex<Inner>>,
}

struct Inner {
    boot: BootState,
    /// The stamp of the boot state's file when it was loaded.
    loaded: Option<FileStamp>,
    /// Why the boot state could not last be saved.
    save_failure: Option<String>,
    known: Known,
    /// What [`KNOWN_FILE`] holds.
    stored_known: Result<Option<Known>, Finding>,
    /// What the claims' file holds.
    stored_claims: Result<Option<Claims>, Finding>,
    /// Claims that were refused for lack of a free share, and that the kubelet will request again.
    queued_claims: Claims,
    /// The last reconcile's decision. With the tracer, the tracker and the claims it gives
    /// `allocations` and `lists`.
    inputs: ListInputs,
    tracer: Tracer,
    driver_socket: Option<PathBuf>,
    allocations: Allocations,
    /// How many shares of each GPU the lists keep for the queued claims.
    reserved: BTreeMap<GpuId, usize>,
    /// When the lists were last kept as they were, so that their phases may lag behind.
    lists_kept_at: Option<Duration>,
    driver: watch::Sender<DriverState>,
    lists: watch::Sender<Arc<DeviceLists>>,
}

/// Which processes of the stock plugins have seen their input.
#[derive(Debug, Default)]
pub struct PluginReloads {
    pub reloads: BTreeMap<String, ReloadState>,
    pub unsettled: BTreeSet<String>,
}

impl State {
    pub fn load(host: &Host) -> Self {
        Self::load_with(host, Arc::new(crate::containers::since_boot))
    }

    pub fn load_with(host: &Host, clock: Clock) -> Self {
        let (loaded, mut boot) = (host.stamp(BOOT_FILE), BootState::load(host));
        let stored_known = Known::load(host);
        // `known_finding` reports an unusable file.
        let known = stored_known.clone().ok().flatten().unwrap_or_default();
        if !boot.has_applied {
            // A pod may hold a symlink's name from before the reboot.
            let of_this_boot = std::mem::replace(&mut boot.names.link_names, known.links.clone());
            boot.names.link_names.extend(of_this_boot);
        }
        let inner = Inner {
            boot,
            loaded,
            save_failure: None,
            known,
            stored_known,
            stored_claims: Ok(None),
            queued_claims: Claims::new(),
            inputs: ListInputs::default(),
            tracer: Tracer::default(),
            driver_socket: None,
            allocations: Allocations::default(),
            reserved: BTreeMap::new(),
            lists_kept_at: None,
            driver: watch::Sender::default(),
            lists: watch::Sender::default(),
        };
        Self { host: host.clone(), clock, inner: Arc::new(Mutex::new(inner)) }
    }

    fn lock(&self) -> MutexGuard<'_, Inner> {
        self.inner.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn read<T>(&self, part: impl FnOnce(&BootState) -> T) -> T {
        part(&self.lock().boot)
    }

    /// Whether another agent has saved its state since this was loaded.
    pub fn is_outdated(&self) -> bool {
        self.lock().loaded != self.host.stamp(BOOT_FILE)
    }

    /// Returns the settings of the last reconcile, in this boot or an earlier one. `force` is off,
    /// since it was meant for that reconcile alone.
    pub fn last_good_settings(&self) -> Option<Settings> {
        let inner = self.lock();
        let settings = inner.boot.settings.as_ref().or(inner.known.settings.as_ref())?;
        Some(Settings { force: false, ..settings.clone() })
    }

    /// Whether GKE has rewritten its file since an earlier boot's edit in `ledger`.
    pub fn is_gke_config_new(&self, ledger: &Ledger) -> bool {
        let now = GkeConfigSeen::read(&self.host, ledger);
        let inner = self.lock();
        let seen = inner.known.gke_config.as_ref().zip(now.as_ref());
        !inner.boot.has_applied && seen.is_some_and(|(seen, now)| seen.was_rewritten(now))
    }

    pub fn known_finding(&self) -> Option<Finding> {
        self.lock().stored_known.clone().err()
    }

    pub fn plugin_reloads(&self) -> PluginReloads {
        let boot = &self.lock().boot;
        PluginReloads { reloads: boot.reloads.clone(), unsettled: boot.unsettled.clone() }
    }

    /// Adds to an `inventory` what only earlier scans could read, and the Node as last seen.
    pub fn complete(&self, inventory: &mut Inventory, settings: &Settings) {
        let known = &self.lock().known;
        // A drained GPU must not get pods because the last `node_selector` has been taken out.
        let is_watched =
            |node: &NodeMetadata| settings.watches_node() || !node.cordon.trim().is_empty();
        inventory.node =
            known.node.clone().filter(|node| is_watched(node) && node.name == settings.node());
        let gpus = inventory.gpus.iter_mut().chain(&mut inventory.vanished);
        gpus.for_each(|gpu| known.complete(gpu));
    }

    pub fn scanned(&self, Scan { inventory, cache }: &Scan) {
        let Inner { boot, known, .. } = &mut *self.lock();
        boot.cache.clone_from(cache);
        known.node.clone_from(&inventory.node);
        let gpus = inventory.gpus.iter().chain(&inventory.vanished);
        known.gpus.extend(gpus.map(|gpu| (gpu.id, gpu.into())));
    }

    /// Records an observation, and returns whether the holders are now known in full.
    pub fn observed(&self, Observation { scan, kubelet, stored_claims, .. }: &Observation) -> bool {
        self.scanned(scan);
        self.claims_read(stored_claims);
        let tracker = &mut self.lock().boot.tracker;
        tracker.observe(kubelet);
        tracker.is_complete_with(kubelet)
    }

    pub fn nvml_answered(&self, outcome: nvml::Outcome) {
        self.lock().boot.cache.record_nvml(outcome);
    }

    pub fn nvml_doubted(&self) {
        self.lock().boot.cache.invalidate_nvml();
    }

    pub fn settings_adopted(&self, settings: &Settings) {
        let Inner { boot, known, .. } = &mut *self.lock();
        let last = boot.settings.as_ref().or(known.settings.as_ref());
        known.has_stale_labels |= last.is_some_and(|last| last.node_labels);
        known.has_stale_labels &= !settings.node_labels;
        boot.settings = Some(settings.clone());
        known.settings = Some(Settings { force: false, ..settings.clone() });
    }

    /// Whether the Node may still have labels from before `node_labels` was turned off.
    pub fn has_stale_labels(&self) -> bool {
        self.lock().known.has_stale_labels
    }

    pub fn labels_withdrawn(&self) {
        self.lock().known.has_stale_labels = false;
    }

    pub fn slices_wanted(&self) {
        let boot = &mut self.lock().boot;
        (boot.has_slices, boot.has_offered_dra) = (true, true);
    }

    pub fn slices_withdrawn(&self) {
        self.lock().boot.has_slices = false;
    }

    /// Records that a reconcile is about to change the inputs of the `touched` plugins. That is
    /// saved first, so that a kill between a write and its signal does not lose the signal.
    pub fn applying(&self, names: &Names, on_gke: bool, touched: &BTreeSet<String>) {
        let Inner { boot, known, .. } = &mut *self.lock();
        (boot.names, boot.on_gke, boot.has_applied) = (names.clone(), on_gke, true);
        known.links.clone_from(&names.link_names);
        if !touched.is_empty() {
            let ahead = BootState { unsettled: &boot.unsettled | touched, ..boot.clone() };
            // The save at the end of the reconcile reports a failure.
            ahead.save(&self.host, false).ok();
        }
    }

    /// Records the result of applying a plan. `ledger` is `None` if it is unusable.
    pub fn applied(&self, ledger: Option<Ledger>, reloads: PluginReloads) {
        let gke_config = ledger.as_ref().map(|ledger| GkeConfigSeen::read(&self.host, ledger));
        let Inner { boot, known, .. } = &mut *self.lock();
        (boot.reloads, boot.unsettled) = (reloads.reloads, reloads.unsettled);
        if let (Some(ledger), Some(gke_config)) = (ledger, gke_config) {
            (boot.ledger, known.gke_config) = (ledger, gke_config);
        }
    }

    /// Writes only if the file would change. An unusable file is never overwritten.
    pub fn save_known(&self) -> host::Result<()> {
        if self.known_finding().is_some() || !self.host.exists(KNOWN_FILE) {
            let stored = Known::load(&self.host);
            self.lock().stored_known = stored;
        }
        let known = match &*self.lock() {
            Inner { known, stored_known: Ok(stored), .. } if stored.as_ref() != Some(known) => {
                known.clone()
            }
            _ => return Ok(()),
        };
        known.save(&self.host)?;
        self.lock().stored_known = Ok(Some(known));
        Ok(())
    }

    /// Ends a reconcile. `findings` are those that a later `status` could not derive itself.
    pub fn save_boot_state(&self, findings: &[Finding]) -> host::Result<()> {
        let mut inner = self.lock();
        inner.boot.findings = findings.to_vec();
        inner.save(&self.host)
    }

    /// Removes the state's files at the end of `clean`.
    pub fn erase(&self) -> host::Result<()> {
        self.host.remove(Path::new(dra::record::FILE))?;
        self.host.remove(Path::new(KNOWN_FILE))?;
        BootState::erase(&self.host)
    }
}

impl Inner {
    /// Saves the boot state. While this fails no share is offered, since no grant can be recorded.
    fn save(&mut self, host: &Host) -> host::Result<()> {
        let outcome = self.boot.save(host, self.save_failure.is_some());
        let failure = outcome.as_ref().err().map(ToString::to_string);
        if failure != self.save_failure {
            self.edit_lists(|lists| lists.cannot_record.clone_from(&failure));
            self.save_failure = failure;
        }
        outcome
    }
}
