{{/* A claim names one of these: any GPU, or one vendor's. */}}
{{- define "gpushare.deviceClasses" -}}
{{- if include "gpushare.hasDra" .root.Values -}}
{{- range $vendor := list "" "nvidia" "amd" "intel" }}
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: {{ with $vendor }}{{ . }}.{{ end }}gpushare.io
  labels: {{- include "gpushare.selector" $ | nindent 4 }}
spec:
  selectors:
    - cel:
        expression: device.driver == "gpushare.io"
          {{- with $vendor }} && device.attributes["gpushare.io"].vendor == "{{ . }}"{{ end }}
{{- end }}
{{- end }}
{{- end }}
