//! A real Prometheus with the chart's PodMonitor, rules and dashboard, and the agent's Events.

use std::process::{Command, Stdio};

use serde_json::{Value, json};

use crate::Scenario;
use crate::agent::allocatable;
use crate::chart;
use crate::fleet::{OWN, two_t4};
use crate::pods::{gpus_of, wait_for_pods};
use crate::shell::{eventually, fails, sh, try_sh, wait_for_output};
use crate::workload::{IDLE, Spec, create, object};

pub const ALL: &[Scenario] = &[Scenario::on_node(
    "monitoring: Prometheus, the dashboard, the alerts and Events",
    prometheus,
)];

/// Stand-ins for the Prometheus Operator's definitions, which keep any field.
fn define(kind: &str) -> Value {
    let (group, plural) = ("monitoring.coreos.com", kind.to_lowercase() + "s");
    let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    let versions = json!([{"name": "v1", "served": true, "storage": true, "schema": schema}]);
    let spec = json!({"group": group, "scope": "Namespaced", "names": {"kind": kind, "plural": plural}, "versions": versions});
    object(
        "apiextensions.k8s.io/v1",
        "CustomResourceDefinition",
        &format!("{plural}.{group}"),
        &spec,
    )
}

fn installed(kind: &str) -> Value {
    sh(&format!("{} get {kind} -o json", chart::KUBECTL)).parse().unwrap()
}

/// Does with the PodMonitor what the Operator and the discovery of pods would. Debian's build lacks that.
fn scrape_config() -> Value {
    let monitor = installed("podmonitor gpushare-agent")["spec"].take();
    let endpoint = &monitor["podMetricsEndpoints"][0];
    let labels = monitor["selector"]["matchLabels"].as_object().unwrap().iter();
    let selector =
        Vec::from_iter(labels.map(|(key, value)| format!("{key}={}", value.as_str().unwrap())))
            .join(",");
    let pod = installed(&format!("pods -l {selector}"))["items"][0].take();
    let port = &pod["spec"]["containers"][0]["ports"][0];
    assert_eq!(port["name"], endpoint["port"]);
    let address = format!("{}:{}", pod["status"]["podIP"].as_str().unwrap(), port["containerPort"]);
    let labels = json!({
        "__meta_kubernetes_pod_node_name": pod["spec"]["nodeName"],
        "namespace": pod["metadata"]["namespace"],
        "pod": pod["metadata"]["name"],
        "container": pod["spec"]["containers"][0]["name"],
    });
    let own = endpoint["relabelings"]
        .to_string()
        .replace("sourceLabels", "source_labels")
        .replace("targetLabel", "target_label");
    json!({
        "job_name": "kube-system/gpushare-agent",
        "scrape_interval": endpoint["interval"],
        "honor_labels": endpoint["honorLabels"],
        "static_configs": [{"targets": [address], "labels": labels}],
        "relabel_configs": own.parse::<Value>().unwrap(),
    })
}

fn query(expression: &str) -> String {
    try_sh(&format!("promtool query instant http://127.0.0.1:9090 '{expression}'"))
        .unwrap_or_default()
}

/// Returns the dashboard's queries, of its variables too, with every variable set to all.
fn dashboard_queries() -> Vec<String> {
    let text = installed("configmap gpushare-agent-dashboard")["data"]["gpushare.json"].take();
    let text = ["$node", "$gpu", "$namespace", "$pod"]
        .iter()
        .fold(text.as_str().unwrap().to_owned(), |text, name| text.replace(name, ".*"));
    let dashboard: Value = text.replace("$__rate_interval", "1m").parse().unwrap();
    let targets = dashboard["panels"]
        .as_array()
        .unwrap()
        .iter()
        .filter_map(|panel| panel["targets"].as_array())
        .flatten();
    let variables =
        dashboard["templating"]["list"].as_array().unwrap().iter().filter_map(|variable| {
            let (series, label) = variable["query"]
                .as_str()?
                .strip_prefix("label_values(")?
                .strip_suffix(')')?
                .rsplit_once(", ")?;
            Some(format!("{series} unless on ({label}) vector(1)"))
        });
    targets.map(|target| target["expr"].as_str().unwrap().into()).chain(variables).collect()
}

fn prometheus() {
    sh("promtool test rules tests/e2e/alerts.yaml");
    let (host, cards) = two_t4();
    create(["PodMonitor", "PrometheusRule"].map(define));
    sh(
        "kubectl wait --for condition=Established customresourcedefinitions --all; echo ok >/run/cdi/nvml",
    );
    let nvml = "env[0].name=FAKE_NVML,env[0].value=/host/run/cdi/nvml";
    let metrics = r#"metrics={"podMonitor":true,"interval":"3s","alerts":true,"dashboard":true,"podNames":true}"#;
    chart::install(&format!(
        "--set 'shares=3,advertise=builtin,enforce=warn,watchNode=true,{nvml}' --set-json '{metrics}'"
    ));
    let admitted = installed("networkpolicy gpushare-agent")["spec"]["ingress"][0]["from"].take();
    assert_eq!(
        admitted,
        json!([{"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "monitoring"}}}])
    );

    let rules = installed("prometheusrule gpushare-agent")["spec"].take();
    let config = json!({"global": {"evaluation_interval": "3s"}, "rule_files": ["rules.json"], "scrape_configs": [scrape_config()]});
    std::fs::write("/run/rig/rules.json", rules.to_string()).unwrap();
    std::fs::write("/run/rig/prometheus.json", config.to_string()).unwrap();
    let arguments = [
        "--config.file=prometheus.json",
        "--web.listen-address=127.0.0.1:9090",
        "--log.level=warn",
    ];
    let mut server = Command::new("prometheus")
        .args(arguments)
        .current_dir("/run/rig")
        .stdout(Stdio::null())
        .spawn()
        .unwrap();

    allocatable(OWN, 6);
    let mut spec = Spec::asking_for(OWN, 1);
    let script = format!("/bin/sleep 9999 3<$(ls /dev/nvidia[01]) & {IDLE}");
    spec.0["containers"][0]["command"][2] = script.into();
    create([spec.pod("greedy")]);
    wait_for_pods(1, 0);
    let (used, idle) = if cards[0].uuid().ends_with(&gpus_of("greedy")) {
        (&cards[0], &cards[1])
    } else {
        (&cards[1], &cards[0])
    };
    wait_for_output("pgrep -cfx '/bin/sleep 9999'", 1);
    sh(&format!(
        "echo {} $(pgrep -fx '/bin/sleep 9999') 6000 50 >/run/cdi/nvml.processes",
        used.uuid()
    ));

    let queries = dashboard_queries();
    println!("measured: {} queries", queries.len());
    for expression in queries {
        eventually(&expression, || !query(&expression).is_empty());
    }
    assert!(
        !query(
            r#"gpushare_container_memory_used_bytes{node="rig",namespace="default",pod="greedy"}"#
        )
        .is_empty()
    );
    eventually("an alert is pending", || query("ALERTS").contains("GpushareOverBudget"));
    sh("kubectl gpushare pods").lines().for_each(|line| println!("measured: {line}"));

    // kubectl lists Events of the same second in any order.
    let reasons = |object| {
        format!("kubectl describe {object} | grep -oE ' GPU[A-Z][A-Za-z]+ ' | sort | xargs")
    };
    wait_for_output(&reasons("pod greedy"), "GPUOverBudget");
    idle.unplug(host);
    chart::wake_agent();
    wait_for_output(&reasons("node rig"), "GPUFault");
    idle.arrive(host);
    chart::wake_agent();
    wait_for_output(&reasons("node rig"), "GPUFault GPURecovered");
    chart::upgrade("--set enforce=kill");
    wait_for_output(&reasons("pod greedy"), "GPUOverBudget GPUProcessKilled");
    let forged = r#"{"apiVersion":"v1","kind":"Event","metadata":{"name":"a"},"involvedObject":{"kind":"Node","name":"other"},"reason":"GPUFault","source":{"component":"gpushare-agent","host":"rig"}}"#;
    fails(
        &format!("{} create --validate=false -f - <<<'{forged}'", chart::kubectl_as_the_agent()),
        "only its own Events",
    );
    server.kill().unwrap();
    server.wait().unwrap();
}
