//! The DRA driver, against stand-ins for the API server and the kubelet.

use serde_json::{Value, json};

use crate::hosts::{Card, Host};
use crate::support::{ApiServer, CONFIG, Daemon, Driver, Kubelet, LEDGER, eventually, radeon};

const DRA: &str = "advertise = 'dra'\nnode_name = 'gpu-1'\n";
const GPU: &str = "0000-0b-00-0";
const RECORD: &str = "/var/lib/gpushare/claims.json";
const SPEC: &str = "/run/cdi/gpushare-claims.json";
const FORMAT_1: &str = include_str!("ledgers/claims-format-1.json");
const TRAIN: &str = "gpushare.io/gpu=0000-0b-00-0 gpushare.io/claim=uid-train-0";

fn node(cards: &[&Card]) -> (Host, ApiServer) {
    let host = Host::with(cards);
    host.write(CONFIG, DRA);
    host.directory("/var/lib/kubelet/plugins_registry");
    let server = ApiServer::start(&host);
    let consumed = json!({"shares": "1", "memory": "5Gi"});
    server.allocate("train", GPU, json!({"consumedCapacity": consumed, "shareID": "a1"}));
    (host, server)
}

fn start(host: &Host) -> (Daemon, Driver) {
    (Daemon::start(host, ""), Driver::connect(host, "/var/lib/kubelet"))
}

fn devices(server: &ApiServer) -> Vec<Value> {
    let slice = server.state().slices.get("gpu-1-gpushare-0000-0b-00-0").cloned();
    slice.unwrap_or_default()["spec"]["devices"].as_array().cloned().unwrap_or_default()
}

fn device(server: &ApiServer) -> Value {
    devices(server).into_iter().next().unwrap_or_default()
}

fn variables(host: &Host, claim: &str) -> Value {
    host.cdi_devices(SPEC).remove(&format!("uid-{claim}-0")).unwrap_or_default()["env"].clone()
}

#[test]
fn slices_follow_the_settings_the_gpu_and_its_health() {
    let card = Card { model: "é".repeat(40).leak(), numa_node: 1, memory: 12 << 30, ..radeon() };
    let (host, server) = node(&[&card]);
    let agent = Daemon::start(&host, "");
    let wait_for_device =
        |what, holds: fn(Value) -> bool| eventually(what, || holds(device(&server)));
    wait_for_device("a slice", |device| !device.is_null());
    let whole = json!({"default": "1", "validRange": {"min": "0", "step": "1"}});
    let part = json!({"default": "3072Mi", "validRange": {"min": "0"}});
    assert_eq!(
        device(&server),
        json!({
            "name": GPU,
            "attributes": {
                "id": {"string": GPU},
                "vendor": {"string": "amd"},
                "model": {"string": "é".repeat(32)},
                "uuid": {"string": "e3e48273f4872f84"},
                "migProfile": {"string": ""},
                "numaNode": {"int": 1},
                "integrated": {"bool": false},
                "resource.kubernetes.io/pcieRoot": {"string": "pci0000:00"},
            },
            "allowMultipleAllocations": true,
            "capacity": {
                "shares": {"value": "4", "requestPolicy": whole},
                "memory": {"value": "12288Mi", "requestPolicy": part},
            },
        })
    );
    assert_eq!(host.ok("status").column("gpus", "advertised"), json!([4]));

    host.write(CONFIG, format!("{DRA}shares = 6"));
    wait_for_device("6 shares", |device| device["capacity"]["shares"]["value"] == "6");
    host.write(
        "/dev/kmsg",
        "3,1,99999999999999,-;amdgpu 0000:0b:00.0: amdgpu: GPU reset(1) failed\n",
    );
    agent.resync();
    wait_for_device("no slice for a GPU with a fault", |device| device.is_null());
    card.unplug(&host);
    agent.resync();
    card.arrive(&host);
    wait_for_device("it is back", |device| !device.is_null());
    host.write(CONFIG, "node_name = 'gpu-1'");
    wait_for_device("none in another mode", |device| device.is_null());
}

#[test]
fn a_slice_gets_placeholders_only_for_a_scheduler_that_could_crash() {
    for (minor_version, lacks_consumable_capacity, count) in
        [(Some("34"), false, 32), (None, false, 32), (Some("36"), false, 1), (Some("34"), true, 1)]
    {
        let (host, server) = node(&[&radeon()]);
        server.state().minor_version = minor_version;
        server.state().lacks_consumable_capacity = lacks_consumable_capacity;
        let agent = Daemon::start(&host, "");
        agent.logs("1 ResourceSlice changed");
        assert_eq!(devices(&server).len(), count);
        for placeholder in &devices(&server)[1..] {
            assert_eq!(placeholder["attributes"], device(&server)["attributes"]);
            for name in ["shares", "memory", "placeholder"] {
                let capacity = &placeholder["capacity"][name];
                assert_eq!([&capacity["value"], &capacity["requestPolicy"]["default"]], ["0", "1"]);
            }
        }
    }
}

#[test]
fn slices_are_shared_and_get_placeholders_once_the_server_gains_consumable_capacity() {
    let (host, server) = node(&[&radeon()]);
    server.state().lacks_consumable_capacity = true;
    Daemon::start(&host, "").logs("[dra-unshared]");
    server.state().lacks_consumable_capacity = false;
    let _agent = Daemon::start(&host, "");
    eventually("placeholders", || devices(&server).len() == 32);
    assert_eq!(device(&server)["allowMultipleAllocations"], true);
}

#[test]
fn preparing_is_idempotent_through_a_kill_an_outage_and_a_reboot_that_renumbers() {
    let (host, server) = node(&[&radeon()]);
    let expected = json!([
        "GPUSHARE_GPU_IDS=0000-0b-00-0",
        "GPUSHARE_GPU_ID_0000_0B_00_0=0000-0b-00-0",
        "GPUSHARE_MEMORY_BYTES=5368709120",
        "GPUSHARE_MEMORY_BYTES_0000_0B_00_0=5368709120",
        "GPUSHARE_SHARE_IDS=0000-0b-00-0-s0",
    ]);
    for minor in [0, 3] {
        let (agent, driver) = start(&host);
        assert_eq!(driver.prepare(["train", "train"]), [Ok(TRAIN.into()), Ok(TRAIN.into())]);
        assert_eq!(
            (variables(&host, "train"), host.read(RECORD).unwrap()),
            (expected.clone(), FORMAT_1.into())
        );
        assert!(host.cdi_nodes(GPU).contains(&format!("renderD{}", 128 + minor)));
        drop(agent);
        server.state().failing = Some(503);
        host.reboot();
        Card { minor: 3, ..radeon() }.arrive(&host);
    }
    let (_agent, driver) = start(&host);
    (0..2).for_each(|_| driver.unprepare("train"));
    assert!(!host.has(SPEC));
}

#[test]
fn a_bad_claim_fails_alone_and_says_why() {
    let (host, server) = node(&[&radeon()]);
    server.allocate("unknown", "0000-0c-00-0", json!({}));
    server.allocate("rubbish", "../x", json!({}));
    server.allocate("greedy", GPU, json!({"consumedCapacity": {"shares": "0"}}));
    server.allocate("anew", GPU, json!({}));
    server.state().claims["anew"]["metadata"]["uid"] = "other".into();
    let (_agent, driver) = start(&host);
    let [errors @ .., good] =
        driver.prepare(["unknown", "rubbish", "greedy", "anew", "absent", "../a", "train"]);
    let causes = [
        "no device 0000-0c-00-0",
        "no device ../x",
        "adminAccess",
        "another UID",
        "404",
        "no claim's name",
    ];
    for (error, cause) in errors.into_iter().zip(causes) {
        assert!(error.clone().unwrap_err().contains(cause), "{error:?}");
    }
    assert_eq!((good, host.cdi_devices(SPEC).len()), (Ok(TRAIN.into()), 1));
}

#[test]
fn only_an_admin_claim_may_ask_for_all_gpus_and_no_other_parameter_is_accepted() {
    let (host, server) = node(&[&radeon(), &Card::radeon("0000:0c:00.0", 1)]);
    for (claim, is_admin, key) in
        [("admin", true, "allGpus"), ("plain", false, "allGpus"), ("typo", true, "all")]
    {
        server.allocate(claim, GPU, json!({"adminAccess": is_admin}));
        let config = json!([{"opaque": {"driver": "gpushare.io", "parameters": {key: true}}}]);
        server.state().claims[claim]["status"]["allocation"]["devices"]["config"] = config;
    }
    let (_agent, driver) = start(&host);
    let [admin, plain, typo] = driver.prepare(["admin", "plain", "typo"]);
    assert!(admin.unwrap().contains("gpushare.io/gpu=0000-0c-00-0"));
    assert!(
        plain.unwrap_err().contains("adminAccess") && typo.unwrap_err().contains("only parameter")
    );
}

#[test]
fn claims_get_distinct_shares_and_status_names_their_pods_but_not_an_admins() {
    let (host, server) = node(&[&radeon()]);
    server.allocate("large", GPU, json!({"consumedCapacity": {"shares": "2"}}));
    server.allocate("admin", GPU, json!({"adminAccess": true}));
    let (kubelet, (_agent, driver)) = (Kubelet::start(&host), start(&host));
    for claim in ["train", "admin", "large"] {
        assert!(driver.prepare([claim])[0].is_ok());
        kubelet.admit_claim(claim, GPU);
    }
    assert_eq!(
        variables(&host, "admin"),
        json!(["GPUSHARE_GPU_IDS=0000-0b-00-0", "GPUSHARE_GPU_ID_0000_0B_00_0=0000-0b-00-0"])
    );
    let holders = host.ok("status").json()["gpus"][0]["holders"].take();
    let holders = holders
        .as_array()
        .unwrap()
        .iter()
        .map(|holder| format!("{} {}", holder["pod"], holder["share"]));
    assert_eq!(
        holders.collect::<Vec<_>>().join(",").replace(GPU, "").replace('"', ""),
        "large -s1,large -s2,train -s0"
    );
}

#[test]
fn a_prepared_claim_outlasts_its_mode_and_clean_waits_for_it() {
    let (host, server) = node(&[&radeon()]);
    let root = "/var/lib/k0s/kubelet";
    host.directory(&format!("{root}/plugins_registry"));
    let kubelet = Kubelet::start_in(&host, root);
    let start = host.contents();
    let (mut agent, driver) = (Daemon::start(&host, ""), Driver::connect(&host, root));
    assert!(driver.prepare(["train"])[0].is_ok());
    kubelet.admit_claim("train", GPU);
    host.write(CONFIG, format!("{DRA}[[gpu]]\nignore = true"));
    agent.logs("team/train");
    assert_eq!(driver.prepare(["train"]), [Ok(TRAIN.into())]);
    host.write(CONFIG, DRA);
    agent.resync();
    eventually("a slice", || !device(&server).is_null());

    agent.stop();
    host.exits(1, "clean").finds("waiting-for-pods", &["team/train"]);
    assert!(server.state().slices.is_empty() && host.has(SPEC) && !host.cdi_nodes(GPU).is_empty());
    kubelet.evict_all();
    host.ok("clean");
    assert_eq!(host.contents(), start);
}

#[test]
fn the_socket_follows_a_late_kubelet_to_its_root_and_leaves_nothing_behind() {
    let (host, _server) = node(&[&radeon()]);
    let root = "/var/lib/k0s/kubelet";
    host.directory(&format!("{root}/plugins_registry"));
    let kubelet = Kubelet::start_in(&host, root);
    kubelet.stall(true);
    let _agent = Daemon::spawn(host.command(""));
    let has_socket = |root| !host.names(&format!("{root}/plugins_registry")).is_empty();
    eventually("a socket", || has_socket("/var/lib/kubelet") || has_socket(root));
    kubelet.stall(false);
    Driver::connect(&host, root);
    assert!(!has_socket("/var/lib/kubelet"));
}

#[test]
fn a_record_of_format_1_opens_and_a_claim_that_was_deleted_meanwhile_is_dropped() {
    let (host, server) = node(&[&radeon()]);
    host.write(RECORD, FORMAT_1);
    let _kubelet = Kubelet::start(&host);
    let agent = Daemon::start(&host, "");
    agent.logs("1 ResourceSlice changed");
    host.remove(RECORD);
    eventually("a lost record comes back", || host.read(RECORD).as_deref() == Some(FORMAT_1));
    assert!(host.has(SPEC));

    drop(agent);
    server.state().claims.clear();
    let _agent = Daemon::start(&host, "");
    eventually("its CDI device goes", || !host.has(SPEC));
}

#[test]
fn a_garbled_or_newer_record_is_left_alone_with_the_cdi_devices() {
    for (damage, words) in [("{", "garbled"), (r#"{"version": 2}"#, "newer")] {
        let (host, _server) = node(&[&radeon()]);
        host.write(RECORD, FORMAT_1);
        host.ok("--once");
        host.write(RECORD, damage);
        host.exits(1, "--once").finds("claims-unusable", &[RECORD, words]);
        let (_agent, driver) = start(&host);
        assert!(driver.prepare(["train"])[0].as_ref().is_err_and(|error| error.contains(RECORD)));
        assert!(host.read(RECORD).unwrap() == damage && host.has(SPEC));
    }
}

#[test]
fn once_publishes_nothing_and_an_old_server_is_named() {
    let (host, server) = node(&[&radeon()]);
    host.ok("--once").finds("agent-needed", &["`dra`"]);
    assert_eq!(server.state().requests, [""; 0]);
    server.state().failing = Some(404);
    Daemon::start(&host, "").logs("needs Kubernetes 1.34");
}

#[test]
fn a_prepare_is_answered_before_the_reconcile_that_follows_it() {
    let (host, _server) = node(&[&radeon()]);
    let kubelet = Kubelet::start(&host);
    let (_agent, driver) = start(&host);
    // Every reconcile calls the kubelet. One that is due for another reason spoils an attempt.
    eventually("a claim is prepared with no reconcile", || {
        driver.unprepare("train");
        assert!(!host.has(SPEC));
        let calls = kubelet.calls();
        assert_eq!(driver.prepare(["train"]), [Ok(TRAIN.into())]);
        let is_alone = kubelet.calls() == calls;
        assert!(variables(&host, "train").is_array());
        assert!(host.read(RECORD).unwrap().contains("uid-train"));
        is_alone
    });
    eventually("the ledger has the spec", || host.read(LEDGER).unwrap().contains(SPEC));

    // What has happened to the host before the call is still mended before the response.
    driver.unprepare("train");
    host.remove("/run/cdi");
    assert_eq!(driver.prepare(["train"]), [Ok(TRAIN.into())]);
    assert!(host.cdi_devices("/run/cdi/gpushare.json").contains_key(GPU) && host.has(SPEC));
}
