//! Which shares a ResourceClaim gets, and who holds them.

use std::collections::BTreeSet;

use crate::model::{
    Advertise, Claim, ClaimedGpu, Claims, Container, DOMAIN, Device, DeviceName, Holder, ShareId,
    Snapshot, Usage,
};

/// Checks what the scheduler has `allocated`, and numbers its shares. The error is for the pod's
/// events. A claim that is prepared already keeps what it has.
pub fn admit(
    uid: &str,
    allocated: Claim,
    claims: &Claims,
    Snapshot { shares, usage, .. }: &Snapshot,
) -> Result<Claim, String> {
    let wants = |it: &ClaimedGpu| (it.gpu, it.request.clone(), it.shares.len());
    let is_same =
        |it: &&Claim| it.devices.iter().map(wants).eq(allocated.devices.iter().map(wants));
    if let Some(prepared) = claims.get(uid).filter(is_same) {
        return Ok(prepared.clone());
    }
    let others = claims.iter().filter(|(other, _)| *other != uid).flat_map(|it| &it.1.devices);
    let mut taken: BTreeSet<_> = others.flat_map(ClaimedGpu::share_ids).collect();
    let by_plugin = usage.holders.iter().filter(|it| it.device.name.resource != DOMAIN);
    taken.extend(by_plugin.filter_map(|holder| holder.device.share));
    let mut claim = allocated;
    for ClaimedGpu { gpu, shares: indexes, .. } in &mut claim.devices {
        let mut offered = shares.allotments.iter().filter(|it| it.advertise == Advertise::Dra);
        let allotment = offered.find(|it| it.gpu.id == *gpu);
        let allotment = allotment.ok_or_else(|| format!("this node offers no device {gpu}"))?;
        if let Some(trouble) = allotment.trouble() {
            return Err(format!("GPU {gpu} is unhealthy: {trouble}"));
        }
        let free = (0..u32::MAX).filter(|index| taken.insert(gpu.share(*index)));
        *indexes = free.take(indexes.len()).collect();
    }
    Ok(claim)
}

/// Adds a container that the kubelet lists with `<claim>/<device>`.
pub(super) fn add_listed(usage: &mut Usage, claims: &Claims, container: &Container, id: &str) {
    let Some((name, Ok(gpu))) = id.split_once('/').map(|(name, gpu)| (name, gpu.parse())) else {
        return;
    };
    let named = claims.values().filter(|it| it.namespace == container.namespace && it.name == name);
    let claimed: Vec<_> = named.flat_map(|it| &it.devices).filter(|it| it.gpu == gpu).collect();
    if claimed.is_empty() {
        let device = Device { gpu: Some(gpu), ..device_named(id.into()) };
        usage.holders.push(Holder { container: container.clone(), device });
    }
    claimed.into_iter().for_each(|claimed| add(usage, claimed, container));
}

/// While the kubelet cannot be asked, a claim holds its shares until it is unprepared.
pub(super) fn add_unlisted(usage: &mut Usage, claims: &Claims) {
    for claimed in claims.values().flat_map(|claim| &claim.devices) {
        if !is_held(usage, claimed) {
            add(usage, claimed, &Container::default());
        }
    }
}

/// The claims that no container is known to use.
pub fn unheld(usage: &Usage, claims: &Claims) -> Claims {
    let unheld =
        claims.iter().filter(|(_, claim)| !claim.devices.iter().any(|it| is_held(usage, it)));
    unheld.map(|(uid, claim)| (uid.clone(), claim.clone())).collect()
}

/// What `clean` must leave prepared.
pub fn still_held(mut claims: Claims, usage: &Usage, force: bool) -> Claims {
    claims.retain(|_, claim| !force && claim.devices.iter().any(|it| is_held(usage, it)));
    claims
}

fn is_held(usage: &Usage, claimed: &ClaimedGpu) -> bool {
    let mut all = usage.holders.iter().chain(&usage.monitors);
    let first = devices(claimed).next();
    all.any(|holder| Some(&holder.device) == first.as_ref())
}

fn add(usage: &mut Usage, claimed: &ClaimedGpu, container: &Container) {
    let list = if claimed.shares.is_empty() { &mut usage.monitors } else { &mut usage.holders };
    list.extend(devices(claimed).map(|device| Holder { container: container.clone(), device }));
}

/// One for each share, or the whole GPU for admin access.
fn devices(claimed: &ClaimedGpu) -> impl Iterator<Item = Device> {
    let shares = claimed.share_ids().map(Some).chain(claimed.shares.is_empty().then_some(None));
    shares.map(|share: Option<ShareId>| {
        let id = share.map_or(claimed.gpu.to_string(), |share| share.to_string());
        Device { gpu: Some(claimed.gpu), share, ..device_named(id) }
    })
}

fn device_named(id: String) -> Device {
    Device { is_own: true, ..Device::untraced(DeviceName { resource: DOMAIN.into(), id }) }
}
