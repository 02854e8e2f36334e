//! What the agent hands to each container runtime, and what it says of one that has CDI off.

use std::os::unix::net::UnixListener;

use crate::hosts::Host;
use crate::peers::runtime::Runtime;
use crate::support::{Daemon, Nvml, OWN_AMD, OWN_NVIDIA, RADEON, eventually, radeon, t4};

const FIX: [&str; 2] = ["`enable_cdi = true`", "restart containerd"];

#[test]
fn cri_o_gets_devices_by_cdi_alone() {
    let host = Host::with(&[&radeon()]);
    let _runtime = Runtime::cri_o(&host);
    let (manager, _agent) = host.serve("", OWN_AMD, 4);
    let response = manager.admit(OWN_AMD, 1).unwrap();
    let name = format!("gpushare.io/gpu={RADEON}");
    assert_eq!((response.devices, &response.cdi_devices[0].name), (vec![], &name));
    assert_eq!(response.annotations, [(format!("cdi.k8s.io/gpushare_{RADEON}-s0"), name)].into());
}

#[test]
fn without_cdi_a_container_gets_nodes_and_nvidias_runtime_brings_the_libraries() {
    let host = Host::with(&[&t4()]).with_toolkit();
    let _runtime = Runtime::containerd(&host, false);
    let (manager, _agent) = host.serve("", OWN_NVIDIA, 4);
    let response = manager.admit(OWN_NVIDIA, 1).unwrap();
    assert_eq!((response.devices.len(), response.cdi_devices), (3, vec![]));
    assert_eq!(response.envs["NVIDIA_VISIBLE_DEVICES"], t4().uuid());
    host.ok("doctor").finds("cdi-off", &FIX);
    host.write("/usr/bin/nvidia-container-runtime", "x");
    assert_eq!(host.ok("doctor").finding("cdi-off"), None);
}

/// The kubelet replays a response for the pod's life, so it must fit the runtime of that moment.
#[test]
fn the_first_pod_after_a_runtimes_restart_gets_what_fits_its_new_configuration() {
    for has_cdi in [true, false] {
        let host = Host::with(&[&t4()]).with_toolkit();
        let runtime = Runtime::containerd(&host, !has_cdi);
        let (manager, _agent) = host.serve("", OWN_NVIDIA, 4);
        let gets_cdi = || !manager.admit(OWN_NVIDIA, 1).unwrap().cdi_devices.is_empty();
        assert_eq!(gets_cdi(), !has_cdi);
        drop(runtime);
        let runtime = Runtime::starting_containerd(&host, has_cdi, 2);
        eventually("the agent has asked too early", || runtime.is_ready());
        assert_eq!(gets_cdi(), has_cdi);
    }
}

#[test]
fn doctor_goes_by_the_runtimes_answer_then_by_its_file_and_else_does_not_know() {
    let host = Host::with(&[&t4()]).with_toolkit();
    Nvml::install(&host, "/usr/lib", "ok");
    host.ok("--once --advertise builtin");
    let verdict = || host.ok("doctor").column("checks", "verdict")[7].clone();
    assert_eq!(verdict(), "not-checked");
    let off = "version = 2\n[plugins.\"io.containerd.grpc.v1.cri\"]\n  enable_cdi = false\n";
    host.write("/etc/containerd/config.toml", off);
    host.ok("doctor").finds("cdi-off", &FIX);
    let _runtime = Runtime::containerd(&host, true);
    assert_eq!(verdict(), "ok");
}

#[test]
fn dra_offers_nothing_until_the_runtime_has_cdi_on() {
    let host = Host::with(&[&radeon()]);
    let (server, runtime) = (host.set_up_dra(""), Runtime::containerd(&host, false));
    let _agent = Daemon::start(&host, "");
    let run = host.exits(1, "doctor");
    run.finds("cdi-off", &FIX).finds("advertised-differs", &["advertised 0", "CDI off"]);
    drop(runtime);
    let _runtime = Runtime::containerd(&host, true);
    eventually("a slice", || !server.state().slices.is_empty());
}

#[test]
fn a_runtime_that_hangs_costs_no_share() {
    let host = Host::with(&[&radeon()]);
    let _silent = UnixListener::bind(host.place("/run/containerd/containerd.sock")).unwrap();
    let (manager, _agent) = host.serve("", OWN_AMD, 4);
    assert_eq!(manager.admit(OWN_AMD, 1).unwrap().cdi_devices.len(), 1);
}
