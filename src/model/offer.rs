//! What the agent itself offers to the kubelet.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use sha1_smol::Sha1;

use super::{Allotment, DOMAIN, DeviceNode, Fittings, GpuId, ShareId};

/// The kubelet's `--root-dir` does not move this folder.
pub const PLUGIN_SOCKETS: &str = "/var/lib/kubelet/device-plugins";
pub const MONITOR_RESOURCE: &str = "gpushare.io/all-gpus";

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Offer {
    /// The device plugin's, by name.
    pub resources: BTreeMap<String, Resource>,
    /// Where the DRA driver listens, if it is needed.
    pub driver_socket: Option<PathBuf>,
    /// A GPU that is ignored, and still held, has a count of 0.
    pub allotments: BTreeMap<GpuId, Allotment>,
    pub fittings: Fittings,
    pub has_cdi_spec: bool,
    /// False while a pass is making what the answers to Allocate refer to.
    pub is_provisioned: bool,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Resource {
    /// By device id.
    pub devices: BTreeMap<String, Listed>,
    /// Whether a live plugin offers the same name.
    pub is_contested: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Listed {
    /// `None` for a monitor's place.
    pub share: Option<ShareId>,
    /// Whether it is listed only until its holder lets go.
    pub is_retiring: bool,
}

impl Offer {
    pub const SOCKET_PREFIX: &str = "gpushare-";

    /// No resource name has a `+`, so no two share a socket.
    pub fn socket(resource: &str) -> PathBuf {
        const LONGEST: usize = 60;
        let own = resource.strip_prefix(DOMAIN).and_then(|rest| rest.strip_prefix('/'));
        let mut name = own.unwrap_or(resource).replace('/', "+");
        if name.len() > LONGEST {
            name = Sha1::from(resource).hexdigest();
        }
        Path::new(PLUGIN_SOCKETS).join(format!("{}{name}.sock", Self::SOCKET_PREFIX))
    }

    /// The `@` keeps the kubelet from sending an authority that tonic refuses.
    pub fn driver_socket_in(kubelet_root: &Path) -> PathBuf {
        kubelet_root.join(format!("plugins_registry/{DOMAIN}@reg.sock"))
    }

    pub fn sockets(&self) -> BTreeSet<PathBuf> {
        let plugins = self.resources.keys().map(|resource| Self::socket(resource));
        plugins.chain(self.driver_socket.clone()).collect()
    }

    /// The GPUs that a monitor sees.
    pub fn monitored(&self) -> impl Iterator<Item = &Allotment> {
        self.allotments.values().filter(|it| it.is_present && it.count > 0)
    }

    /// Why the device should not be given out.
    pub fn trouble(&self, device: Listed) -> Option<&str> {
        match device.share {
            Some(share) => self.allotments.get(&share.gpu)?.trouble(),
            None => self.monitored().next().is_none().then_some("the node has no GPU"),
        }
    }

    /// For a pass that could not make every twin: no pod should be sent to such a GPU.
    pub fn withhold_unless(&mut self, stands: impl Fn(&Path) -> bool) {
        for Allotment { gpu, .. } in self.allotments.values_mut() {
            let nodes = self.fittings.nodes(gpu);
            if let Some(twin) = nodes.iter().filter_map(DeviceNode::twin).find(|it| !stands(it)) {
                gpu.fault.get_or_insert(format!("the agent could not make {}", twin.display()));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_socket_has_a_name_of_its_own_that_fits_an_address() {
        let long = format!("example.com/{}", "x".repeat(63));
        let names =
            ["gpushare.io/amd", "amd.com/gpu", "gpushare.io/amd.com_gpu", &long, &long[1..]];
        let sockets = BTreeSet::from(names.map(Offer::socket));
        assert_eq!(sockets.len(), names.len());
        assert!(sockets.iter().all(|socket| socket.as_os_str().len() < 108));
    }
}
