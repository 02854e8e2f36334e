//! ResourceSlices, as data.
//!
//! Each GPU has a slice and a pool of its own: the scheduler of 1.34 gives up on a slice at the
//! first device that lacks the capacity asked for.

use serde_json::{Map, Value, json};
use sha1_smol::Sha1;

use super::quantity;
use crate::model::text::listed;
use crate::model::{Advertise, Allotment, Code, DOMAIN, Finding, Gpu, GpuId, Shares};

const LONGEST_ATTRIBUTE: usize = 64;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Slice {
    pub(super) gpu: GpuId,
    pub(super) device: Value,
}

pub fn slices(shares: &Shares) -> Vec<Slice> {
    offered(&shares.allotments).map(|it| Slice { gpu: it.gpu.id, device: device(it) }).collect()
}

/// An unhealthy GPU is left out, so that the scheduler sends no more claims to it.
pub(super) fn offered<'a>(
    allotments: impl IntoIterator<Item = &'a Allotment>,
) -> impl Iterator<Item = &'a Allotment> {
    allotments.into_iter().filter(|it| it.advertise == Advertise::Dra && it.trouble().is_none())
}

pub(super) fn pool(node: &str, gpu: GpuId) -> String {
    format!("{}/{gpu}", shortened(node))
}

pub(super) fn name(node: &str, gpu: GpuId) -> String {
    format!("{}-gpushare-{gpu}", shortened(node))
}

/// A Node's name may take all the room that these names have.
fn shortened(node: &str) -> String {
    if node.len() > 200 { Sha1::from(node).hexdigest() } else { node.into() }
}

fn device(Allotment { gpu, count, share_bytes, .. }: &Allotment) -> Value {
    // Without the step, ten claims of `100m` would fit in one share. Admin access asks for 0.
    let whole = json!({"default": "1", "validRange": {"min": "0", "step": "1"}});
    let capacity = |all, policy| json!({"value": all, "requestPolicy": policy});
    let mut capacities = Map::from_iter([("shares".into(), capacity(count.to_string(), whole))]);
    if let Some(memory) = gpu.memory_bytes.filter(|_| !gpu.integrated) {
        let part = (memory / u64::from(*count).max(1)).min(share_bytes.unwrap_or(u64::MAX));
        capacities.insert(
            "memory".into(),
            capacity(quantity::of_bytes(memory), json!({"default": quantity::of_bytes(part)})),
        );
    }
    json!({
        "name": gpu.id,
        "attributes": attributes(gpu),
        "allowMultipleAllocations": true,
        "capacity": capacities,
    })
}

/// What is unknown is left out. A driver's version is text, since NVIDIA's is no semantic version.
fn attributes(gpu: &Gpu) -> Value {
    let text =
        |text: &str| json!({"string": text.get(..text.floor_char_boundary(LONGEST_ATTRIBUTE))});
    let mut folders = gpu.pci_folder.iter().filter_map(|name| name.to_str());
    let pcie_root = folders.find(|name| name.starts_with("pci") && name.contains(':'));
    let all = [
        ("id", Some(text(&gpu.id.to_string()))),
        ("vendor", Some(text(&gpu.vendor.to_string()))),
        ("model", gpu.model.as_deref().map(text)),
        ("uuid", gpu.uuid.as_deref().map(text)),
        ("numaNode", gpu.numa_node.map(|node| json!({"int": node}))),
        ("integrated", Some(json!({"bool": gpu.integrated}))),
        ("driverVersion", gpu.driver_version.as_deref().map(text)),
        ("resource.kubernetes.io/pcieRoot", pcie_root.map(text)),
    ];
    all.into_iter().filter_map(|(name, value)| Some((name, value?))).collect()
}

impl Slice {
    pub(super) fn spec(&self, node: &str, generation: u64) -> Value {
        json!({
            "driver": DOMAIN,
            "nodeName": node,
            "pool": {"name": pool(node, self.gpu), "generation": generation, "resourceSliceCount": 1},
            "devices": [self.device],
        })
    }

    /// A server without consumable capacity drops those fields, however often it is sent them.
    pub(super) fn is_stored_as(&self, object: &Value) -> bool {
        let Some([stored]) =
            object.pointer("/spec/devices").and_then(Value::as_array).map(Vec::as_slice)
        else {
            return false;
        };
        let is_shared = stored.get("allowMultipleAllocations").is_some();
        meaning(stored, is_shared) == meaning(&self.device, is_shared)
    }
}

fn meaning(device: &Value, is_shared: bool) -> impl PartialEq {
    let amount = |pointer: String| quantity::parse(device.pointer(&pointer)?.as_str()?);
    let capacity = |name| {
        let default =
            amount(format!("/capacity/{name}/requestPolicy/default")).filter(|_| is_shared);
        (amount(format!("/capacity/{name}/value")), default)
    };
    let flag = device.get("allowMultipleAllocations").filter(|_| is_shared);
    (device.get("name"), device.get("attributes"), flag, ["shares", "memory"].map(capacity))
}

/// The GPU of a stored slice, and how many claims it can serve.
pub(super) fn offered_by(object: &Value) -> Option<(GpuId, usize)> {
    let device = object.pointer("/spec/devices/0")?;
    let shares =
        device.pointer("/capacity/shares/value").and_then(Value::as_str).and_then(quantity::parse);
    let is_shared = device.get("allowMultipleAllocations") == Some(&Value::Bool(true));
    let count = shares.filter(|_| is_shared).unwrap_or(1);
    Some((device.get("name")?.as_str()?.parse().ok()?, count as usize))
}

pub(super) fn is_unshared(object: &Value) -> bool {
    let shares = object.pointer("/spec/devices/0/capacity/shares/value").and_then(Value::as_str);
    offered_by(object).is_some_and(|(_, count)| count == 1) && shares != Some("1")
}

/// For a server that has dropped the sharing from the slices of `gpus`.
pub(super) fn unshared(gpus: Vec<GpuId>) -> Option<Finding> {
    (!gpus.is_empty()).then(|| {
        Code::DraUnshared.warning(
            format!(
                "the API server lacks consumable capacity, so GPU {} serves one claim at a time",
                listed(gpus)
            ),
            format!(
                "turn on the feature gate DRAConsumableCapacity as docs/dra.md says, then run `kubectl delete \
                 resourceslices --field-selector spec.driver={DOMAIN}`; or use `builtin`"
            ),
        )
    })
}
