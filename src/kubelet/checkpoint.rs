//! The device manager's checkpoint: its own record of what it has allocated.
//!
//! It outlasts a reboot, and it has the init containers that pod-resources leaves out.

use std::collections::BTreeMap;
use std::fmt;
use std::io::{BufReader, Read};

use serde::de::{self, DeserializeSeed, IgnoredAny, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};

use crate::host::{Host, MAX_FILE_BYTES};
use crate::model::{Allocation, Checkpoint, DeviceName, PLUGIN_SOCKETS};

pub const CHECKPOINT: &str = "kubelet_internal_checkpoint";

/// Reads JSON only as far as the value at `keys`, and then stops the parser with an error. The
/// rest of a checkpoint lists every device of the node, which can take megabytes. The kubelet
/// writes the file by a rename, so its end holds no surprise.
struct Seek<'a> {
    keys: &'a [&'a str],
    found: &'a mut Option<Vec<Entry>>,
}

#[derive(Deserialize)]
struct Entry {
    #[serde(rename = "PodUID", default)]
    pod_uid: String,
    #[serde(rename = "ContainerName", default)]
    container: String,
    #[serde(rename = "ResourceName")]
    resource: String,
    #[serde(rename = "DeviceIDs")]
    ids_by_numa_node: BTreeMap<String, Vec<String>>,
}

/// Returns `None` if no checkpoint can be read. That proves nothing, so known allocations remain.
pub fn read_checkpoint(host: &Host) -> Option<Checkpoint> {
    let file = host.open(format!("{PLUGIN_SOCKETS}/{CHECKPOINT}")).ok()??;
    parse(BufReader::new(file.take(MAX_FILE_BYTES)))
}

fn parse(content: impl Read) -> Option<Checkpoint> {
    let mut entries = None;
    let seek = Seek { keys: &["Data", "PodDeviceEntries"], found: &mut entries };
    // After any other error, nothing has been found.
    seek.deserialize(&mut serde_json::Deserializer::from_reader(content)).ok();
    let mut checkpoint = Checkpoint::new();
    for Entry { pod_uid, container, resource, ids_by_numa_node } in entries? {
        let allocations = ids_by_numa_node.into_values().flatten().map(|id| Allocation {
            container: container.clone(),
            device: DeviceName { resource: resource.clone(), id },
        });
        checkpoint.entry(pod_uid).or_default().extend(allocations);
    }
    Some(checkpoint)
}

impl<'de> DeserializeSeed<'de> for Seek<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, json: D) -> Result<(), D::Error> {
        if !self.keys.is_empty() {
            return json.deserialize_map(self);
        }
        // Go writes null for an empty list.
        *self.found = Some(Option::deserialize(json)?.unwrap_or_default());
        Err(de::Error::custom("found"))
    }
}

impl<'de> Visitor<'de> for Seek<'_> {
    type Value = ();

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut object: A) -> Result<(), A::Error> {
        while let Some(key) = object.next_key::<String>()? {
            match self.keys.split_first() {
                Some((first, keys)) if *first == key => {
                    return object.next_value_seed(Seek { keys, ..self });
                }
                _ => object.next_value::<IgnoredAny>()?,
            };
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_entries_are_not_the_same_as_no_checkpoint() {
        assert_eq!(parsed(r#"{"Data": {"PodDeviceEntries": null}}"#), Some(Checkpoint::new()));
        let garbled = ["", "{}", r#"{"Data": 7}"#, r#"{"Data": {"PodDeviceEntries": [{"PodUID""#];
        assert_eq!(garbled.map(parsed), [None, None, None, None]);
    }

    #[test]
    fn the_entries_are_found_in_any_place_and_nothing_after_them_is_read() {
        let entries = r#""PodDeviceEntries": [{"PodUID": "a", "ResourceName": "r", "DeviceIDs": {"0": ["x"]}}]"#;
        let devices = r#""RegisteredDevices": {"r": ["x"]}"#;
        let last = parsed(&format!(r#"{{"Checksum": 1, "Data": {{{devices}, {entries}}}}}"#));
        assert_eq!(last.as_ref().map(|pods| pods["a"].len()), Some(1));

        let first = format!(r#"{{"Data": {{{entries}, {devices}}}}}"#);
        let mut rest = first.as_bytes();
        assert_eq!(parse(&mut rest), last);
        assert!(rest.len() > devices.len());
    }

    fn parsed(text: &str) -> Option<Checkpoint> {
        parse(text.as_bytes())
    }
}
