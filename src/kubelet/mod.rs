//! The kubelet, and the processes beside it: asking it, finding them, signalling plugins.

mod checkpoint;
mod nfd;
mod plugins;
mod pod_resources;
mod process;
mod signal;
mod socket;

pub use checkpoint::checkpointed;
pub use nfd::nfd_reads;
pub use plugins::{GKE_MARK, find_plugins, telling_paths};
pub use pod_resources::ask_kubelet;
pub use process::{seconds_in_ticks, ticks_since_boot};
pub use signal::tell_to_reread;
pub use socket::{Served, channel, connect};
