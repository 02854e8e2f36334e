//! The agent's outputs on the host: describing them as data, planning changes and applying them.
//!
//! [`ActualOutputs::read`], [`apply`] and [`update_claims_spec`] touch the host. The rest is pure.

mod actual;
mod aliases;
mod apply;
mod cdi;
mod claims_spec;
pub mod labels;
mod ledger;
mod nodes;
mod nvidia_links;
mod plan;
pub mod versioned;

pub use actual::{ActualOutputs, FILES, own_directories};
pub use apply::{Applied, apply, remove_ledger_and_directories, remove_temp_files, write_failed};
pub use claims_spec::update_claims_spec;
pub use ledger::{Edit, Ledger, StoredLedger};
pub use nvidia_links::LinkNames;
pub use plan::{ClaimNeeds, Names, Plan, Planner, PluginNeeds, Request};
