//! One folder's entries, for a server whose socket lies in it.

use std::path::Path;

use super::folders::{Folders, Interest};
use super::{Wake, or_never};
use crate::host::Host;

/// It takes an inotify instance only while it has a folder.
#[derive(Default)]
pub struct Lookout(Option<Folders>);

impl Lookout {
    /// Call before each look at the folder, which need not exist yet. If inotify fails, the
    /// server still looks after each of the agent's passes.
    pub fn aim(&mut self, host: &Host, folder: Option<&Path>) {
        let Some(folder) = folder.and_then(|folder| host.locate(folder).ok()) else {
            return self.0 = None;
        };
        self.0 = self.0.take().or_else(|| Folders::new().ok());
        if let Some(folders) = &mut self.0 {
            folders.aim(vec![Interest {
                folder,
                prefix: "".into(),
                content: false,
                wake: Wake::Host,
            }]);
        }
    }

    /// Safe to cancel.
    pub async fn change(&mut self) {
        or_never(self.0.as_mut().map(Folders::next)).await;
    }
}
