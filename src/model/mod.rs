//! The plain data that every other layer speaks.

mod change;
mod finding;
mod gpu;
mod id;
mod inventory;
mod plugin;
mod shares;
mod snapshot;
pub mod text;

pub use change::{Change, Entry, Output, Tally, Tree, Work};
pub use finding::{Code, Finding, Level};
pub use gpu::{Gpu, Vendor};
pub use id::{GpuId, PciAddress, ShareId};
pub use inventory::{Inventory, SkipReason, Skipped};
pub use plugin::{InputState, PluginProcess, Plugins, ProcessId, StockPlugin};
pub use shares::{Advertise, Allotment, Replicas, Shares};
pub use snapshot::Snapshot;
