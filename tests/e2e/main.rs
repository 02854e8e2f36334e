//! `make e2e`: the agent beside a real kubelet, on a simulated GPU. It runs inside `rig/node`.
//!
//! The same executable also plays the device plugin, which has to be a process of its own.
#![allow(
    clippy::indexing_slicing,
    clippy::panic,
    clippy::print_stdout,
    clippy::unwrap_used,
    reason = "that is how tests report and fail"
)]

#[path = "../hosts/mod.rs"]
mod hosts;

mod node;
mod plugin;
mod pods;
mod scenarios;

use std::panic::catch_unwind;
use std::path::Path;
use std::process::ExitCode;
use std::time::Instant;

fn main() -> ExitCode {
    let filter = std::env::args().nth(1).unwrap_or_default();
    assert!(Path::new("/run/rig/kubelet.yaml").exists(), "this runs only through `make e2e`");
    if filter == plugin::ARGUMENT {
        plugin::serve();
    }
    let (mut passed, mut failed) = (0, 0);
    for (name, scenario) in scenarios::ALL.into_iter().filter(|(name, _)| name.contains(&filter)) {
        let start = Instant::now();
        let has_passed = catch_unwind(scenario).is_ok();
        let verdict = if has_passed { "ok" } else { "FAILED" };
        println!("{verdict}: {name} ({} s)", start.elapsed().as_secs());
        *(if has_passed { &mut passed } else { &mut failed }) += 1;
    }
    println!("e2e: {passed} passed, {failed} failed");
    if passed > 0 && failed == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
