//! `make bench`: the release build on made-up hosts without NVML, as one table.
//!
//! The hosts are made in `TMPDIR`, so that variable picks the file system. `PEERS` adds other
//! device plugins: see `docs/speed.md`.
#![allow(
    clippy::indexing_slicing,
    clippy::print_stdout,
    clippy::unwrap_used,
    reason = "a report, which cannot go on after a failure"
)]

#[path = "../../tests/hosts/mod.rs"]
mod hosts;
#[path = "../../tests/peers/mod.rs"]
mod peers;

mod first_list;
mod fleet;
mod large;
mod links;
mod load;
mod measure;
mod usage;

fn main() {
    // cargo passes `--bench`.
    let only =
        std::env::args().skip(1).find(|argument| !argument.starts_with('-')).unwrap_or_default();
    println!("| What | Agent | Beside it |\n| --- | --- | --- |");
    let parts: [(&str, fn()); 11] = [
        ("links", links::rows),
        ("first-list", first_list::rows),
        ("idle", load::idle),
        ("placement", load::placement),
        ("large-once", large::once),
        ("large-calls", large::calls),
        ("large-resync", large::idle),
        ("endurance", load::endurance),
        ("samples", usage::samples),
        ("nri", usage::nri),
        ("fleet", fleet::rows),
    ];
    parts.iter().filter(|(name, _)| name.contains(&only)).for_each(|(_, rows)| rows());
}
