//! What the scheduler has allocated to a ResourceClaim. Pure.

use serde_json::Value;

use super::{quantity, slice};
use crate::model::{Claim, ClaimedGpu, DOMAIN, MAX_SHARES_PER_GPU};

/// The shares are only counted here, and numbered later. The error is for the pod's events.
pub fn read(object: &Value, uid: &str, node: &str) -> Result<Claim, String> {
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
    if ours("config").any(|config| text(config, "/opaque/driver") == DOMAIN) {
        return Err(format!(
            "{DOMAIN} takes no parameters: remove `config` from the claim or its class"
        ));
    }
    let results = ours("results").filter(|result| text(result, "/driver") == DOMAIN);
    let devices = results.map(|result| claimed(result, node)).collect::<Result<Vec<_>, _>>()?;
    if devices.is_empty() {
        return Err(format!("the claim has been allocated no device of {DOMAIN}"));
    }
    let [namespace, name] =
        ["/metadata/namespace", "/metadata/name"].map(|it| text(object, it).into());
    Ok(Claim { namespace, name, devices })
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
