//! Who holds a device, through the kubelet's silences and restarts.

use std::collections::BTreeSet;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use crate::model::{Container, DeviceName, Holding, KubeletReply, Offer, ShareId};

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Witness {
    kubelet_started: Option<SystemTime>,
    listed: BTreeSet<Holding>,
    /// Listed by an earlier kubelet, and not yet by the one that is warming up.
    inherited: BTreeSet<Holding>,
    /// Given out by the built-in plugin since the kubelet last answered.
    granted: BTreeSet<Holding>,
    /// A stock plugin's ids that the built-in one has listed for their holders.
    adopted: BTreeSet<DeviceName>,
}

impl Witness {
    /// Pods run on while the kubelet is down, so without an answer the last one stands.
    pub fn hear(&mut self, reply: &KubeletReply) {
        let KubeletReply::Answered(listing) = reply else { return };
        if self.kubelet_started.replace(listing.started) != Some(listing.started) {
            self.inherited.append(&mut self.listed);
        }
        let is_listed = |device: &DeviceName| listing.held.iter().any(|it| it.device == *device);
        self.inherited.retain(|it| listing.may_be_incomplete && !is_listed(&it.device));
        self.adopted.retain(|device| listing.may_be_incomplete || is_listed(device));
        self.listed.clone_from(&listing.held);
        self.granted.clear();
    }

    /// Until a kubelet has answered in this boot, what it `will_ask_for` counts as held.
    pub fn expect(&mut self, will_ask_for: impl FnOnce() -> Vec<DeviceName>) {
        if self.kubelet_started.is_none() {
            self.inherited = will_ask_for().into_iter().map(unknown_holding).collect();
        }
    }

    pub fn granted(&mut self, devices: Vec<DeviceName>) {
        self.granted.extend(devices.into_iter().map(unknown_holding));
    }

    pub fn adopt(&mut self, offer: &Offer) {
        for (resource, offered) in offer.resources.iter().filter(|(_, it)| !it.is_contested) {
            let retiring =
                offered.devices.iter().filter(|(_, it)| it.is_retiring && it.share.is_some());
            let foreign = retiring.map(|(id, _)| id).filter(|id| id.parse::<ShareId>().is_err());
            self.adopted.extend(
                foreign.map(|id| DeviceName { resource: resource.clone(), id: id.clone() }),
            );
        }
    }

    pub fn has_adopted(&self, device: &DeviceName) -> bool {
        self.adopted.contains(device)
    }

    /// The kubelet has let the plugin choose among `ids`, so nobody holds them.
    pub fn found_free(&mut self, resource: &str, ids: &[String]) {
        self.granted.retain(|it| it.device.resource != resource || !ids.contains(&it.device.id));
    }

    pub fn holdings(&self) -> impl Iterator<Item = &Holding> + Clone {
        self.listed.union(&self.inherited).chain(&self.granted)
    }
}

fn unknown_holding(device: DeviceName) -> Holding {
    Holding { container: Container::default(), device }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::model::Listing;

    fn answer(kubelet: u64, may_be_incomplete: bool, holds: bool) -> KubeletReply {
        let container = Container { namespace: "a".into(), pod: "b".into(), name: "c".into() };
        let device = DeviceName { resource: "nvidia.com/gpu".into(), id: "nvidia0".into() };
        KubeletReply::Answered(Listing {
            held: holds.then_some(Holding { container, device }).into_iter().collect(),
            root: "/".into(),
            offered: None,
            started: SystemTime::UNIX_EPOCH + Duration::from_secs(kubelet),
            may_be_incomplete,
            is_visible: true,
        })
    }

    fn holders_after(replies: &[KubeletReply]) -> usize {
        let mut witness = Witness::default();
        witness.hear(&answer(1, true, true));
        replies.iter().for_each(|reply| witness.hear(reply));
        witness.holdings().count()
    }

    #[test]
    fn a_pod_outlasts_silence_and_a_restarted_kubelets_empty_lists() {
        assert_eq!(holders_after(&[KubeletReply::Absent]), 1);
        assert_eq!(holders_after(&[answer(2, true, false), answer(3, true, false)]), 1);
    }

    #[test]
    fn a_pod_is_gone_once_a_kubelet_that_would_know_leaves_it_out() {
        assert_eq!(holders_after(&[answer(1, true, false)]), 0);
        assert_eq!(holders_after(&[answer(2, true, false), answer(2, false, false)]), 0);
        assert_eq!(holders_after(&[answer(2, true, true), answer(2, true, false)]), 0);
    }
}
