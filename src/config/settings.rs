use serde::{Deserialize, Serialize};

use crate::model::{Advertise, PciAddress, Vendor};

pub const MAX_SHARES_PER_GPU: u32 = 1000;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Settings {
    pub sizing: Sizing,
    pub advertise: Advertise,
    pub rules: Vec<Rule>,
    pub force: bool,
    pub signal_plugins: bool,
    pub nvidia_config_label: bool,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            sizing: Sizing { count: Count::Fixed(4), origin: "the default".into() },
            advertise: Advertise::Stock,
            rules: Vec::new(),
            force: false,
            signal_plugins: true,
            nvidia_config_label: false,
        }
    }
}

/// `shares` or `share_memory`: each takes the other's place.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sizing {
    pub count: Count,
    /// Where it was set, for messages.
    pub origin: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Count {
    Fixed(u32),
    /// As many shares of this many bytes as fit.
    ByMemory(u64),
}

/// One `[[gpu]]` table.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rule {
    pub origin: String,
    pub matcher: Matcher,
    pub sizing: Option<Sizing>,
    pub advertise: Option<Advertise>,
    pub ignore: Option<bool>,
}

/// A GPU matches if it meets every condition that is set.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Matcher {
    pub vendor: Option<Vendor>,
    pub model: Option<String>,
    pub pci: Option<PciAddress>,
    pub uuid: Option<String>,
    pub integrated: Option<bool>,
}
