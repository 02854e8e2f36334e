//! The kubelet's own record of what it has allocated. It lags, but it outlasts a reboot.

use std::collections::BTreeMap;

use serde::Deserialize;

use crate::host::Host;
use crate::model::{DeviceName, MONITOR_RESOURCE, PLUGIN_SOCKETS, ShareId};

pub const CHECKPOINT: &str = "kubelet_internal_checkpoint";

#[derive(Deserialize)]
struct Entry {
    #[serde(rename = "ResourceName")]
    resource: String,
    #[serde(rename = "DeviceIDs")]
    ids_by_numa_node: BTreeMap<String, Vec<String>>,
}

/// The built-in plugin's devices. A kubelet that starts fails each pod whose device is not listed.
pub fn checkpointed(host: &Host) -> Vec<DeviceName> {
    let read = || {
        let content = host.read(format!("{PLUGIN_SOCKETS}/{CHECKPOINT}")).ok()??;
        let checkpoint: serde_json::Value = serde_json::from_slice(&content).ok()?;
        Vec::<Entry>::deserialize(checkpoint.pointer("/Data/PodDeviceEntries")?).ok()
    };
    let names =
        read().unwrap_or_default().into_iter().flat_map(|Entry { resource, ids_by_numa_node }| {
            ids_by_numa_node
                .into_values()
                .flatten()
                .map(move |id| DeviceName { resource: resource.clone(), id })
        });
    names.filter(|it| it.resource == MONITOR_RESOURCE || it.id.parse::<ShareId>().is_ok()).collect()
}
