use serde::{Deserialize, Serialize};
use strum::{Display, EnumString};

use super::{Gpu, ShareId, Skipped, Vendor};

pub const MAX_SHARES_PER_GPU: u32 = 1000;

/// How a GPU's shares reach the scheduler.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, Display, EnumString)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
pub enum Advertise {
    Stock,
    Links,
}

/// What the node should offer: the outcome of the settings on an inventory.
#[derive(Debug, Clone, Default)]
pub struct Shares {
    pub allotments: Vec<Allotment>,
    pub skipped: Vec<Skipped>,
    pub nvidia_replicas: Replicas,
    /// Whether an AMD GPU, usable yet or not, is meant for ROCm's plugin.
    pub feeds_rocm: bool,
}

/// One GPU and its shares.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Allotment {
    pub gpu: Gpu,
    pub count: u32,
    pub advertise: Advertise,
    pub healthy: bool,
}

/// The one count that GKE's and NVIDIA's plugins take for all GPUs.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Replicas {
    /// No GPU is meant for these plugins.
    #[default]
    Unwanted,
    /// The count depends on what only the driver can tell, so the inputs stay as they are.
    Undecided,
    Each(u32),
}

impl Shares {
    pub fn healthy(&self) -> impl Iterator<Item = &Allotment> {
        self.allotments.iter().filter(|allotment| allotment.healthy)
    }

    pub fn healthy_of(&self, vendor: Vendor) -> impl Iterator<Item = &Allotment> {
        self.healthy().filter(move |allotment| allotment.gpu.vendor == vendor)
    }

    pub fn total(&self) -> u32 {
        self.healthy().map(|allotment| allotment.count).sum()
    }

    /// Whether every device id of `earlier` is still one. Turning sharing on renames them.
    pub fn keeps_ids_of(&self, earlier: &Self) -> bool {
        earlier.healthy().all(|was| {
            self.healthy().any(|now| {
                (now.gpu.id, now.advertise) == (was.gpu.id, was.advertise)
                    && (now.count == was.count || (2..now.count).contains(&was.count))
            })
        })
    }

    pub fn pending(&self) -> impl Iterator<Item = &Skipped> {
        self.skipped.iter().filter(|skipped| skipped.reason.is_pending())
    }
}

impl Allotment {
    pub fn share_ids(&self) -> impl Iterator<Item = ShareId> {
        (0..self.count).map(|index| self.gpu.id.share(index))
    }

    /// The name that pods ask for. A plugin that scans `/dev/gpushare` picks its own.
    pub fn resource(&self) -> Option<String> {
        match (self.gpu.vendor, self.advertise) {
            (Vendor::Nvidia, _) => Some("nvidia.com/gpu".into()),
            (Vendor::Amd, Advertise::Stock) => Some("amd.com/gpu".into()),
            (Vendor::Intel, Advertise::Stock) => Some(format!("gpu.intel.com/{}", self.gpu.driver)),
            (_, Advertise::Links) => None,
        }
    }

    #[cfg(test)]
    pub fn example(gpu: Gpu, count: u32) -> Self {
        Self { gpu, count, advertise: Advertise::Stock, healthy: true }
    }
}
