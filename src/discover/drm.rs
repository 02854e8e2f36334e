//! The card and render nodes of a DRM device.

use std::path::{Path, PathBuf};

use crate::host::{Host, Result};

/// The two numbers are unrelated, and either may change when the driver binds again.
#[derive(Debug, Clone, Copy)]
pub struct Minors {
    pub card: Option<u32>,
    pub render: Option<u32>,
}

impl Minors {
    pub fn of(host: &Host, device_folder: &Path) -> Result<Self> {
        let names = host.list(device_folder.join("drm"))?;
        let minor = |prefix| names.iter().find_map(|name| name.strip_prefix(prefix)?.parse().ok());
        Ok(Self { card: minor("card"), render: minor("renderD") })
    }

    /// The render node, then the card node if there is one. Without a render node, nothing.
    pub fn nodes(self, host: &Host) -> Result<Option<Vec<PathBuf>>> {
        let present = |prefix, minor: Option<u32>| -> Result<Option<PathBuf>> {
            let Some(minor) = minor else { return Ok(None) };
            let node = PathBuf::from(format!("/dev/dri/{prefix}{minor}"));
            Ok(host.is_node(&node)?.then_some(node))
        };
        let card = present("card", self.card)?;
        Ok(present("renderD", self.render)?
            .map(|render| [render].into_iter().chain(card).collect()))
    }

    pub fn missing(self) -> String {
        match self.render {
            Some(minor) => format!("/dev/dri/renderD{minor} is not a device node"),
            None => "its driver has made no render node".into(),
        }
    }
}
