//! Decisions, as pure functions: which GPU gets how many shares, what the stock plugins make of
//! that, and which of them must be told.

mod feed;
mod rules;
mod shares;
mod stock;

pub use feed::Feed;
pub use shares::{Decision, TooManyShares, decide};
pub use stock::plugin_findings;
