# How many containers may use each GPU at once, from 1 to 1000. It must be given.
shares: null

# How the shares reach the scheduler: stock, links, builtin or dra (Kubernetes 1.34). See docs/modes.md.
advertise: stock

# Add the DeviceClasses, rights and mount that a rule in `config` needs for `advertise = "dra"`.
# `advertise: dra` adds them by itself. Keep this on until no pod has a claim any more.
dra: false

# Refuse the claims that crash the scheduler of Kubernetes 1.34 while DRAConsumableCapacity is on:
# those with `count` above 1 or `allocationMode: All`. Set it together with that feature gate.
draGuard: false

# Offer gpushare.io/all-gpus, with which a pod sees every GPU and uses no share.
monitor: false

# Put the labels straight onto the Node, for a cluster without Node Feature Discovery.
nodeLabels: false

# More configuration, as TOML: see docs/configuration.md. It wins over `shares`, `advertise` and
# `monitor`. For `node_labels`, `kubelet_root` and `metrics_listen`, use the values here.
config: ""

# No image is published: build the Dockerfile, and push it to a registry of yours.
image:
  repository: localhost/gpushare-agent
  tag: dev
  pullPolicy: IfNotPresent
imagePullSecrets: []

# Mount what only GKE's nodes have.
gke: false

# Mount /run/nvidia, for a driver that the GPU Operator runs in a container. It needs a host whose
# mounts are shared, as they are under systemd.
nvidiaDriverContainer: true

# The kubelet's --root-dir.
kubeletRoot: /var/lib/kubelet

# The kernel hides AMD GPUs from a container that may not open them, and NVML has to open NVIDIA's.
# Without this the agent gets a few capabilities, which does for Intel, and for NVIDIA by count, but
# cannot read faults from the kernel's log.
privileged: true

# The pod's port for the probes and for /metrics, which names pods and has no authentication.
port: 9465

priorityClassName: system-node-critical
# GPU nodes are tainted in many ways.
tolerations:
  - operator: Exists
nodeSelector:
  kubernetes.io/os: linux
affinity: {}
resources:
  requests: {cpu: 10m, memory: 32Mi}
  # NVML and tens of thousands of links need far more than the idle agent.
  limits: {cpu: "1", memory: 256Mi}
podAnnotations: {}
env: []

# Have `helm uninstall` run `gpushare-agent clean` on every node, once the agents have stopped.
cleanAtUninstall: true
