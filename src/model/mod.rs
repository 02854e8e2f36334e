//! The plain data that the other layers exchange.

mod allocations;
mod change;
mod check;
mod container;
mod fault;
mod finding;
mod gpu;
mod id;
mod inventory;
mod kubelet;
pub mod label;
mod limit;
mod node;
mod plugin;
mod shares;
mod snapshot;
mod tree;
mod usage;

pub use allocations::{
    Allocations, DevNames, Device, Holder, Offered, Origin, Published, Source, overridden,
    waiting_for, waiting_for_kubelet,
};
pub use change::{Change, ChangeSummary, Entry, Output, Tally};
pub use check::{Check, Verdict};
pub use container::{
    ContainerEdits, DeviceNode, DriverFiles, GpuFiles, Libraries, Mount, Runtime, Variables, cdi,
};
pub use fault::{FaultEvent, FaultKind, LogRecord, Subject};
pub use finding::{Code, Finding, Level};
pub use gpu::{ComputeMode, Gpu, Mig, Vendor};
pub use gpushare_status::{NOT_READY_TAINT, text};
pub use id::{GpuId, MigId, Part, PciAddress, ShareId};
pub use inventory::{Inventory, SkipReason, Skipped};
pub use kubelet::{
    Allocation, Checkpoint, Container, DeviceName, Holding, KubeletObservation, KubeletReply,
    ListedDevice, Listing, PLUGIN_SOCKETS,
};
pub use label::Labels;
pub use limit::{LimitOutcome, LimitRequest, LimitSupport, NoLimit};
pub use node::{Event, NodeMetadata, Pod};
pub use plugin::{
    InputKind, Plugin, PluginInput, PluginProcess, PluginSocket, PluginSpec, Plugins, ProcessId,
    VisibleGpus,
};
pub use shares::{Advertise, MAX_SHARES_PER_GPU, Obstacle, Placement, Replicas, SharedGpu, Shares};
pub use snapshot::Snapshot;
pub use tree::{Tree, diff};
pub use usage::{
    Busy, Cgroup, Client, Enforce, GpuSample, GpuUsage, LimitedBy, PodContainer, ProcessUse,
    Sample, SignalCounts, Standing, TracedProcess, Usage, User,
};

/// The DRA driver's name, and the prefix of the agent's resource names. Nothing is sent there.
pub const DOMAIN: &str = "gpushare.io";
pub const MONITOR_RESOURCE: &str = "gpushare.io/all-gpus";
