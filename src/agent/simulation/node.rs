//! The simulated node, and what each step does to it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use super::hosts::{self, Card};
use super::kubelet::{Admission, Kubelet, Listed, Pod};
use super::{PICKS, Step, rules, stock_plugin};
use crate::agent::decide::decide;
use crate::agent::lock::Lock;
use crate::agent::lock_holder::Agent;
use crate::agent::observe::{observe, scan};
use crate::agent::plan::plan;
use crate::agent::plugin_reload::Signalling;
use crate::agent::state::State;
use crate::config::Sources;
use crate::device_plugin::{Allocator, ContainerRequest};
use crate::dra::{Claim, ClaimedGpu};
use crate::host::{Host, TEMP_NAME};
use crate::kubelet::PendingObservation;
use crate::model::{
    Advertise, DOMAIN, DeviceName, FaultEvent, FaultKind, GpuId, KubeletObservation, KubeletReply,
    Runtime, Subject,
};

pub const BUILTIN: &str = "gpushare.io/nvidia";
const ADDRESSES: [&str; 2] = ["0000:15:00.0", "0000:24:00.0"];

#[derive(Debug, Clone, Copy)]
pub struct Config {
    pub mode: Advertise,
    pub count: u32,
    pub ignored: Option<usize>,
}

impl Config {
    pub fn count_of(&self, gpu: usize) -> usize {
        if self.ignored == Some(gpu) { 0 } else { self.count as usize }
    }

    fn text(&self) -> String {
        let rule = |gpu: usize| format!("[[gpu]]\nmatch.pci = '{}'\nignore = true", ADDRESSES[gpu]);
        let rule = self.ignored.map(rule).unwrap_or_default();
        format!("advertise = '{}'\nshares = {}\n{rule}", self.mode, self.count)
    }
}

pub struct Node {
    pub files: hosts::Host,
    host: Host,
    cards: [Card; 2],
    is_gke: bool,
    /// Milliseconds since boot.
    clock: Arc<AtomicU64>,
    written: Config,
    /// The config that the last reconcile used. It is `None` from a reboot until a reconcile.
    pub in_force: Option<Config>,
    pub faulty: BTreeSet<usize>,
    pub agent: Option<Agent>,
    delayed: Option<DelayedResponse>,
    pub kubelet: Kubelet,
    /// The scheduler's view of the slices: each GPU's capacity.
    slices: BTreeMap<usize, usize>,
    arrivals: usize,
}

/// A response of the kubelet that no reconcile has used yet.
struct DelayedResponse {
    began: Duration,
    observing: PendingObservation,
    reply: KubeletReply,
}

pub fn gpu_id(gpu: usize) -> GpuId {
    ADDRESSES[gpu].replace([':', '.'], "-").parse().unwrap()
}

impl Node {
    pub fn new(mode: Advertise, is_gke: bool) -> Self {
        let cards = [0, 1].map(|gpu| Card::t4(ADDRESSES[gpu], gpu as u32));
        let files = hosts::Host::with_all(&cards);
        let files = if is_gke { files.on_gke() } else { files };
        let mut node = Self {
            host: Host::new(files.root()).unwrap(),
            files,
            cards,
            is_gke,
            clock: Arc::default(),
            written: Config { mode, count: 3, ignored: None },
            in_force: None,
            faulty: BTreeSet::new(),
            agent: None,
            delayed: None,
            kubelet: Kubelet::default(),
            slices: BTreeMap::new(),
            arrivals: 0,
        };
        node.take_all(&[Step::StartAgent, Step::StartKubelet, Step::SyncPods, Step::Deliver]);
        node
    }

    /// Every pod ends and every failure clears, except the GPUs' faults.
    pub fn settle(&mut self) {
        use Step::*;
        self.take_all(&[FillRun(false), StartAgent, Admit, Admit]);
        if !self.kubelet.is_up {
            self.take(StartKubelet);
        }
        self.take(SyncPods);
        while !self.kubelet.pods.is_empty() || !self.kubelet.unprepared.is_empty() {
            self.kubelet.end(&self.files, 0);
        }
        for _ in 0..5 {
            self.take_all(&[Start, Reconcile, Deliver, Minutes]);
        }
    }

    fn take_all(&mut self, steps: &[Step]) {
        steps.iter().for_each(|step| self.take(*step));
    }

    pub fn take(&mut self, step: Step) {
        self.wait(Duration::from_millis(10));
        match step {
            Step::Count(count) => self.configure(Config { count, ..self.written }),
            Step::Ignore(ignored) => self.configure(Config { ignored, ..self.written }),
            Step::Mode(mode) => self.configure(Config { mode, ..self.written }),
            Step::Query if self.agent.is_some() && self.delayed.is_none() => self.query(),
            Step::Reconcile => self.reconcile(),
            Step::ReconcileUnanswered if self.kubelet.is_up => {
                let late = KubeletReply::Late { root: KubeletReply::Absent.root().into() };
                let observation = PendingObservation::begin(&self.host).finish(&self.host, late);
                self.reconcile_with(KubeletObservation { began: self.now(), ..observation });
            }
            Step::Deliver => self.deliver(),
            Step::Arrive { pick, is_init_only } if self.kubelet.can_admit() => {
                self.arrive(pick, is_init_only);
            }
            Step::Admit => self.admit(),
            Step::Run { pick, is_init_only } => {
                let arrival = Step::Arrive { pick, is_init_only };
                self.take_all(&[arrival, Step::Admit, Step::Admit, Step::Start]);
            }
            Step::Start if self.kubelet.has_synced_pods => self.start_pods(),
            Step::End(pick) if self.kubelet.has_synced_pods => {
                if let count @ 1.. = self.kubelet.pods.len() + self.kubelet.unprepared.len() {
                    self.kubelet.end(&self.files, pick % count);
                }
            }
            Step::Fault(gpu) => {
                self.faulty.insert(gpu);
                self.reconcile();
            }
            // A directory in place of the temporary file fails each write, as a full disk does.
            Step::FillRun(true) => self.files.directory(&format!("/run/gpushare/{TEMP_NAME}/full")),
            Step::FillRun(false) => self.files.remove(&format!("/run/gpushare/{TEMP_NAME}")),
            Step::Seconds(seconds) => self.wait(Duration::from_secs(seconds)),
            Step::Minutes => {
                // A kubelet that is up does not take that long over a pod.
                self.take_all(&[Step::Admit, Step::Admit, Step::Start]);
                self.wait(Duration::from_secs(300));
            }
            Step::KillAgent => (self.agent, self.delayed) = (None, None),
            Step::StartAgent if self.agent.is_none() => self.start_agent(),
            Step::StopKubelet => self.kubelet.stop(),
            Step::StartKubelet => self.kubelet.start(&self.files),
            Step::SyncPods => self.kubelet.has_synced_pods = self.kubelet.is_up,
            Step::Reboot => self.reboot(),
            _ => {}
        }
    }

    fn now(&self) -> Duration {
        Duration::from_millis(self.clock.load(Ordering::Relaxed))
    }

    fn wait(&self, time: Duration) {
        self.clock.fetch_add(time.as_millis() as u64, Ordering::Relaxed);
    }

    fn configure(&mut self, config: Config) {
        self.written = config;
        self.reconcile();
    }

    fn start_agent(&mut self) {
        let clock = Arc::clone(&self.clock);
        let clock = Arc::new(move || Duration::from_millis(clock.load(Ordering::Relaxed)));
        let lock = Lock::take(&self.host).ok().unwrap();
        self.agent = Some(Agent::new(&self.host, State::load_with(&self.host, clock), lock));
        self.reconcile();
    }

    /// The pods are still bound to the node, and the kubelet will start them again.
    fn reboot(&mut self) {
        self.take_all(&[Step::KillAgent, Step::StopKubelet]);
        self.files.reboot();
        self.cards.iter().for_each(|card| card.arrive(&self.files));
        (self.in_force, self.faulty) = (None, BTreeSet::new());
        self.clock.store(0, Ordering::Relaxed);
    }

    fn query(&mut self) {
        let (began, observing) = (self.now(), PendingObservation::begin(&self.host));
        self.delayed = Some(DelayedResponse { began, observing, reply: self.kubelet.reply() });
    }

    fn reconcile(&mut self) {
        if self.delayed.is_none() {
            self.query();
        }
        let DelayedResponse { began, observing, reply } = self.delayed.take().unwrap();
        self.reconcile_with(KubeletObservation { began, ..observing.finish(&self.host, reply) });
    }

    fn reconcile_with(&mut self, observation: KubeletObservation) {
        let Some(agent) = &mut self.agent else { return };
        self.files.write("/etc/gpushare/config.toml", self.written.text());
        let settings = Sources::default().load(&self.host).unwrap();
        let fault = |gpu: &usize| FaultEvent {
            subject: Subject::Device(gpu_id(*gpu).pci),
            event: FaultKind::Fault("Xid 79".into()),
            record: None,
        };
        let scan = scan(
            &self.host,
            &agent.state,
            &settings,
            &Vec::from_iter(self.faulty.iter().map(fault)),
        );
        let observation = observe(
            &self.host,
            &agent.state,
            scan.unwrap(),
            observation,
            Default::default(),
            &mut Default::default(),
        );
        let desired = decide(&agent.state, &settings, &observation, None).unwrap();
        let plan = plan(&observation, &desired);
        agent.apply(observation, desired, plan, Signalling::Off);
        self.in_force = Some(self.written);
    }

    pub fn stock_devices(&self) -> BTreeMap<String, usize> {
        stock_plugin::devices(&self.files, &self.cards, self.is_gke)
    }

    /// The devices that the agent would send the kubelet now.
    pub fn listed(&self) -> BTreeMap<DeviceName, Listed> {
        let lists = self.agent.as_ref().map(|agent| agent.state.lists()).unwrap_or_default();
        let mut listed = BTreeMap::new();
        for (name, resource) in &lists.resources {
            for (id, device) in &resource.devices {
                let gpu = (0..2).find(|gpu| device.share.unwrap().gpu == gpu_id(*gpu)).unwrap();
                let name = DeviceName { resource: name.clone(), id: id.clone() };
                listed
                    .insert(name, Listed { gpu, is_healthy: lists.is_healthy(resource, *device) });
            }
        }
        listed
    }

    /// The capacity that the agent would publish for a GPU now.
    pub fn published(&self, gpu: usize) -> usize {
        let shared_gpus = self.agent.iter().flat_map(|agent| &agent.snapshot.shares.shared_gpus);
        let mut own = shared_gpus.filter(|shared| shared.advertise == Advertise::Dra);
        let shared =
            own.find(|shared| shared.gpu.id == gpu_id(gpu) && shared.unhealthy_reason().is_none());
        shared.map_or(0, |shared| shared.available() as usize)
    }

    fn deliver(&mut self) {
        if self.agent.is_some() {
            self.slices = (0..2).map(|gpu| (gpu, self.published(gpu))).collect();
            if self.kubelet.is_up {
                self.kubelet.devices = self.listed();
            }
        }
    }

    fn arrive(&mut self, pick: usize, is_init_only: bool) {
        let Some(Config { mode, .. }) = self.in_force else { return };
        self.arrivals += 1;
        let name = format!("job-{}", self.arrivals);
        let device = |resource: &str, id| DeviceName { resource: resource.into(), id };
        let mut free: Vec<_> = match mode {
            Advertise::Stock | Advertise::Links => {
                let all = self.stock_devices().into_iter();
                all.map(|(id, gpu)| (device(stock_plugin::RESOURCE, id), gpu)).collect()
            }
            Advertise::Builtin => {
                let healthy = self.kubelet.devices.iter().filter(|(_, listed)| listed.is_healthy);
                healthy.map(|(device, listed)| (device.clone(), listed.gpu)).collect()
            }
            // Under load the scheduler gives out more than a GPU's capacity.
            Advertise::Dra => {
                let gpus = self.slices.iter().filter(|(_, capacity)| **capacity > 0);
                gpus.map(|(gpu, _)| (device(DOMAIN, format!("{name}/{}", gpu_id(*gpu))), *gpu))
                    .collect()
            }
        };
        free.retain(|(device, _)| !self.kubelet.is_held(device));
        if mode == Advertise::Builtin {
            let ids: Vec<_> = free.iter().map(|(device, _)| device.id.clone()).collect();
            let Some(agent) = self.agent.as_ref().filter(|_| !ids.is_empty()) else { return };
            let request =
                ContainerRequest { resource: BUILTIN, available: &ids, required: &[], count: 1 };
            let Ok(preferred) = agent.state.prefer(request) else { return };
            // The topology manager can overrule a preference.
            if pick < PICKS * 3 / 4 {
                free.retain(|(device, _)| preferred.contains(&device.id));
            }
        }
        if free.is_empty() {
            return;
        }
        let (device, gpu) = free.swap_remove(pick % free.len());
        let pod = Pod { name, gpu, device, is_init_only, nodes: Vec::new() };
        match mode {
            Advertise::Stock | Advertise::Links => self.kubelet.record(&self.files, pod),
            Advertise::Builtin => self.kubelet.admission = Some(Admission::Picked(pod)),
            Advertise::Dra => self.kubelet.unprepared.push(pod),
        }
    }

    fn admit(&mut self) {
        match (self.kubelet.admission.take(), &self.agent) {
            (Some(Admission::Picked(pod)), Some(agent)) => {
                let ids = [pod.device.id.clone()];
                if let Ok(edits) =
                    agent.state.allocate(&pod.device.resource, &ids, Runtime::default())
                {
                    rules::check_room(self, &pod);
                    let pod = Pod { nodes: edits.nodes.into_values().collect(), ..pod };
                    self.kubelet.admission = Some(Admission::Answered(pod));
                }
            }
            (Some(Admission::Answered(pod)), _) => self.kubelet.record(&self.files, pod),
            (Some(Admission::Picked(_)), None) | (None, _) => {}
        }
    }

    fn start_pods(&mut self) {
        self.kubelet.make_cgroups(&self.files);
        let Some(state) = self.agent.as_ref().map(|agent| agent.state.clone()) else { return };
        for uid in std::mem::take(&mut self.kubelet.ended_claims) {
            state.unprepare(&uid);
            self.reconcile();
        }
        for pod in std::mem::take(&mut self.kubelet.unprepared) {
            let prepared = state.prepare(&pod.name, Ok(claim(&pod)));
            let is_prepared = prepared.is_ok_and(|claim| {
                rules::check_room(self, &pod);
                self.reconcile();
                self.agent.as_ref().unwrap().check_prepared(&pod.name, &claim).is_ok()
            });
            match is_prepared {
                true => self.kubelet.record(&self.files, pod),
                false => self.kubelet.unprepared.push(pod),
            }
        }
    }
}

fn claim(pod: &Pod) -> Claim {
    let claimed = ClaimedGpu {
        mig_profile: None,
        request: "gpu".into(),
        pool: "node".into(),
        gpu: gpu_id(pod.gpu),
        shares: vec![0],
        memory_bytes: None,
        allocation: None,
    };
    let (name, pods) = (pod.name.clone(), [(pod.name.clone(), pod.name.clone())].into());
    Claim { namespace: "team".into(), name, devices: vec![claimed], pods }
}
