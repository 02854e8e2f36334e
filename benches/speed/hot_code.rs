//! `make hot-code`: writes the linker script that puts the code of an ordinary run side by side.
//!
//! The kernel maps a program in by 64 KiB at a time. Scattered, the fifth of the code that runs
//! makes nearly all of it resident.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::process::Command;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::hosts::{Card, Host};
use crate::load::settle;
use crate::measure::{AGENT, Running, quiet};

const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/packaging/hot-code.ld");
/// One pattern stands for a group of functions if at least this part of their bytes ran.
const LEAST_HOT: f64 = 0.9;

#[derive(Default)]
struct Function {
    bytes: u64,
    hot_bytes: u64,
}

pub fn write() {
    let cards = [
        Card::radeon("0000:0b:00.0", 0),
        Card::intel("0000:0c:00.0", 1),
        Card::t4("0000:0d:00.0", 2),
    ];
    let runs = [("stock", &cards[..]), ("builtin", &cards[..]), ("builtin", &cards[..1])];
    let ran: BTreeSet<_> = runs.into_iter().flat_map(|(mode, cards)| trace(mode, cards)).collect();
    let symbols = Command::new("nm").args(["--print-size", AGENT]).output().unwrap().stdout;
    let mut functions: BTreeMap<&str, Function> = BTreeMap::new();
    for line in str::from_utf8(&symbols).unwrap().lines() {
        if let [_, size, "t" | "T", name] = line.split(' ').collect::<Vec<_>>()[..] {
            let function = functions.entry(without_hash(name)).or_default();
            let bytes = u64::from_str_radix(size, 16).unwrap();
            function.bytes += bytes;
            function.hot_bytes +=
                if ran.contains(name) || is_helper(name, bytes) { bytes } else { 0 };
        }
    }
    let patterns = cover(&Vec::from_iter(functions), 0);
    assert!(!patterns.is_empty(), "{AGENT} has no symbols: use `make hot-code`");
    // A mangled name may follow `.text.unlikely`. A plain one would match inside others.
    let section = |name: &str| if name.starts_with('_') { ".text*" } else { ".text" };
    let lines: String = patterns.iter().map(|it| format!("{}.{it}*\n", section(it))).collect();
    let heading = "/* Made by `make hot-code`; see docs/speed.md. */";
    let script =
        format!("{heading}\nSECTIONS {{ .text.hot : {{ *(\n{lines}) }} }} INSERT BEFORE .text;\n");
    fs::write(SCRIPT, script).unwrap();
}

/// The names of the functions that ran.
fn trace(mode: &str, cards: &[Card]) -> Vec<String> {
    let host = Host::with_all(cards);
    let start = |agent: Command| {
        let mut valgrind = quiet("valgrind");
        valgrind.args(["--tool=callgrind", "--demangle=no", "--compress-strings=no"]);
        valgrind.arg("--callgrind-out-file=calls").current_dir(host.root());
        valgrind.arg(AGENT).args(agent.get_args());
        valgrind.envs(agent.get_envs().filter_map(|(name, value)| Some((name, value?))));
        Running::start(valgrind)
    };
    settle(&host, mode, start, |mut agent| {
        kill(Pid::from_raw(agent.0.id().cast_signed()), Signal::SIGTERM).unwrap();
        agent.0.wait().unwrap();
    });
    let calls = host.read("/calls").unwrap();
    calls
        .lines()
        .filter_map(|line| Some(line.strip_prefix("fn=")?.split('\'').next()?.into()))
        .collect()
}

/// Which small functions of the standard library are inlined differs from build to build.
fn is_helper(name: &str, bytes: u64) -> bool {
    let path = name.trim_start_matches(|it: char| "_ZN$LT".contains(it) || it.is_ascii_digit());
    let is_standard =
        ["core", "alloc", "std", "hashbrown", "R"].iter().any(|it| path.starts_with(it));
    is_standard && bytes <= 256 && !name.contains("drop_in_place")
}

/// A name's hash, and the number of a copy, differ from build to build.
fn without_hash(name: &str) -> &str {
    let is_number = |text: &str| text.bytes().all(|byte| byte.is_ascii_digit());
    let name = name.rsplit_once('.').filter(|(_, end)| is_number(end)).map_or(name, |it| it.0);
    name.rfind("17h").map_or(name, |hash| &name[..hash + 3])
}

/// Few and short prefixes for the hot ones of `sorted`, which agree in their first `depth` bytes.
fn cover<'a>(sorted: &[(&'a str, Function)], depth: usize) -> Vec<&'a str> {
    let bytes: u64 = sorted.iter().map(|(_, it)| it.bytes).sum();
    let hot_bytes: u64 = sorted.iter().map(|(_, it)| it.hot_bytes).sum();
    match sorted {
        _ if hot_bytes == 0 => vec![],
        [(name, _)] if depth > name.len() => vec![name],
        [(name, _), ..] if hot_bytes as f64 >= bytes as f64 * LEAST_HOT => vec![&name[..depth]],
        _ => sorted
            .chunk_by(|a, b| a.0.as_bytes().get(depth) == b.0.as_bytes().get(depth))
            .flat_map(|group| cover(group, depth + 1))
            .collect(),
    }
}
