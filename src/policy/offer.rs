//! What the built-in plugin lists. Free shares go first, and a held one stays until it is released.

use std::collections::{BTreeMap, BTreeSet};

use crate::config::Settings;
use crate::model::{
    Advertise, Allotment, Code, DOMAIN, Finding, Holder, Inventory, Listed, MONITOR_RESOURCE,
    Offer, Plugins, Shares, Usage, Vendor,
};

const MONITOR_PLACES: u32 = 100;

pub fn offer(settings: &Settings, shares: &Shares, inventory: &Inventory, usage: &Usage) -> Offer {
    let (holders, monitors): (&[Holder], &[Holder]) =
        if settings.force { (&[], &[]) } else { (&usage.holders, &usage.monitors) };
    let mut offer = Offer {
        allotments: shares.allotments.iter().map(|it| (it.gpu.id, it.clone())).collect(),
        fittings: inventory.fittings.clone(),
        ..Offer::default()
    };
    let mut list = |resource: &str, id: &str, device| {
        let devices = &mut offer.resources.entry(resource.into()).or_default().devices;
        devices.entry(id.into()).or_insert(device);
    };

    for allotment in shares.allotments.iter().filter(|it| it.advertise == Advertise::Builtin) {
        let resource = allotment.resource().unwrap_or_default();
        of_gpu(allotment, &resource, holders).iter().for_each(|(id, it)| list(&resource, id, *it));
    }
    for place in (0..MONITOR_PLACES).filter(|_| settings.monitor) {
        let device = Listed { share: None, is_retiring: false };
        list(MONITOR_RESOURCE, &format!("all-gpus-{place}"), device);
    }
    // Under a name that the settings no longer give them.
    let own = holders.iter().filter(|holder| holder.device.is_own).chain(monitors);
    for device in own.map(|it| &it.device).filter(|it| it.name.resource != DOMAIN) {
        let listed = Listed { share: device.share, is_retiring: true };
        let gpu = inventory.gpus.iter().find(|gpu| Some(gpu.id) == device.gpu);
        if let Some(gpu) = gpu {
            let ignored = || Allotment::new(gpu.clone(), 0, Advertise::Builtin);
            offer.allotments.entry(gpu.id).or_insert_with(ignored);
        }
        if device.gpu.is_none_or(|gpu| offer.allotments.contains_key(&gpu)) {
            list(&device.name.resource, &device.name.id, listed);
        }
    }
    offer
}

/// A stock plugin's id that a pod still holds is listed too. It takes the place of a share, and so
/// does a share that is held under another name.
fn of_gpu(allotment: &Allotment, resource: &str, holders: &[Holder]) -> BTreeMap<String, Listed> {
    let gpu = allotment.gpu.id;
    let (mut listed, mut taken) = (BTreeMap::new(), BTreeMap::new());
    let held = holders.iter().map(|holder| &holder.device).filter(|it| it.gpu == Some(gpu));
    for device in held.filter(|it| it.is_own || it.name.resource == resource) {
        let share = device.share.unwrap_or(gpu.share(0));
        taken.insert(&device.name, share);
        if device.name.resource == resource {
            let is_retiring = device.name.id != share.to_string() || share.index >= allotment.count;
            listed.insert(device.name.id.clone(), Listed { share: Some(share), is_retiring });
        }
    }
    let room = (allotment.count as usize).saturating_sub(taken.len());
    let taken: BTreeSet<_> = taken.into_values().collect();
    for share in allotment.share_ids().filter(|share| !taken.contains(share)).take(room) {
        listed.insert(share.to_string(), Listed { share: Some(share), is_retiring: false });
    }
    listed
}

/// Marks the names that a live plugin has. Two under one name cut each other off.
pub fn yield_to_rivals(offer: &mut Offer, plugins: &Plugins) -> Vec<Finding> {
    let mut findings = Vec::new();
    for (name, resource) in &mut offer.resources {
        let listening = plugins.listening.iter().find(|socket| socket.resource == *name);
        // These have no socket while they wait for the driver, or for a restarting kubelet.
        let is_mute = |it: &_| plugins.listening.iter().all(|socket| socket.plugin != Some(*it));
        let mut waiting = plugins.running.iter().map(|process| process.plugin).filter(is_mute);
        let waiting = waiting.find(|it| it.vendor() == Vendor::Nvidia && name == "nvidia.com/gpu");
        let Some(rival) = listening.map(|socket| socket.plugin).or(waiting.map(Some)) else {
            continue;
        };
        resource.is_contested = true;
        let rival = rival.map_or("generic-device-plugin".into(), |plugin| plugin.to_string());
        findings.push(Code::PluginConflict.error(
            format!("{rival} is running and offers {name}, so the agent does not"),
            "take that plugin off this node, and the agent takes over; or choose another `resource`",
        ));
    }
    findings
}

/// For a command that ends, and for `status` when no agent is there.
pub fn agent_needed(settings: &Settings, shares: &Shares) -> Option<Finding> {
    let own = shares.allotments.iter().map(|it| it.advertise).find(|mode| mode.is_own());
    let what = match own {
        Some(mode) => format!("`{mode}`"),
        None => settings.monitor.then(|| "`monitor`".into())?,
    };
    Some(Code::AgentNeeded.warning(
        format!("{what} needs a running agent: without one, the kubelet is offered nothing"),
        "run the agent without --once: `systemctl enable --now gpushare-agent`, or the DaemonSet",
    ))
}
