{{- if eq .Release.Namespace "kube-system" }}
{{- fail "install Railyard outside kube-system (-n railyard --create-namespace): there, a burst of pods would share the API server's queue with the control plane's leader election" }}
{{- end }}
{{- /* Each account's rights: in the Leases' namespace, and in the whole cluster. */}}
{{- range $name, $rights := .Files.Get "rights.yaml" | fromYaml }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  namespace: {{ $.Release.Namespace }}
{{- range $kind, $rules := $rights }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata:
  name: {{ $name }}
  {{- if eq $kind "Role" }}
  namespace: {{ $.Release.Namespace }}
  {{- end }}
rules:
  {{- toYaml $rules | nindent 2 }}
  {{- if and (eq $name "railyard-agent") (eq $kind "Role") ($.Capabilities.APIVersions.Has "security.openshift.io/v1") }}
  - {apiGroups: [security.openshift.io], resources: [securitycontextconstraints], resourceNames: [privileged], verbs: [use]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  name: {{ $name }}
  {{- if eq $kind "Role" }}
  namespace: {{ $.Release.Namespace }}
  {{- end }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ $.Release.Namespace }}}
{{- end }}
{{- end }}
