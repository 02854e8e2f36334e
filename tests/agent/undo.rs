//! Touching only what is ours, writing nothing twice, and `clean`.

use nix::sys::stat::Mode;
use nix::unistd::mkfifo;

use crate::hosts::{Card, Host};
use crate::support::{CONFIG, GKE_CONFIG, LABELS, LEDGER, NVIDIA_CONFIG, SHARES, radeon, t4};

fn mixed_host() -> Host {
    Host::with(&[
        &t4(),
        &radeon(),
        &Card::mi300x("0000:05:00.0", 1, 2),
        &Card::intel("0000:00:02.0", 3),
    ])
}

#[test]
fn a_second_pass_writes_nothing_and_clean_gives_the_tree_back() {
    for host in [mixed_host(), mixed_host().on_gke(), Host::with(&[]), Host::empty()] {
        let start = host.contents();
        for mode in ["stock", "links"] {
            host.ok(&format!("--once --advertise {mode}"));
            let provisioned = host.stamps();
            host.ok(&format!("--once --advertise {mode}"));
            assert_eq!(host.stamps(), provisioned);
        }
        for _ in 0..2 {
            host.ok("clean");
            assert_eq!(host.contents(), start);
        }
    }
}

#[test]
fn commands_that_read_write_nothing() {
    let host = mixed_host().on_gke();
    for _ in 0..2 {
        let before = host.stamps();
        for command in [
            "status",
            "check",
            "labels",
            "--dry-run --shares 9",
            "clean --dry-run",
            "--dry-run clean",
        ] {
            host.ok(command);
            assert_eq!(host.stamps(), before, "{command}");
        }
        host.ok("--once");
    }
}

#[test]
fn clean_works_with_a_broken_config() {
    let host = mixed_host();
    host.write(CONFIG, "shares = [");
    let start = host.contents();
    host.write(CONFIG, "");
    host.ok("--once");
    host.write(CONFIG, "shares = [");
    host.ok("clean --shares 0");
    assert_eq!(host.contents(), start);
}

#[test]
fn our_links_and_files_are_known_without_the_ledger() {
    let host = mixed_host();
    host.ok("--once");
    host.remove(LEDGER);
    host.remove("/run/gpushare");
    host.ok("clean");
    assert!(host.nvidia_links().is_empty());
    assert!(![LABELS, "/dev/gpushare", "/var/lib/gpushare"].iter().any(|path| host.has(path)));
}

#[test]
fn someone_elses_file_at_one_of_our_paths_is_never_replaced_or_removed() {
    for path in [LABELS, NVIDIA_CONFIG] {
        let host = mixed_host();
        host.write(path, "mine=true\n");
        host.exits(1, "--once").finds("foreign-file", &[path]);
        host.ok("clean");
        assert_eq!(host.read(path).unwrap(), "mine=true\n");
    }
}

#[test]
fn a_link_at_one_of_our_paths_leads_no_write_or_delete_elsewhere() {
    let folders = [
        "/dev/gpushare",
        SHARES,
        "/run/gpushare",
        "/var/lib/gpushare",
        "/var/lib/gpushare/plugins/rocm",
    ];
    let files = [
        LABELS,
        LEDGER,
        NVIDIA_CONFIG,
        GKE_CONFIG,
        "/run/gpushare/lock",
        "/run/gpushare/memory.json",
    ];
    for (path, target) in
        (folders.map(|it| (it, "")).into_iter()).chain(files.map(|it| (it, "precious")))
    {
        let (host, outside) = (mixed_host().on_gke(), Host::empty());
        outside.write("/precious", "{}");
        let before = outside.stamps();
        host.link(path, outside.path(target));
        for command in ["--once", "clean"] {
            assert!(matches!(host.run(command).status, Some(0 | 1)), "{path}");
            assert_eq!(outside.stamps(), before, "{path}");
        }
    }
}

#[test]
fn a_fifo_at_a_path_that_is_read_hangs_nothing() {
    for path in
        [LABELS, LEDGER, GKE_CONFIG, CONFIG, "/run/gpushare/memory.json", &t4().information_file()]
    {
        let host = mixed_host().on_gke();
        host.remove(path);
        mkfifo(&host.place(path), Mode::S_IRWXU).unwrap();
        assert!(matches!(host.run("--once").status, Some(0 | 1 | 78)), "{path}");
    }
}

#[test]
fn what_a_killed_run_left_or_a_stranger_put_in_our_folder_is_swept() {
    let host = mixed_host();
    host.ok("--once");
    let tidy = host.contents();
    host.write("/etc/kubernetes/node-feature-discovery/features.d/.gpushare-draft", "half");
    host.write("/dev/gpushare/stray/file", "");
    host.link(&format!("{SHARES}/0000-00-04-0-s1"), "/etc");
    host.write(&format!("{SHARES}/0000-00-04-0-s2/nvidia0"), "");
    host.ok("--once");
    let without_memory = |mut contents: std::collections::BTreeMap<_, _>| {
        contents.remove(&host.path("/run/gpushare/memory.json"));
        contents
    };
    assert_eq!(without_memory(host.contents()), without_memory(tidy));
}

/// Every release must open every format that an earlier one wrote. Add cases; never change one.
#[test]
fn a_ledger_of_format_1_opens() {
    let host = Host::with(&[&t4()]).on_gke();
    host.write(GKE_CONFIG, "{ }");
    let start = host.contents();
    let ledger = include_str!("ledgers/format-1.json");
    let written = ledger.parse::<serde_json::Value>().unwrap()["gke_config"][0]["written"].clone();
    host.write(LEDGER, ledger);
    host.write(GKE_CONFIG, written.as_str().unwrap());
    host.write(LABELS, "known by the ledger alone");
    host.ok("clean");
    assert_eq!(host.contents(), start);
}
