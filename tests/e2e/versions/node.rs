//! A GKE node with a GPU in each mode, and what must hold while its agent is replaced.

use std::collections::BTreeMap;
use std::fs;

use super::installers::Installer;
use super::stored::Snapshot;
use crate::agent::allocatable;
use crate::chart::{LINK_STAMPS, OUR_LABELS, wake_agent};
use crate::fake_host::{install_gke_driver, mount_fake_host};
use crate::hosts::Card;
use crate::kubernetes::can_run_in_dra;
use crate::pods::{exec, fingerprint, kill_containers, wait_for_pods};
use crate::shell::{sh, throughout, wait_for_output};
use crate::workload::{IDLE, Request, Spec, claim_template, create};

/// As many as a rollback has pods in each mode, so that a share which is lost leaves one Pending.
const SHARES: usize = 3;
const LEDGER: &str = "/var/lib/gpushare/state.json";
const CLAIMS: &str = "/var/lib/gpushare/claims.json";
const BOOT_STATE: &str = "/run/gpushare/memory.json";
const GKE_FILE: &str = "/etc/nvidia/gpu_config.json";
/// No JSON writer would lay it out like this, so only the ledger can bring it back.
const GKE_ORIGINAL: &str =
    "{ \"GPUPartitionSize\" :\t\"\",\r\n   \"HealthCriticalXid\":[48 , 79] }";
const HOLDERS: &str = "[.gpus[].holders[] | .share] | sort";
const GPUS: &str = "[.gpus[] | [.id, .advertise, .shares, .advertised, .healthy]]";
const ERRORS: &str = r#"[.findings[] | select(.level == "error").code]"#;
/// The parts of the boot state that each release works out for itself, from the host and its configuration.
const FOUND_ANEW: [&str; 4] = ["/settings/", "/findings", "/fingerprint", "/nvml/needs_recovery"];

pub struct Node<I> {
    installer: I,
    /// What a pod asks for, by mode.
    specs: Vec<(String, Spec)>,
    has_claims: bool,
    /// Whether today's release is installed, and not the previous one.
    is_todays: bool,
    /// What each pod found in its container at first.
    devices: BTreeMap<String, String>,
}

impl<I: Installer> Node<I> {
    /// A T4 is in `nvidia_mode`, and Radeons are in `builtin` and `dra`.
    pub fn on_previous_release(nvidia_mode: &str) -> Self {
        let [vanishing, builtin, dra] =
            [1, 2, 3].map(|number| Card::radeon(&format!("0000:1{number}:00.0"), number));
        let has_claims = can_run_in_dra("the claims");
        let host = mount_fake_host(&[&Card::t4("0000:00:04.0", 0), &builtin]);
        host.make_node("/dev/nvidia-uvm", 0);
        install_gke_driver();
        fs::write(GKE_FILE, GKE_ORIGINAL).unwrap();

        let mut config = format!(
            "shares = {SHARES}\n[[gpu]]\nmatch.vendor = 'nvidia'\nadvertise = '{nvidia_mode}'\n"
        );
        let rule = |card: &Card, mode| {
            format!("[[gpu]]\nmatch.pci = '{}'\nadvertise = '{mode}'\n", card.pci)
        };
        config += &(rule(&vanishing, "builtin") + &rule(&builtin, "builtin"));
        let mut specs = vec![
            (nvidia_mode.into(), Spec::asking_for("nvidia.com/gpu", 1)),
            ("builtin".into(), Spec::asking_for("gpushare.io/amd", 1)),
        ];
        if has_claims {
            dra.arrive(host);
            config += &rule(&dra, "dra");
            let [_, template] = claim_template();
            create([template]);
            specs.push(("dra".into(), Spec::new(Request::Claim, IDLE)));
        }
        let installer = I::install_previous(&config);
        allocatable("nvidia.com/gpu", SHARES);
        allocatable("gpushare.io/amd", SHARES);
        assert_eq!(fs::read_to_string(GKE_FILE).unwrap() != GKE_ORIGINAL, nvidia_mode == "stock");

        // From now on, only the boot state knows of this GPU, and of its CDI index.
        vanishing.arrive(host);
        wake_agent();
        allocatable("gpushare.io/amd", 2 * SHARES);
        vanishing.unplug(host);
        wake_agent();
        allocatable("gpushare.io/amd", SHARES);
        wait_for_release(false);
        Self { installer, specs, has_claims, is_todays: false, devices: BTreeMap::new() }
    }

    /// Starts a pod in each mode. Each must get a share that no other has.
    pub fn add_pods(&mut self, stage: &str) {
        let stored = self.stored_files();
        let name = |mode| format!("{stage}-{mode}");
        create(self.specs.iter().map(|(mode, spec)| spec.pod(&name(mode))));
        let count = self.devices.len() + self.specs.len();
        wait_for_pods(count, 0);
        let pods = self.specs.iter().map(|(mode, _)| name(mode));
        self.devices.extend(pods.map(|pod| (pod.clone(), devices_of(&pod))));
        wait_for_output(
            &self.installer.status_query(&format!("{HOLDERS} | unique | length")),
            count,
        );
        // The previous release does not know a claim's `pods`, and drops them when it writes.
        let unknown: &[_] = if self.is_todays { &[] } else { &["/pods"] };
        stored.iter().for_each(|file| file.assert_kept_but_for(unknown));
    }

    /// The record of claims is there from the first pods on.
    fn stored_files(&self) -> Vec<Snapshot> {
        let claims = (self.has_claims && !self.devices.is_empty()).then_some(CLAIMS);
        [LEDGER].into_iter().chain(claims).map(Snapshot::of).collect()
    }

    pub fn upgrade(&mut self) {
        let boot_state = Snapshot::of(BOOT_STATE);
        self.replace_agent(I::upgrade);
        boot_state.assert_kept_but_for(&FOUND_ANEW);
    }

    pub fn roll_back(&mut self) {
        self.replace_agent(I::roll_back);
    }

    fn replace_agent(&mut self, replace: fn(&I)) {
        let stored = self.stored_files();
        let scripts = [
            self.installer.status_query(HOLDERS),
            self.installer.status_query(GPUS),
            format!("cat {GKE_FILE}"),
            LINK_STAMPS.into(),
            OUR_LABELS.into(),
        ];
        let (outputs, pods) = (scripts.each_ref().map(|script| sh(script)), fingerprint());

        replace(&self.installer);
        self.is_todays = !self.is_todays;
        wait_for_release(self.is_todays);
        scripts.iter().zip(outputs).for_each(|(script, output)| wait_for_output(script, output));
        wait_for_output(&self.installer.status_query(ERRORS), "[]");
        throughout(3, || assert_eq!(fingerprint(), pods));
        self.assert_pods_have_their_devices();
        stored.iter().for_each(|file| file.assert_kept_but_for(&[]));
    }

    /// The kubelet starts each anew with the paths and CDI names that it has kept from any release.
    pub fn restart_containers(&self) {
        kill_containers();
        let restarts = "[.items[].status.containerStatuses[] | select(.ready).restartCount] | add";
        wait_for_output(&format!("kubectl get pods -o json | jq '{restarts}'"), self.devices.len());
        self.assert_pods_have_their_devices();
    }

    #[track_caller]
    fn assert_pods_have_their_devices(&self) {
        self.devices
            .iter()
            .for_each(|(pod, devices)| assert_eq!(&devices_of(pod), devices, "{pod}"));
    }

    pub fn empty_and_uninstall(self) {
        // A pod ends only once its claim is unprepared.
        sh("kubectl delete pods --all --timeout 2m");
        if self.has_claims {
            assert_eq!(sh(&format!("jq -c .claims {CLAIMS}")), "{}");
        }
        self.installer.uninstall();
        assert_eq!(fs::read_to_string(GKE_FILE).unwrap(), GKE_ORIGINAL);
        assert_eq!([sh("ls -A /etc/nvidia"), sh(OUR_LABELS)], ["gpu_config.json", "{}"]);
    }
}

/// Opens the pod's GPU nodes. Returns their names and numbers, and the GPU that the pod is told of.
fn devices_of(pod: &str) -> String {
    let nodes = r#"$(find /dev -type c | grep -E "dri|kfd|gpu" | sort)"#;
    let devices = exec(
        pod,
        &format!(
            r#"for node in {nodes}; do : <>$node; stat -c "%n %t:%T" $node; done; echo $GPUSHARE_GPU_IDS"#
        ),
    );
    assert!(devices.contains("/dev/"), "{pod} has no GPU");
    devices
}

/// Both releases may have the same version number, but only today's has the command `top`.
#[track_caller]
fn wait_for_release(is_todays: bool) {
    let help = "/proc/$(pgrep -ox gpushare-agent)/exe --help";
    wait_for_output(
        &format!("{help} | awk '$1 == \"top\" {{ n++ }} END {{ print n + 0 }}'"),
        u8::from(is_todays),
    );
}
