{{- define "gpushare.rights" -}}
{{- $values := .root.Values -}}
---
apiVersion: v1
kind: ServiceAccount
{{ include "gpushare.metadata" . }}
{{- if $values.nodeLabels }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
{{ include "gpushare.clusterMetadata" . }}
rules:
  # For the labels.
  - {apiGroups: [""], resources: [nodes], verbs: [get, patch]}
{{ include "gpushare.binding" (merge (dict "kind" "ClusterRole" "clusterWide" true) .) }}
{{- if semverCompare ">=1.30.0-0" .root.Capabilities.KubeVersion.Version }}
{{ include "gpushare.ownNodeOnly" . }}
{{- end }}
{{- end }}
{{- end }}

{{- define "gpushare.binding" -}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ .kind }}Binding
{{ include "gpushare.metadata" . }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ .kind }}, name: {{ .name }}}
subjects: [{kind: ServiceAccount, name: {{ .name }}, namespace: {{ .root.Release.Namespace }}}]
{{- end }}

{{- define "gpushare.ownNodeOnly" -}}
---
# A role cannot say "only its own Node, and only its own labels". This does.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
{{ include "gpushare.clusterMetadata" . }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [nodes], operations: [UPDATE]}
  matchConditions:
    - name: by-the-agent
      expression: request.userInfo.username == "system:serviceaccount:{{ .root.Release.Namespace }}:{{ .name }}"
  variables:
    - name: node
      expression: request.userInfo.extra[?"authentication.kubernetes.io/node-name"].orValue([""])[0]
  validations:
    - message: gpushare-agent may change only its own Node
      expression: object.metadata.name == variables.node
    - message: gpushare-agent may change only its own labels
      expression: >-
        object.spec == oldObject.spec
        && object.metadata.?annotations == oldObject.metadata.?annotations
        && object.metadata.?finalizers == oldObject.metadata.?finalizers
        && object.metadata.?ownerReferences == oldObject.metadata.?ownerReferences
        && [object, oldObject].all(node, node.metadata.?labels.orValue({}).all(key,
        key.startsWith("gpushare.io/") || key == "nvidia.com/device-plugin.config"
        || object.metadata.?labels[?key] == oldObject.metadata.?labels[?key]))
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
{{ include "gpushare.clusterMetadata" . }}
spec: {policyName: {{ .name }}, validationActions: [Deny]}
{{- end }}
