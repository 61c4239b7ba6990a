{{- /* The nodes' directory of CNI plugins: the one in the values, or else the distribution's. */}}
{{- define "railyard.binDir" -}}
{{- if .Values.binDir }}{{ .Values.binDir }}
{{- else if .Capabilities.APIVersions.Has "security.openshift.io/v1" }}/var/lib/cni/bin
{{- else if contains "+k3s" .Capabilities.KubeVersion.Version }}/var/lib/rancher/k3s/data/cni
{{- else if contains "-gke." .Capabilities.KubeVersion.Version }}/home/kubernetes/bin
{{- else }}/opt/cni/bin
{{- end }}
{{- end }}
