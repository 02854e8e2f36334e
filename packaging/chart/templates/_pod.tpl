{{/* Each directory of the host's that the agent needs. It finds them under /host. */}}
{{- define "gpushare.folders" -}}
{{- $hadGke := contains `"gke-config"` (include "gpushare.runningPod" .) -}}
{{- $hadLimits := contains `"cgroups"` (include "gpushare.runningPod" .) -}}
{{- with .Values -}}
- {name: sys, path: /sys, readOnly: true, why: to find the GPUs}
- {name: proc, path: /proc, readOnly: true, why: "for NVIDIA's driver files, the node's processes, and reading the host through /proc/1/root"}
- {name: usr, path: /usr, readOnly: true, why: for NVML and pci.ids}
- {name: container-names, path: /var/log/containers, readOnly: true, create: true, why: for the names of these symlinks; the logs that they lead to are not mounted}
- {name: dev, path: /dev, why: "for the symlinks, the open device nodes and the kernel's log"}
- {name: run, path: /run/gpushare, create: true, why: for the lock and this boot's memory}
- {name: cdi, path: /run/cdi, create: true, why: for the CDI specs}
- {name: state, path: /var/lib/gpushare, create: true, why: for the ledger and the stock plugins' inputs}
{{- if not .readOnlyEtc }}
- {name: features, path: /etc/kubernetes/node-feature-discovery/features.d, create: true, why: for the labels file}
{{- end }}
- {name: device-plugins, path: /var/lib/kubelet/device-plugins, why: for the plugins' sockets}
- {name: pod-resources, path: {{ printf "%s/pod-resources" .kubeletRoot | clean | quote }}, readOnly: true, why: to ask who holds a share}
- {name: plugins-registry, path: {{ printf "%s/plugins_registry" .kubeletRoot | clean | quote }}, why: "for the DRA driver's socket, without which no pod with a claim can end"}
{{- /* Once mounted, they stay: the limits have to be taken away in the end. */}}
{{- if or (ne (.enforce | default "off") "off") (regexMatch `(?mi)^[^#\n]*\benforce\s*=\s*.(warn|limit|kill)` .config) $hadLimits }}
- {name: cgroups, path: /sys/fs/cgroup, why: to limit a container's GPU memory}
- {name: nri, path: /run/nri, create: true, why: to set that limit before the container starts}
{{- end }}
{{- if .nvidiaDriverContainer }}
- {name: nvidia-driver, path: /run/nvidia, readOnly: true, create: true, follow: true, why: for a driver container's nodes and NVML}
{{- end }}
{{- /* Once mounted, it stays: gpu_config.json has to be restored in the end. */}}
{{- if or .gke $hadGke }}
- {name: gke-driver, path: /home/kubernetes/bin, readOnly: true, follow: true, why: for GKE's NVML}
- {name: gke-config, path: /etc/nvidia, create: true, why: for gpu_config.json}
{{- end }}
{{- end }}
{{- end }}

{{/* It takes the chart's context. */}}
{{- define "gpushare.image" -}}
{{- $tag := .Values.image.tag | default .Chart.AppVersion -}}
{{- with .Values -}}
image: {{ print .image.repository (empty .image.digest | ternary (print ":" $tag) (print "@" .image.digest)) | quote }}
imagePullPolicy: {{ .image.pullPolicy }}
resources: {{- toYaml .resources | nindent 2 }}
{{- end }}
{{- end }}

{{- define "gpushare.powerless" -}}
securityContext:
  runAsNonRoot: true
  runAsUser: 65534
  readOnlyRootFilesystem: true
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]}
  seccompProfile: {type: RuntimeDefault}
{{- end }}

{{/* A container that works on the host. */}}
{{- define "gpushare.container" -}}
{{- with .Values -}}
{{ include "gpushare.image" $ }}
env:
  - {name: GPUSHARE_ROOT, value: /host}
  - {name: GPUSHARE_NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
  # A heap for each thread would keep 2 MiB more on a large node.
  - {name: MALLOC_ARENA_MAX, value: "1"}
  {{- with .env }}{{ toYaml . | nindent 2 }}{{ end }}
securityContext:
  readOnlyRootFilesystem: true
  {{- if .privileged }}
  # The kernel hides AMD GPUs from a container that may not open them, and NVML opens NVIDIA's.
  privileged: true
  {{- else }}
  allowPrivilegeEscalation: false
  capabilities:
    drop: [ALL]
    # To keep a file's owner, to make device nodes, and to inspect and signal processes.
    add: [CHOWN, DAC_OVERRIDE, FOWNER, MKNOD, SYS_PTRACE, KILL]
  {{- if semverCompare ">=1.30.0-0" $.Capabilities.KubeVersion.Version }}
  # The runtime's default profile lets no process of another container be inspected or signalled.
  appArmorProfile: {type: Unconfined}
  {{- end }}
  {{- end }}
{{- end }}
volumeMounts:
  - {name: config, mountPath: /host/etc/gpushare, readOnly: true}
  {{- range include "gpushare.folders" . | fromYamlArray }}
  - {name: {{ .name }}, mountPath: {{ print "/host" .path | quote }}
    {{- if .readOnly }}, readOnly: true{{ end }}
    {{- if .follow }}, mountPropagation: HostToContainer{{ end }}}
  {{- end }}
  {{- with .Values.extraVolumeMounts }}{{ toYaml . | nindent 2 }}{{ end }}
{{- end }}

{{/* It takes the chart's context as "root", and the names of a pod's "containers" on the host. */}}
{{- define "gpushare.annotations" -}}
{{- $annotations := deepCopy (.annotations | default dict) -}}
{{- if and (not .root.Values.privileged) (semverCompare "<1.30.0-0" .root.Capabilities.KubeVersion.Version) -}}
{{- range .containers -}}
{{- $_ := set $annotations (print "container.apparmor.security.beta.kubernetes.io/" .) "unconfined" -}}
{{- end -}}
{{- end -}}
{{- with $annotations -}}
annotations: {{- toYaml . | nindent 2 }}
{{- end -}}
{{- end }}

{{- define "gpushare.account" -}}
serviceAccountName: {{ .name }}
{{- with .root.Values.imagePullSecrets }}
imagePullSecrets: {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{- define "gpushare.configVolume" -}}
- name: config
  configMap:
    name: {{ .name }}
    items: [{key: config.toml, path: config.toml}, {key: extra.toml, path: config.d/extra.toml}]
{{- end }}

{{/* A pod on every GPU node, but for its containers. */}}
{{- define "gpushare.nodePod" -}}
{{- $values := .root.Values -}}
{{ include "gpushare.account" . }}
priorityClassName: {{ $values.priorityClassName | quote }}
{{ include "gpushare.placement" . }}
# To restart a stock plugin when its input has changed, and to trace the GPUs' processes.
hostPID: true
volumes:
  {{- include "gpushare.configVolume" . | nindent 2 }}
  {{- range include "gpushare.folders" .root | fromYamlArray }}
  - name: {{ .name }} # {{ .why }}
    hostPath: {path: {{ .path | quote }}, type: {{ if .create }}DirectoryOrCreate{{ else }}Directory{{ end }}}
  {{- end }}
  {{- with $values.extraVolumes }}{{ toYaml . | nindent 2 }}{{ end }}
{{- end }}
