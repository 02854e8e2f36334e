//! Updating the CDI spec of the claims by itself, while the kubelet waits.

use std::collections::BTreeMap;
use std::path::Path;

use super::cdi::{self, CLAIMS_FILE};
use crate::host::{self, Durability, Host};
use crate::model::{Change, Entry, Output, Variables};

/// Returns the change that was made, if any. The spec shows by its content that it is the agent's,
/// so the ledger's record of it can be left to the next reconcile.
pub fn update_claims_spec(
    host: &Host,
    devices: &BTreeMap<String, Variables>,
) -> host::Result<Option<Change>> {
    let path = Path::new(CLAIMS_FILE);
    let (before, after) = (host.own_file(path)?, cdi::of_claims(devices).map(String::into_bytes));
    if before.as_ref().is_some_and(|content| !cdi::is_ours(&String::from_utf8_lossy(content))) {
        return Err(host::Error::in_the_way(path, "someone else's file", "its own"));
    }
    match &after {
        _ if before == after => return Ok(None),
        Some(content) => host.write(path, content, Durability::Cached)?,
        None => host.remove(path)?,
    }
    let (before, after) = (before.map(Entry::File), after.map(Entry::File));
    Ok(Some(Change { output: Output::ClaimsSpec, path: path.into(), before, after }))
}
