//! What the scheduler has allocated to a ResourceClaim. Pure.

use serde_json::{Value, json};

use super::{quantity, slice};
use crate::model::{Claim, ClaimedGpu, DOMAIN, GpuId, MAX_SHARES_PER_GPU};

/// The shares are only counted here, and numbered later. The error is for the pod's events.
pub fn read(object: &Value, uid: &str, node: &str, offered: &[GpuId]) -> Result<Claim, String> {
    // The UID becomes part of a CDI name, and one bad name would spoil the spec of every claim.
    let is_plain = uid.starts_with(|c: char| c != '-')
        && uid.chars().all(|c| c.is_ascii_alphanumeric() || c == '-');
    if !is_plain || text(object, "/metadata/uid") != uid {
        return Err("the claim has another UID than the kubelet knows: it was made anew".into());
    }
    let ours = |list| {
        let items = object.pointer("/status/allocation/devices").and_then(|it| it.get(list));
        items.and_then(Value::as_array).into_iter().flatten()
    };
    let configs: Vec<_> =
        ours("config").filter(|it| text(it, "/opaque/driver") == DOMAIN).collect();
    if configs.iter().any(|it| it.pointer("/opaque/parameters") != Some(&json!({"allGpus": true})))
    {
        return Err(format!("the only parameter that {DOMAIN} takes is `allGpus: true`"));
    }
    let results = ours("results").filter(|result| text(result, "/driver") == DOMAIN);
    let mut devices = results.map(|result| claimed(result, node)).collect::<Result<Vec<_>, _>>()?;
    if devices.is_empty() {
        return Err(format!("the claim has been allocated no device of {DOMAIN}"));
    }
    if !configs.is_empty() {
        add_all_gpus(&mut devices, node, offered)?;
    }
    let [namespace, name] =
        ["/metadata/namespace", "/metadata/name"].map(|it| text(object, it).into());
    Ok(Claim { namespace, name, devices })
}

/// In place of `allocationMode: All`, on which 1.34's scheduler crashes with consumable capacity.
fn add_all_gpus(
    devices: &mut Vec<ClaimedGpu>,
    node: &str,
    offered: &[GpuId],
) -> Result<(), String> {
    let admin = devices.iter().find(|device| device.shares.is_empty()).cloned();
    let admin = admin.ok_or("`allGpus` needs a request with `adminAccess`")?;
    for &gpu in offered.iter().filter(|gpu| **gpu != admin.gpu) {
        devices.push(ClaimedGpu {
            gpu,
            pool: slice::pool(node, gpu),
            allocation: None,
            ..admin.clone()
        });
    }
    Ok(())
}

fn claimed(result: &Value, node: &str) -> Result<ClaimedGpu, String> {
    let (device, pool) = (text(result, "/device"), text(result, "/pool"));
    let gpu = device.parse().ok().filter(|gpu| slice::pool(node, *gpu) == pool);
    let gpu = gpu.ok_or_else(|| format!("this node offers no device {device} in pool {pool}"))?;
    let consumed = |name| quantity::parse(result.get("consumedCapacity")?.get(name)?.as_str()?);
    let is_admin = result.get("adminAccess") == Some(&Value::Bool(true));
    let count = match consumed("shares").unwrap_or(1) {
        _ if is_admin => 0,
        0 => return Err("only a claim with `adminAccess` may ask for 0 shares".into()),
        count => count.min(MAX_SHARES_PER_GPU.into()),
    };
    Ok(ClaimedGpu {
        request: text(result, "/request").into(),
        pool: pool.into(),
        gpu,
        shares: (0..).take(count as usize).collect(),
        memory_bytes: consumed("memory").filter(|_| !is_admin),
        allocation: result.get("shareID").and_then(Value::as_str).map(Into::into),
    })
}

fn text<'a>(object: &'a Value, pointer: &str) -> &'a str {
    object.pointer(pointer).and_then(Value::as_str).unwrap_or_default()
}
