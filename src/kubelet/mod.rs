//! The stock device plugins that run beside the kubelet: finding them, and signalling them.

mod plugins;
mod process;
mod signal;

pub use plugins::{GKE_MARK, find_plugins, socket_prefixes};
pub use process::ticks_since_boot;
pub use signal::tell_to_reread;
