{{- if .Values.cleanAtUninstall -}}
{{- $agents := include "gpushare.name" . -}}
{{- $clean := dict "root" . "name" (print $agents "-clean") "weight" "1" -}}
{{ include "gpushare.configMap" $clean }}
{{ include "gpushare.quota" $clean }}
{{ include "gpushare.rights" $clean }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
{{ include "gpushare.metadata" $clean }}
rules:
  # To see that the agents are gone, and that every node is clean.
  - {apiGroups: [apps], resources: [daemonsets], resourceNames: [{{ $agents }}, {{ $clean.name }}], verbs: [get]}
{{ include "gpushare.binding" (merge (dict "kind" "Role") $clean) }}
---
# A pod of this is ready once its node is clean. It waits for pods that hold a share.
apiVersion: apps/v1
kind: DaemonSet
{{ include "gpushare.metadata" (merge (dict "weight" "2") $clean) }}
spec:
  selector:
    matchLabels: {{- include "gpushare.selector" $clean | nindent 6 }}
  template:
    metadata:
      labels: {{- include "gpushare.selector" $clean | nindent 8 }}
    spec:
      terminationGracePeriodSeconds: 5
      {{- include "gpushare.nodePod" $clean | nindent 6 }}
      initContainers:
        - name: clean
          args: [clean-once-gone, {{ $agents }}]
          {{- include "gpushare.container" .Values | nindent 10 }}
      containers:
        - name: done
          command: [sleep, infinity]
          {{- include "gpushare.image" .Values | nindent 10 }}
          {{- include "gpushare.powerless" . | nindent 10 }}
---
# Helm waits for a Job, and not for a DaemonSet.
apiVersion: batch/v1
kind: Job
{{ include "gpushare.metadata" (merge (dict "weight" "3") $clean) }}
spec:
  template:
    spec:
      restartPolicy: OnFailure
      nodeSelector: {kubernetes.io/os: linux}
      {{- include "gpushare.account" $clean | nindent 6 }}
      containers:
        - name: wait
          args: [await-cleaners, {{ $clean.name }}]
          {{- include "gpushare.image" .Values | nindent 10 }}
          {{- include "gpushare.powerless" . | nindent 10 }}
{{- end }}
