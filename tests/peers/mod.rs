//! Stand-ins for the kubelet and the API server. The tests and the benchmark use them.
#![allow(dead_code, reason = "each user needs a part")]

mod api_server;
pub mod background;
pub mod device_manager;
mod dra_driver;
pub mod fleet;
pub mod kubelet;
pub mod nri;
pub mod runtime;
mod unary_grpc;

use std::path::{Path, PathBuf};

pub use api_server::ApiServer;
pub use device_manager::DeviceManager;
pub use dra_driver::Driver;
pub use kubelet::Kubelet;

/// Under `make test-arm`, the directory of the scripts that run the arm64 programs.
pub fn emulated() -> Option<PathBuf> {
    std::env::var_os("GPUSHARE_TEST_ARM64").map(PathBuf::from)
}

/// The program to test, given the one that Cargo has built.
pub fn binary(native: &str) -> PathBuf {
    let name = Path::new(native).file_name().unwrap();
    emulated().map_or(native.into(), |directory| directory.join(name))
}
