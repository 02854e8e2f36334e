//! The plain data that every other layer speaks.

mod change;
mod evidence;
mod finding;
mod gpu;
mod id;
mod inventory;
pub mod label;
mod listing;
mod plugin;
mod shares;
mod snapshot;
pub mod text;
mod usage;

pub use change::{Change, Entry, Output, Tally, Tree, Work};
pub use evidence::{Check, Evidence, Verdict};
pub use finding::{Code, Finding, Level};
pub use gpu::{ComputeMode, Gpu, Vendor};
pub use id::{GpuId, PciAddress, ShareId};
pub use inventory::{Inventory, SkipReason, Skipped};
pub use label::Labels;
pub use listing::{Container, DeviceName, Holding, KubeletReply, Listing};
pub use plugin::{Claim, InputState, PluginProcess, Plugins, ProcessId, StockPlugin};
pub use shares::{Advertise, Allotment, MAX_SHARES_PER_GPU, Replicas, Shares};
pub use snapshot::Snapshot;
pub use usage::{DevNames, Device, Holder, Usage, overridden, waiting_for};
