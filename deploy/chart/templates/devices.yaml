{{- if .Values.devicePlugin.enabled }}
{{- $config := .Values.devicePlugin.config | default dict }}
# The agents read a change within about a minute, with no restart.
apiVersion: v1
kind: ConfigMap
metadata:
  name: railyard-devices
  namespace: {{ .Release.Namespace }}
data:
  devices.json: {{ kindIs "string" $config | ternary $config (toJson $config) | quote }}
{{- end }}
