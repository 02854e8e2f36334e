//! The version of Kubernetes that the rig runs, which `KUBERNETES` picks.

use std::sync::LazyLock;

use crate::shell::sh;

/// The first minor version with `resource.k8s.io/v1`.
const FIRST_WITH_DRA: u32 = 34;

pub static VERSION: LazyLock<String> =
    LazyLock::new(|| sh("source tests/e2e/rig/common.sh; echo $kubernetes"));

pub fn require_dra() -> Result<(), String> {
    let minor: u32 = VERSION.split('.').nth(1).unwrap().parse().unwrap();
    if minor < FIRST_WITH_DRA {
        return Err(format!("dra needs Kubernetes 1.{FIRST_WITH_DRA}, and this is {}", *VERSION));
    }
    Ok(())
}

pub fn has_dra() -> bool {
    require_dra().is_ok()
}

/// Whether a `part` of a scenario that needs `dra` can run. If not, this says so.
pub fn can_run_in_dra(part: &str) -> bool {
    require_dra().inspect_err(|reason| println!("SKIPPED {part}: {reason}")).is_ok()
}
