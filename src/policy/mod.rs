//! Decisions, as pure functions: which GPU gets how many shares, what the stock plugins make of
//! that, and which of them must be told.

mod doctor;
mod feed;
mod hashed_ids;
mod rules;
mod shares;
mod stock;
mod usage;
mod witness;

pub use doctor::{advertised_differs, diagnose, not_applied};
pub use feed::Feed;
pub use shares::{Decision, TooManyShares, decide};
pub use stock::plugin_findings;
pub use usage::{kubelet_finding, stalled_finding, usage};
pub use witness::Witness;
