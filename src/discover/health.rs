//! Fault marks. A mark belongs to a driver binding, so binding the driver anew clears it.

use std::time::Duration;

use nix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

use super::Recall;
use super::pci::Device;
use super::recall::Stamps;
use crate::host::Host;
use crate::model::{Incident, Vendor};

/// How long a fault stands before a probe may clear it.
const COOL_DOWN: Duration = Duration::from_secs(120);

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Fault {
    pub cause: String,
    since_boot: Duration,
}

impl Fault {
    pub fn has_cooled(&self) -> bool {
        since_boot().saturating_sub(self.since_boot) >= COOL_DOWN
    }
}

/// The clock of the kernel's log.
fn since_boot() -> Duration {
    clock_gettime(ClockId::CLOCK_MONOTONIC).map(Duration::from).unwrap_or_default()
}

/// How the last look left a device.
pub(super) enum Before {
    Unseen,
    Unbound,
    Bound(Stamps),
}

impl Recall {
    pub(super) fn before(&self, device: &Device) -> Before {
        match self.bindings.get(&device.address) {
            None => Before::Unseen,
            Some(binding) => binding.stamps.map_or(Before::Unbound, Before::Bound),
        }
    }

    /// Leaves out the records of the kernel's log that were heard earlier in this boot.
    pub(super) fn unheard<'a>(&mut self, incidents: &'a [Incident]) -> Vec<&'a Incident> {
        let heard = self.last_record;
        let sequence = |incident: &Incident| incident.record.map(|record| record.sequence);
        self.last_record = incidents.iter().map(sequence).fold(heard, Option::max);
        incidents.iter().filter(|it| it.record.is_none() || sequence(it) > heard).collect()
    }

    /// Brings the device's mark up to date, and returns its cause.
    pub(super) fn judge_health(
        &mut self,
        host: &Host,
        (device, before): (&Device, Before),
        incidents: &[&Incident],
    ) -> Option<String> {
        let binding = self.bindings.get_mut(&device.address)?;
        // What was logged since the last look is taken for the cause of a rebinding in that time,
        // unless the log itself shows the new start.
        let mut is_outdated = matches!(before, Before::Bound(then) if Some(then) != binding.stamps);
        for incident in
            incidents.iter().filter(|it| it.subject.covers(device.address, device.vendor()))
        {
            // A record from before the first look may have cooled down already.
            let old = incident.record.filter(|_| matches!(before, Before::Unseen));
            let since_boot = old.map_or(Duration::MAX, |it| it.since_boot).min(since_boot());
            is_outdated &= incident.fault.is_some();
            if !is_outdated {
                binding.fault = incident.fault.clone().map(|cause| Fault { cause, since_boot });
            }
        }
        binding.fault.take_if(|fault| fault.has_cooled() && answers(host, device));
        binding.fault.as_ref().map(|fault| fault.cause.clone())
    }
}

/// AMD's probe, which the GPU's firmware has to answer. NVIDIA's is NVML. Intel's drivers keep a
/// GPU wedged until they are bound anew, so it has none.
fn answers(host: &Host, device: &Device) -> bool {
    device.vendor() == Some(Vendor::Amd)
        && matches!(host.attribute(device.folder.join("gpu_busy_percent")), Ok(Some(_)))
}
