{{- if include "gpushare.seesCluster" . -}}
{{- $agent := dict "root" . "name" (include "gpushare.name" .) -}}
{{- $test := dict "root" . "name" (print $agent.name "-test") "labels" (omit (.Values.podLabels | default dict) "app.kubernetes.io/name" "app.kubernetes.io/instance") -}}
# `helm test` checks the agents' configuration, on an empty host.
apiVersion: v1
kind: Pod
{{ include "gpushare.metadata" $test }}
  annotations:
    helm.sh/hook: test
    {{- /* An older Helm may delete the pod before `--logs` has read it, so there the pod stays. */}}
    helm.sh/hook-delete-policy: before-hook-creation
      {{- if semverCompare ">=4.2.0-0" .Capabilities.HelmVersion.Version }},hook-succeeded,hook-failed{{ end }}
spec:
  restartPolicy: Never
  automountServiceAccountToken: false
  {{- include "gpushare.anyLiveNode" . | nindent 2 }}
  {{- include "gpushare.account" $agent | nindent 2 }}
  volumes:
    {{- include "gpushare.configVolume" $agent | nindent 4 }}
    - {name: no-devices, emptyDir: {}}
  containers:
    - name: check
      args: [--root, /host, check]
      {{- include "gpushare.image" . | nindent 6 }}
      {{- include "gpushare.powerless" . | nindent 6 }}
      {{- with .Values.env }}
      env: {{- toYaml . | nindent 8 }}
      {{- end }}
      volumeMounts:
        - {name: config, mountPath: /host/etc/gpushare, readOnly: true}
        - {name: no-devices, mountPath: /host/sys/bus/pci/devices, readOnly: true}
{{- end }}
