//! What a tenant of a shared cluster can do to the others, under the chart's defaults.

use serde_json::{Value, json};

use crate::Scenario;
use crate::agent::allocatable;
use crate::chart::{self, AGENTS, KUBECTL};
use crate::dra::{self, CONSUMABLE, EXTENDED};
use crate::fake_host::mount_fake_host;
use crate::hosts::Card;
use crate::kubernetes::has_dra;
use crate::pods::{EXAMPLES, exec};
use crate::shell::{eventually, fails, sh, try_sh, wait_for_output};
use crate::workload::{Spec, create, object, template};

pub const ALL: &[Scenario] = &[
    Scenario::on_node("tenants: no claim crashes the scheduler, in any class", claims)
        .with_gates(EXTENDED),
    Scenario::on_node("tenants: each example leaves the scheduler running", examples)
        .with_gates(CONSUMABLE),
    Scenario::on_node("tenants: the metrics name no other tenant's pod", metrics),
];

const TENANT: &str = "kubectl -n tenant --as tenant";

/// Adds the namespace `tenant`, and a user who may edit what is in it and nothing else.
fn add_restricted_tenant() {
    let of_dra = if has_dra() { ",resourceclaimtemplates" } else { "" };
    sh(&format!(
        "kubectl create namespace tenant
        kubectl label namespace tenant pod-security.kubernetes.io/enforce=restricted
        kubectl -n tenant create role all --verb '*' --resource pods,deployments{of_dra}
        kubectl -n tenant create rolebinding all --role all --user tenant
        ctr images tag localhost/busybox:rig docker.io/library/busybox:1.37"
    ));
    wait_for_output("kubectl -n tenant get serviceaccounts -o name", "serviceaccount/default");
}

/// Creates the objects as the tenant. The result includes kubectl's warnings.
fn create_as_tenant(objects: &[Value]) -> Result<String, String> {
    let list = json!({"apiVersion": "v1", "kind": "List", "items": objects});
    try_sh(&format!("{TENANT} create --validate=false -f - 2>&1 <<'END'\n{list}\nEND"))
}

/// Waits for the scheduler's decision on the tenant's pods, and checks that another tenant's pod
/// still gets a GPU. Returns whether the first tenant's pods were scheduled.
#[track_caller]
fn others_are_still_scheduled() -> bool {
    let await_verdicts = |namespace: &str| {
        let verdict =
            r#"(.status.conditions[]? | select(.type == "PodScheduled").status) // "none""#;
        let script =
            format!("kubectl -n {namespace} get pods -o json | jq -r '.items[] | {verdict}'");
        eventually("the scheduler judges the pods", || {
            let crash = try_sh("grep -m 1 -A 8 panic /run/rig/log/kube-scheduler.log");
            assert!(crash.is_err(), "the scheduler has crashed: {}", crash.unwrap());
            let verdicts = sh(&script);
            !verdicts.is_empty() && !verdicts.contains("none")
        });
        !sh(&script).contains("False")
    };
    let were_scheduled = await_verdicts("tenant");
    let devices = sh("kubectl get resourceclaims -A -o json | jq '.items[].status.allocation'");
    assert!(!devices.contains("placeholder-"), "{devices}");
    create([Spec::with_claim("plain").pod("other")]);
    assert!(await_verdicts("default"));
    sh("kubectl -n tenant delete deployments,pods,resourceclaimtemplates --all --wait=false
        kubectl delete pod other");
    wait_for_output("kubectl -n tenant get pods -o name", "");
    were_scheduled
}

fn set_up_dra() {
    dra::install(&dra::cards(), 4);
    add_restricted_tenant();
    create([template(
        "plain",
        json!([{"name": "gpu", "exactly": {"deviceClassName": "gpushare.io"}}]),
    )]);
}

fn claims() {
    set_up_dra();
    // The selector's later conditions are errors on a device without that attribute or capacity.
    let selector = r#"device.driver == "gpushare.io" && device.attributes["gpushare.io"].vendor != ""
                      && device.capacity["gpushare.io"].memory.isInteger()"#;
    let class = json!({"selectors": [{"cel": {"expression": selector}}], "extendedResourceName": "example.com/gpu"});
    create([object("resource.k8s.io/v1", "DeviceClass", "operators-own", &class)]);

    let nothing = json!({"requests": {"shares": 0, "memory": 0}});
    let cases = [
        (json!({"count": 2}), false),
        (json!({"allocationMode": "All"}), false),
        (json!({"capacity": nothing}), true),
        (json!({"count": 32, "capacity": nothing}), false),
        (json!({"capacity": {"requests": {"shares": 5}}}), false),
    ];
    for class in ["gpushare.io", "operators-own"] {
        for (mut request, is_placed) in cases.clone() {
            request["deviceClassName"] = class.into();
            let is_for_several = request["count"].is_number() || request["allocationMode"] == "All";
            let claim = template("wish", json!([{"name": "gpu", "exactly": request}]));
            let output = create_as_tenant(&[claim, Spec::with_claim("wish").pod("wish")]).unwrap();
            assert_eq!(others_are_still_scheduled(), is_placed, "{request}");
            assert_eq!(
                output.contains("a request of its own"),
                is_for_several && class == "gpushare.io"
            );
        }
    }
    let choice =
        |name, count| json!({"name": name, "deviceClassName": "operators-own", "count": count});
    let requests = json!([{"name": "gpu", "firstAvailable": [choice("two", 2), choice("one", 1)]}]);
    create_as_tenant(&[template("wish", requests), Spec::with_claim("wish").pod("wish")]).unwrap();
    assert!(others_are_still_scheduled());
    create_as_tenant(&[Spec::asking_for("example.com/gpu", 2).pod("wish")]).unwrap();
    assert!(!others_are_still_scheduled());

    chart::upgrade("--set draGuard=true");
    let two_of = |class| {
        let requests = json!([{"name": "gpu", "exactly": {"deviceClassName": class, "count": 2}}]);
        let outcome = create_as_tenant(&[template("two", requests)]);
        sh("kubectl -n tenant delete resourceclaimtemplates --all");
        outcome
    };
    eventually("it is refused", || {
        two_of("gpushare.io").is_err_and(|error| error.contains("of its own"))
    });
    two_of("not-gpushare.io").unwrap();
}

fn examples() {
    set_up_dra();
    for (example, is_placed) in [
        ("dra-memory", true),
        ("dra-select", true),
        ("dra-sidecar", true),
        ("dra-two-gpus", true),
        ("amd-pods", false),
        ("monitor", false),
    ] {
        sh(&format!("{TENANT} create -f {EXAMPLES}/{example}.yaml"));
        assert_eq!(others_are_still_scheduled(), is_placed, "{example}");
    }
    let admin = format!("sed '1,/^---/d; s/gpu-monitoring/tenant/' {EXAMPLES}/dra-admin.yaml");
    fails(&format!("{admin} | {TENANT} create -f -"), "admin-access");
    // Without its template, that pod never reaches the scheduler.
    sh("kubectl -n tenant delete pod admin");
    sh(&format!("{TENANT} create -f {EXAMPLES}/dra-sidecar.yaml"));
    assert!(others_are_still_scheduled());
}

fn metrics() {
    mount_fake_host(&[&Card::radeon("0000:01:00.0", 0)]);
    chart::install("--set shares=4,advertise=builtin");
    allocatable("gpushare.io/amd", 4);
    add_restricted_tenant();
    create([Spec::asking_for("gpushare.io/amd", 1).pod("secret-project")]);
    create_as_tenant(&[Spec::asking_for("gpushare.io/amd", 1).pod("curious")]).unwrap();
    let address =
        sh(&format!("{KUBECTL} get pods {AGENTS} -o 'jsonpath={{.items[0].status.podIP}}'"));
    let scrape = || exec("-n tenant curious", &format!("wget -qO- http://{address}:9465/metrics"));

    let has_two_in_use =
        |line: &str| line.starts_with("gpushare_shares_in_use{") && line.ends_with("} 2");
    eventually("both hold a share", || scrape().lines().any(has_two_in_use));
    assert!(!scrape().contains("secret-project"), "{}", scrape());
    let forwarded = format!(
        "{KUBECTL} port-forward daemonset/gpushare-agent 9465 >/dev/null & trap 'kill $!' EXIT
         sleep 2; busybox wget -qO- http://127.0.0.1:9465/metrics | grep -c secret-project"
    );
    wait_for_output(&forwarded, 1);

    chart::upgrade("--set metrics.podNames=true");
    eventually("the operator has said so", || scrape().contains("secret-project"));
}
