# How many containers may use each GPU at once, from 1 to 1000. It must be given.
shares: null

# How the shares reach the scheduler: stock, links, builtin or dra (Kubernetes 1.34). See docs/modes.md.
advertise: stock

# What happens to a container past its share of memory: "off", warn, limit or kill. See
# docs/isolation.md. Any but "off" mounts the cgroups writable, and the runtime's NRI socket.
enforce: "off"

# Add the DeviceClasses that a rule in `config` needs for `advertise = "dra"`.
# `advertise: dra` adds them by itself.
dra: false

# A cluster has one set of DeviceClasses. Helm sees by itself when another release has them; with
# `helm template` or Argo CD, turn this off in all releases but one.
deviceClasses: true

# Let pods that ask for a resource such as nvidia.com/gpu run through `dra` as they are. The keys
# are nvidia, amd, intel and any. It needs the feature gate DRAExtendedResource: see docs/dra.md.
extendedResources: {}
#  nvidia: nvidia.com/gpu

# On Kubernetes 1.34 with DRAConsumableCapacity, a request for several GPUs stays Pending, and its
# author gets a warning that says what to write instead. This refuses such a claim.
draGuard: false

# Offer gpushare.io/all-gpus, with which a pod sees every GPU and uses no share.
monitor: false

# Put the labels straight onto the Node, for a cluster without Node Feature Discovery.
nodeLabels: false

# Have each agent watch its Node, for `kubectl gpushare cordon` and `drain`, the start-up taint and
# Events. A `node_selector` in `config` implies it. See docs/fleet.md.
watchNode: false

# More configuration, as TOML: see docs/configuration.md. It wins over `shares`, `advertise`,
# `enforce` and `monitor`. For `node_labels`, `watch_node`, `kubelet_root` and the `metrics_` keys,
# use the values here.
config: ""

# A released chart names its own image. With the chart in the source tree, name one that you have pushed.
image:
  repository: localhost/gpushare-agent
  # Empty for the chart's appVersion, so that the image follows an upgrade of the chart.
  tag: ""
  # Such as sha256:3f9c…. It wins over the tag.
  digest: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# Mount what only GKE's nodes have.
gke: false

# Mount /run/nvidia, for a driver that the GPU Operator runs in a container. It needs a host whose
# mounts are shared, as they are under systemd.
nvidiaDriverContainer: true

# For nodes on which /etc/kubernetes cannot be written. There is no labels file then: set `nodeLabels`.
readOnlyEtc: false

# The kubelet's --root-dir.
kubeletRoot: /var/lib/kubelet

# The kernel hides AMD GPUs from a container that may not open them, and NVML has to open NVIDIA's.
# Without this the agent gets a few capabilities, which does for Intel, and for NVIDIA by count, but
# cannot read faults from the kernel's log.
privileged: true

# The pod's port for the probes and for /metrics. It has no authentication.
port: 9465
metrics:
  # Show the series that name pods to everyone who can reach that port, and not only through
  # `kubectl port-forward`.
  podNames: false
  # A PodMonitor for the Prometheus Operator.
  podMonitor: false
  interval: 30s
  # With the PodMonitor, a NetworkPolicy that admits only Prometheus' namespace to the port.
  networkPolicy: true
  prometheusNamespace: monitoring
  # A PrometheusRule with the alerts of docs/alerts.md. They need the PodMonitor, or a scrape like it.
  alerts: false
  # Where docs/ can be read, for the alerts' links.
  docsUrl: docs
  # The labels by which Prometheus picks those two, such as `release: kube-prometheus-stack`.
  labels: {}
  # A ConfigMap from which Grafana's sidecar loads the dashboard.
  dashboard: false

priorityClassName: system-node-critical
# GPU nodes are tainted in many ways.
tolerations:
  - operator: Exists
nodeSelector:
  kubernetes.io/os: linux
affinity: {}
resources:
  requests: {cpu: 10m, memory: 32Mi}
  # NVML needs far more than the idle agent, and the pod is charged for its symlinks in /dev.
  limits: {cpu: "1", memory: 256Mi}
# Stopping an agent changes no share.
updateStrategy:
  type: RollingUpdate
  rollingUpdate: {maxUnavailable: 10%}
podLabels: {}
podAnnotations: {}
env: []
# The agent finds the host's files under /host.
extraVolumes: []
extraVolumeMounts: []

# Have `helm uninstall` refuse while pods hold shares, and otherwise clean every node. `always` puts
# that hook into the output of `helm template` too: for Argo CD 3.3 or later, never for kubectl.
cleanAtUninstall: true
