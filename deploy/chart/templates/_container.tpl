{{- define "railyard.image" -}}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion | toString) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{- define "railyard.apiServer" -}}
{{- with .Values.apiServer.host -}}
- {name: KUBERNETES_SERVICE_HOST, value: {{ quote . }}}
- {name: KUBERNETES_SERVICE_PORT, value: {{ quote $.Values.apiServer.port }}}
{{- end }}
{{- end }}

{{- define "railyard.affinity" -}}
{{- with .Values.image.architectures -}}
affinity:
  nodeAffinity:
    requiredDuringSchedulingIgnoredDuringExecution:
      nodeSelectorTerms:
        - matchExpressions: [{key: kubernetes.io/arch, operator: In, values: {{ toJson . }}}]
{{- end }}
{{- end }}

{{- define "railyard.container" -}}
{{ include "railyard.image" . }}
env:
  - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
  - {name: NODE_IP, valueFrom: {fieldRef: {fieldPath: status.hostIP}}}
  - {name: RAILYARD_BIN_DIR, value: {{ include "railyard.binDir" . | quote }}}
  {{- if .Values.devicePlugin.enabled }}
  - {name: RAILYARD_DEVICE_CONFIG, value: /etc/railyard/devices.json}
  {{- end }}
  {{- with include "railyard.apiServer" . }}{{ nindent 2 . }}{{ end }}
resources:
  {{- toYaml .Values.resources | nindent 2 }}
{{- end }}
