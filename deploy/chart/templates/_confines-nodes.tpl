{{- /* Tokens can be bound to a Node from Kubernetes 1.31. A missing value, as with --reuse-values, means true. */}}
{{- define "railyard.confinesNodes" -}}
{{- if and (ne (toString .Values.confineNodes) "false") (semverCompare ">=1.31.0-0" .Capabilities.KubeVersion.Version) -}}
true
{{- end }}
{{- end }}
