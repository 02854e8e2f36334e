//! The real binary, on made-up hosts.
#![allow(
    clippy::unwrap_used,
    clippy::indexing_slicing,
    clippy::panic,
    reason = "that is how tests fail"
)]

#[path = "../hosts/mod.rs"]
mod hosts;
#[path = "../peers/mod.rs"]
mod peers;
mod support;

mod allocation;
mod builtin;
mod cdi;
mod commands;
mod config;
mod crashes;
mod discovery;
mod doctor;
mod dra;
mod gke;
mod health;
mod holders;
mod layers;
mod links;
mod metrics;
mod node_labels;
mod nvml;
mod outputs;
mod placement;
mod plugins;
mod pods;
mod properties;
mod reference_hosts;
mod saved_files;
mod storms;
mod systemd;
mod undo;
mod watching;
