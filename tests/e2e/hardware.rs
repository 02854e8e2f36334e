//! MIG, NVIDIA's libraries, a read-only /etc and a GPU's health, on a real kubelet and containerd.

use serde_json::json;

use crate::Scenario;
use crate::agent::allocatable;
use crate::chart::{self, agent_query};
use crate::dra::{self, CONSUMABLE, SLICES};
use crate::fake_host::{build_nvml, mount_fake_host, start_driver_container};
use crate::hosts::mig::ONE_LARGE_THREE_SMALL;
use crate::hosts::{Card, Host};
use crate::kubernetes::{can_run_in_dra, has_dra};
use crate::pods::{self, apply, exec, gpus_of, opened_by, wait_for_pods};
use crate::shell::{sh, wait_for_output};
use crate::workload::{Spec, create};

pub const ALL: &[Scenario] = &[
    Scenario::on_node("hardware: pods share MIG instances, and a claim picks one", mig)
        .with_gates_if_dra(CONSUMABLE),
    Scenario::on_node("hardware: doctor names what keeps the libraries from a pod", libraries),
    Scenario::on_node("hardware: the chart runs on a read-only /etc", read_only_etc),
    Scenario::on_node("hardware: a GPU's fault shows in its pod's status", health)
        .with_gates("ResourceHealthStatus=true"),
];

const SMALL: &str = "gpushare.io/nvidia-mig-1g.10gb";
const LARGE: &str = "gpushare.io/nvidia-mig-3g.40gb";
const LIBRARY: &str = "/run/rig/lib/libcuda.so.550.90.07";

fn nvidia_host(cards: &[&Card]) -> &'static Host {
    let host = mount_fake_host(cards);
    host.make_node("/dev/nvidia-uvm", 0);
    host
}

fn mig() {
    let split = Card::h100("0000:ca:00.0", 0);
    let host = nvidia_host(&[&Card::h100("0000:17:00.0", 1), &split]);
    split.split(host, &ONE_LARGE_THREE_SMALL);
    start_driver_container();
    // The stand-in for NVML reads its instances from a directory that the agent's pod mounts.
    sh(&format!("cp {} /run/cdi; echo ok >/run/cdi/nvml", host.path("/nvml.mig").display()));
    let variables = json!([{"name": "FAKE_NVML", "value": "/host/run/cdi/nvml"}]);
    chart::install(&format!(
        "--set shares=2,advertise=builtin,dra={},nodeLabels=true --set 'config=share_mig = true' --set-json 'env={variables}'",
        has_dra()
    ));
    allocatable(SMALL, 6);
    allocatable(LARGE, 2);
    let resources = [[SMALL; 7].as_slice(), &[LARGE; 2]].concat();
    create(
        resources
            .iter()
            .enumerate()
            .map(|(number, resource)| Spec::asking_for(resource, 1).pod(&format!("pod-{number}"))),
    );
    wait_for_pods(8, 1);
    let mut seen = Vec::new();
    for pod in pods::running() {
        let gpu = gpus_of(&pod);
        let instance: u32 =
            gpu.trim_start_matches("0000-ca-00-0-gi").trim_end_matches("-ci0").parse().unwrap();
        let first = 3 + 9 * instance;
        assert_eq!(
            opened_by(&pod),
            format!("nvidia-cap{first} nvidia-cap{} nvidia-uvm nvidia0 nvidiactl", first + 1)
        );
        seen.push(instance);
    }
    seen.sort_unstable();
    assert_eq!(seen, [2, 2, 7, 7, 8, 8, 9, 9]);
    if !can_run_in_dra("the claim") {
        return;
    }

    sh("kubectl delete pods --all");
    chart::upgrade("--set advertise=dra");
    wait_for_output(SLICES, 5);
    apply("dra-mig", "");
    wait_for_pods(1, 0);
    assert_eq!(gpus_of("mig"), "0000-ca-00-0-gi2-ci0");
    assert_eq!(opened_by("mig"), "nvidia-cap21 nvidia-cap22 nvidia-uvm nvidia0 nvidiactl");
    chart::wait_for_clean_doctor();
}

/// Neither the spec nor the files that it names are among the mounts of the agent's pod.
fn libraries() {
    nvidia_host(&[&Card::t4("0000:00:04.0", 0)]);
    build_nvml("/run/opengl-driver/lib/libnvidia-ml.so.1");
    sh(&format!("mkdir /run/rig/lib; echo cuda | tee {LIBRARY} /run/rig/lib/libcuda.so.535.1.2"));
    chart::install("--set shares=4,advertise=builtin,nodeLabels=true");
    allocatable("gpushare.io/nvidia", 4);
    let write_spec = |files: &[&str]| {
        let mount = |file: &&str| json!({"hostPath": file, "containerPath": file, "options": ["bind", "ro"]});
        let devices = json!([{"name": "all", "containerEdits": {"env": ["A=b"]}}]);
        let edits = json!({"mounts": Vec::from_iter(files.iter().map(mount))});
        let spec = json!({"cdiVersion": "0.5.0", "kind": "nvidia.com/gpu", "devices": devices, "containerEdits": edits});
        std::fs::write("/etc/cdi/nvidia.yaml", spec.to_string()).unwrap();
    };
    let doctor_says = |code: &str, words: &str| {
        let finding = format!(
            r#"any(.findings[]; .code == "{code}" and (.message + .fix | test("{words}")))"#
        );
        wait_for_output(
            &agent_query("doctor", &format!(r#"{finding} and .checks[7].verdict != "ok""#)),
            true,
        );
    };
    let starts_with_library = |pod: &str| {
        wait_for_output(&format!("grep -c {LIBRARY} /run/cdi/gpushare.json"), 1);
        create([Spec::asking_for("gpushare.io/nvidia", 1).pod(pod)]);
        assert_eq!(
            exec(pod, &format!("cat {LIBRARY}; echo $NVIDIA_VISIBLE_DEVICES")),
            "cuda\nvoid"
        );
    };

    doctor_says("libraries-missing", "no usable CDI spec.*nvidia-ctk cdi generate");
    write_spec(&["/run/rig/lib/libcuda.so.535.1.2"]);
    doctor_says("toolkit-spec-unusable", "for driver 535.1.2.*nvidia-ctk cdi generate");
    write_spec(&[LIBRARY, "/run/nvidia-persistenced/socket"]);
    doctor_says("toolkit-spec-unusable", "persistenced/socket.*nvidia-ctk cdi generate");
    starts_with_library("without-the-socket");

    write_spec(&[LIBRARY]);
    sh("restart-containerd false");
    doctor_says("cdi-off", "enable_cdi = true");
    sh("restart-containerd true");
    chart::wait_for_clean_doctor();
    starts_with_library("mended");
}

fn read_only_etc() {
    mount_fake_host(&[&Card::radeon("0000:0b:00.0", 0)]);
    sh("umount /etc/cdi; rmdir /etc/cdi
        for directory in /etc/kubernetes /etc; do mount -o remount,bind,ro $directory; done");
    chart::install("--set shares=4,advertise=builtin,nodeLabels=true,readOnlyEtc=true");
    allocatable("gpushare.io/amd", 4);
    chart::wait_for_clean_doctor();
    chart::uninstall();
}

fn health() {
    let radeon = Card::radeon("0000:0b:00.0", 0);
    let host = dra::install(std::slice::from_ref(&radeon), 1);
    // Kubelet 1.34 reports only on a claim that the pod calls by the claim's own name.
    let request = json!({"name": "gpu", "exactly": {"deviceClassName": "gpushare.io"}});
    create([json!({
        "apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaim", "metadata": {"name": "gpu"},
        "spec": {"devices": {"requests": [request]}},
    })]);
    apply("dra-sidecar", "s/resourceClaimTemplateName: sidecar/resourceClaimName: gpu/");
    let health = "kubectl get pod sidecar -o json | jq -r '.status.containerStatuses[0].allocatedResourcesStatus[0].resources[0].health'";
    wait_for_output(health, "Healthy");
    radeon.unplug(host);
    wait_for_output(health, "Unhealthy");
    radeon.arrive(host);
    wait_for_output(health, "Healthy");
}
