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

pub use api_server::ApiServer;
pub use device_manager::DeviceManager;
pub use dra_driver::Driver;
pub use kubelet::Kubelet;
