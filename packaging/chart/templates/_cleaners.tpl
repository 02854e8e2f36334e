{{/* A hook that takes the agents off nodes: a cleaner on each, and a Job that follows them. Besides
"hook" it takes "steps", a list of each init container's name and arguments; "job", the Job's
arguments; and "nodes", if it is not for all the agents' nodes. */}}
{{- define "gpushare.cleaners" -}}
{{- $root := .root -}}
{{- $agents := include "gpushare.name" $root -}}
{{- $job := merge (dict "name" (print .name "-job")) . -}}
{{ include "gpushare.configMap" . }}
{{ include "gpushare.quota" . }}
{{ include "gpushare.serviceAccount" . }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
{{ include "gpushare.metadata" . }}
rules:
  # To see that the node's agent has stopped.
  - {apiGroups: [apps], resources: [daemonsets], resourceNames: [{{ $agents }}], verbs: [get]}
  - {apiGroups: [""], resources: [pods], verbs: [list]}
{{ include "gpushare.binding" (merge (dict "kind" "Role") .) }}
{{ include "gpushare.serviceAccount" $job }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
{{ include "gpushare.metadata" $job }}
rules:
  # To stop the agents and bring them back, and to follow the cleaners and start them anew.
  - {apiGroups: [apps], resources: [daemonsets], resourceNames: [{{ $agents }}], verbs: [get, patch]}
  - {apiGroups: [apps], resources: [daemonsets], resourceNames: [{{ .name }}], verbs: [get]}
  - {apiGroups: [""], resources: [pods], verbs: [list, deletecollection]}
{{ include "gpushare.binding" (merge (dict "kind" "Role") $job) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
{{ include "gpushare.clusterMetadata" $job }}
rules:
  # To tell dead nodes, and to remove the labels and the slices.
  - {apiGroups: [""], resources: [nodes], verbs: [get, patch]}
  - {apiGroups: [resource.k8s.io], resources: [resourceslices], verbs: [list, delete]}
{{ include "gpushare.binding" (merge (dict "kind" "ClusterRole" "clusterWide" true) $job) }}
---
apiVersion: apps/v1
kind: DaemonSet
{{ include "gpushare.metadata" (merge (dict "weight" 2) .) }}
spec:
  selector:
    matchLabels: {{- include "gpushare.selector" . | nindent 6 }}
  # With any other, Argo CD would wait for the pod of a dead node.
  updateStrategy: {type: OnDelete}
  template:
    metadata:
      labels: {{- include "gpushare.podLabels" . | nindent 8 }}
      {{- $names := list }}{{ range .steps }}{{ $names = append $names (first .) }}{{ end }}
      {{- include "gpushare.annotations" (dict "root" $root "containers" $names) | nindent 6 }}
    spec:
      terminationGracePeriodSeconds: 1
      {{- include "gpushare.nodePod" . | nindent 6 }}
      initContainers:
        {{- range .steps }}
        - name: {{ first . }}
          args: {{ prepend (rest .) "hook" | toJson }}
          {{- include "gpushare.container" $root | nindent 10 }}
        {{- end }}
      containers:
        - name: done
          command: [sleep, infinity]
          {{- include "gpushare.image" $root | nindent 10 }}
          {{- include "gpushare.powerless" . | nindent 10 }}
---
apiVersion: batch/v1
kind: Job
{{ include "gpushare.metadata" (merge (dict "weight" 3) .) }}
    helm.sh/hook-output-log-policy: hook-succeeded,hook-failed
spec:
  backoffLimit: 0
  template:
    metadata:
      labels: {{- include "gpushare.podLabels" $job | nindent 8 }}
    spec:
      restartPolicy: Never
      {{- include "gpushare.account" $job | nindent 6 }}
      {{- include "gpushare.anyLiveNode" $root | nindent 6 }}
      containers:
        - name: wait
          args: {{ prepend .job "hook" | toJson }}
          {{- include "gpushare.image" $root | nindent 10 }}
          {{- include "gpushare.powerless" . | nindent 10 }}
{{- end }}
