//! The real binary, on made-up hosts.
#![allow(
    clippy::unwrap_used,
    clippy::indexing_slicing,
    clippy::panic,
    reason = "that is how tests fail"
)]

#[path = "../hosts/mod.rs"]
mod hosts;
mod support;

mod commands;
mod config;
mod discovery;
mod gke;
mod links;
mod nvml;
mod outputs;
mod plugins;
mod reference_hosts;
mod systemd;
mod undo;
mod watching;
