//! The image, the chart and the plain manifests on a real kubelet.

use crate::Scenario;
use crate::agent::allocatable;
use crate::fake_host::{mount_fake_host, start_driver_container};
use crate::hosts::Card;
use crate::kubernetes::has_dra;
use crate::shell::{SHIPPED, eventually, fails, sh, try_sh, wait_for_output};

pub const ALL: &[Scenario] = &[
    Scenario::on_node("chart: from install to uninstall", life_cycle),
    Scenario::on_node("chart: the plain manifests and their clean-up", plain_manifests),
    Scenario::on_node("chart: a typo costs no share, and helm test names it", typo),
    Scenario::on_node("chart: as rendered, only the agents stand, and it applies again", rendered),
    Scenario::on_node(
        "chart: the install names the Pod Security label that it needs",
        pod_security,
    ),
    Scenario::on_node("chart: without privileges, AppArmor lets it signal a plugin", app_armor),
    Scenario::on_node("chart: the AMD example offers no monitor", amd_example),
];

pub const KUBECTL: &str = "kubectl -n kube-system";
pub const HELM: &str = "helm -n kube-system";
pub const AGENTS: &str = "-l app.kubernetes.io/instance=gpushare-agent";
pub const LINKS: &str = "find /dev -maxdepth 1 -lname 'gpushare/*' | wc -l";
pub const LINK_STAMPS: &str = r"find /dev/nvidia* /dev/gpushare -printf '%p %i %C@\n' | sort";
pub const OUR_LABELS: &str = "kubectl get node rig -o json | jq -c '.metadata.labels | with_entries(\
                          select(.key | startswith(\"gpushare\")))'";

/// Installs or upgrades, and waits for the agent.
pub fn install(options: &str) {
    sh(&format!(
        "import-image {SHIPPED}/image.tar
         {HELM} upgrade --install gpushare-agent packaging/chart {options}
         {KUBECTL} rollout status daemonset/gpushare-agent --timeout 3m"
    ));
}

/// Changes some values, and makes the agent see its ConfigMap at once.
pub fn upgrade(options: &str) {
    install(&format!("--reset-then-reuse-values {options}"));
    refresh_config();
}

/// A script that applies `jq` to the JSON of one of the agent's commands.
pub fn agent_query(command: &str, jq: &str) -> String {
    let agent = format!("{KUBECTL} exec daemonset/gpushare-agent -- gpushare-agent");
    format!("({agent} {command} --output json 2>/dev/null || true) | jq -c '{jq}'")
}

/// Waits until every step of `doctor` is `ok`, and no finding is a warning or an error.
#[track_caller]
pub fn wait_for_clean_doctor() {
    let problems =
        r#"[(.checks[] | select(.verdict != "ok")), (.findings[] | select(.level != "info"))]"#;
    wait_for_output(&agent_query("doctor", problems), "[]");
}

/// Uninstalls, and checks that nothing is left but the empty directories that were mounted.
pub fn uninstall() {
    sh(&format!("{HELM} uninstall gpushare-agent"));
    assert_clean();
}

pub fn assert_clean() {
    let files = "find /dev /run/{gpushare,cdi} /var/lib/{gpushare,kubelet/{device-plugins,plugins_registry}} \
                 /etc/kubernetes ! -type d -path '*gpushare*'; find /dev -name 'gpushare*'";
    assert_eq!([sh(LINKS), sh(files)], ["0", ""]);
    let kinds = "all,configmaps,serviceaccounts,roles,rolebindings,clusterroles,\
                 clusterrolebindings,validatingadmissionpolicies,validatingadmissionpolicybindings";
    let of_dra = if has_dra() { ",deviceclasses,resourceslices" } else { "" };
    wait_for_output(&format!("kubectl get {kinds}{of_dra} -A -o name | sed -n /gpushare/p"), "");
}

pub fn edit_config(toml: &str) {
    let patch = serde_json::json!({"data": {"extra.toml": toml}});
    sh(&format!("{KUBECTL} patch configmap gpushare-agent -p '{patch}'"));
    refresh_config();
}

/// A change to the pod makes the kubelet refresh its volumes now, and not in a minute or so.
pub fn refresh_config() {
    sh(&format!("sleep 1; {KUBECTL} annotate pods {AGENTS} --overwrite edited=$RANDOM"));
}

/// The rig sends no uevents, so the agent would see a GPU come or go only at its next resync.
pub fn wake_agent() {
    sh("pkill -HUP -x gpushare-agent");
}

pub fn label(name: &str) -> String {
    format!("{OUR_LABELS} | jq -r '.\"gpushare.io/{name}\"'")
}

fn agents_pod() -> String {
    let fields = "{.items[*].metadata.name} {.items[*].status.containerStatuses[0].restartCount}";
    sh(&format!("{KUBECTL} get pods {AGENTS} -o 'jsonpath={fields}'"))
}

pub fn kubectl_as_the_agent() -> String {
    let pod = format!("$({KUBECTL} get pods {AGENTS} -o 'jsonpath={{.items[0].metadata.name}}')");
    let bound = format!("--bound-object-kind Pod --bound-object-name {pod}");
    format!("kubectl --token {}", sh(&format!("{KUBECTL} create token gpushare-agent {bound}")))
}

fn life_cycle() {
    let host = mount_fake_host(&[]);
    fails("helm template packaging/chart", "set `shares`");
    fails("helm template packaging/chart --set shares=0", "shares");
    fails("helm template packaging/chart --set shares=4,nodelabels=true", "nodelabels");
    let with_config = "helm template packaging/chart --set shares=4 --set-file config=/dev/stdin";
    sh(&format!("{with_config} <config/config.toml"));
    fails(&format!("{with_config} <<<'node_labels = true'"), "set the value `nodeLabels`");
    fails(&format!("{with_config} <<<'advertise = \"dra\"'"), "--set dra=true");
    sh("kubectl label node rig gpushare.io/enabled=yes");
    install("--set shares=4,nodeLabels=true");
    println!(
        "measured: the image's archive has {}",
        sh(&format!("du -h {SHIPPED}/image.tar | cut -f1"))
    );

    start_driver_container();
    Card::t4("0000:00:04.0", 0).arrive(host);
    wait_for_output(LINKS, 3);
    wait_for_output(&label("shares"), 4);
    wait_for_output(&label("nvidia.memory-mib"), 15360);

    let pod = agents_pod();
    edit_config("shares = 8");
    wait_for_output(LINKS, 7);
    wait_for_output(&label("shares"), 8);
    assert_eq!(agents_pod(), pod);
    let doctor =
        format!("{KUBECTL} exec daemonset/gpushare-agent -- gpushare-agent doctor || true");
    assert!(sh(&doctor).contains("they match the Node's"), "{}", sh(&doctor));
    may_change_only_its_own_labels();

    let stamps = sh(LINK_STAMPS);
    sh("ctr images tag localhost/gpushare-agent:{dev,next}");
    install("--reuse-values --force-conflicts --set image.tag=next --set 'config=shares = 8'");
    assert_ne!(agents_pod(), pod);
    assert_eq!(sh(LINK_STAMPS), stamps);

    uninstall();
    assert_eq!(sh(OUR_LABELS), r#"{"gpushare.io/enabled":"yes"}"#);
}

fn may_change_only_its_own_labels() {
    sh(
        "kubectl create -f - <<<'{\"apiVersion\":\"v1\",\"kind\":\"Node\",\"metadata\":{\"name\":\"other\"},\
        \"spec\":{\"unschedulable\":true}}'",
    );
    let agent = kubectl_as_the_agent();
    sh(&format!("{agent} label node rig gpushare.io/amd.count=1"));
    fails(&format!("{agent} label node other gpushare.io/shares=1"), "only its own Node");
    for change in [
        "label node rig a=b",
        "label node rig kubernetes.io/os-",
        "taint node rig a=b:NoSchedule",
        "taint node rig gpushare.io/not-ready:NoSchedule",
        "patch node rig -p '{\"spec\":{\"unschedulable\":true}}'",
    ] {
        fails(&format!("{agent} {change}"), "only its own labels");
    }
    fails(&format!("{agent} get pods"), "forbidden");
    sh("kubectl delete node other");
}

fn typo() {
    mount_fake_host(&[&Card::radeon("0000:01:00.0", 0)]);
    install("--set shares=3,advertise=builtin");
    allocatable("gpushare.io/amd", 3);
    let test = format!("{HELM} test gpushare-agent --logs");
    assert!(sh(&test).contains("The configuration is valid"));

    install("--reuse-values --set 'config=sharse = 8'");
    fails(&test, "sharse");
    sh(&format!("{KUBECTL} delete pods {AGENTS}"));
    let container = format!(
        "{KUBECTL} get pods {AGENTS} -o json | jq -e '.items[0].status.containerStatuses[0]"
    );
    eventually("the new agent is ready", || {
        if let Ok(end) = try_sh(&format!("{container}.lastState.terminated'")) {
            panic!("the new agent has exited: {end}");
        }
        try_sh(&format!("{container}.ready'")).is_ok()
    });
    let summary = r#"[.gpus[0].advertised, any(.findings[]; .code == "bad-config")]"#;
    wait_for_output(&agent_query("status", summary), "[3,true]");
    allocatable("gpushare.io/amd", 3);
    uninstall();
}

fn plain_manifests() {
    sh(
        "packaging/render-manifests /run/rig/rendered; diff -ru packaging/manifests /run/rig/rendered",
    );
    sh("for values in packaging/chart/values*.yaml; do
          helm lint --strict packaging/chart -f $values --set shares=4
        done
        for file in packaging/manifests/*; do kubectl apply --dry-run=server -f $file; done");

    mount_fake_host(&[&Card::t4("0000:00:04.0", 0)]);
    sh(&format!("import-image {SHIPPED}/image.tar"));
    let agents = "-f packaging/manifests/k3s.yaml";
    // The manual's own commands, with the image as it is.
    let manual = include_str!("../../docs/install.md").split("```");
    let block = manual.filter(|block| block.contains("gke-clean.yaml")).collect::<String>();
    let clean = block.replacen("sh", "mine() { cat $1; }", 1).replace("gke", "k3s");
    let late = clean.replace("kubectl delete -f packaging/manifests/k3s.yaml", "true");
    for removal in [clean, format!("kubectl delete {agents}; {late}")] {
        sh(&format!("kubectl apply {agents}"));
        wait_for_output(LINKS, 3);
        wait_for_output(&label("shares"), 4);
        sh(&removal);
        assert_clean();
        assert_eq!(sh(OUR_LABELS), "{}");
    }
}

fn rendered() {
    mount_fake_host(&[&Card::t4("0000:00:04.0", 0)]);
    sh(&format!(
        "import-image {SHIPPED}/image.tar; ctr images tag localhost/gpushare-agent:{{dev,next}}"
    ));
    for tag in ["dev", "next"] {
        sh(&format!(
            "{HELM} template gpushare-agent packaging/chart --set shares=4,image.tag={tag} | kubectl apply -f -
             {KUBECTL} rollout status daemonset/gpushare-agent --timeout 3m"
        ));
        wait_for_output(LINKS, 3);
        wait_for_output(
            &format!("{KUBECTL} get daemonsets,jobs -o name; {KUBECTL} get pods -o name | wc -l"),
            "daemonset.apps/gpushare-agent\n1",
        );
    }
}

fn pod_security() {
    mount_fake_host(&[&Card::t4("0000:00:04.0", 0)]);
    let label = "kubectl label --overwrite namespace gpus pod-security.kubernetes.io/enforce";
    let install =
        "helm -n gpus install gpushare-agent packaging/chart --set shares=4,privileged=false";
    sh(&format!(
        "import-image {SHIPPED}/image.tar; kubectl create namespace gpus; {label}=baseline"
    ));
    fails(install, &format!("{label}=privileged"));
    sh(&format!("{label}=privileged; {install}"));
    wait_for_output(LINKS, 3);
    sh("helm -n gpus uninstall gpushare-agent");
    assert_clean();
}

fn app_armor() {
    let render =
        "helm template packaging/chart --set shares=4,privileged=false,cleanAtUninstall=always";
    // Three lines match: one for the agent, and one for each of the clean-up's two steps.
    for (version, line) in [
        ("1.30.0", "appArmorProfile: {type: Unconfined}"),
        ("1.29.0", "container.apparmor.security.beta.kubernetes.io/.*: unconfined"),
    ] {
        assert_eq!(sh(&format!("{render} --kube-version {version} | grep -c '{line}'")), "3");
    }
}

fn amd_example() {
    let rendered = sh("helm template packaging/chart -f packaging/examples/amd-values.yaml");
    assert!(rendered.contains("monitor = false"), "{rendered}");
}
