{{- $monitoring := .Values.monitoring | default dict }}
{{- if and $monitoring.enabled (not .Values.uninstall) }}
{{- $labels := dict }}
{{- range $key, $value := $monitoring.labels }}
{{- $_ := set $labels $key (toString $value) }}
{{- end }}
{{- $rules := .Files.Get "monitoring/rules.yaml" | fromYaml }}
{{- $docs := $monitoring.docsUrl | default "docs" | trimSuffix "/" }}
{{- range $rules.groups }}
{{- range .rules }}
{{- $_ := set .annotations "runbook_url" (trimPrefix "docs" .annotations.runbook_url | print $docs) }}
{{- end }}
{{- end }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: railyard
  namespace: {{ .Release.Namespace }}
  labels: {{ toJson $labels }}
spec:
  selector:
    matchExpressions:
      - {key: app.kubernetes.io/name, operator: In, values: [railyard, railyard-controller]}
  # The targets' `job` is then railyard or railyard-controller, which the rules rely on.
  jobLabel: app.kubernetes.io/name
  podMetricsEndpoints:
    - port: metrics
      interval: 15s
      # Some series name another pod or node than their target's.
      honorLabels: true
      relabelings:
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: node}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: railyard
  namespace: {{ .Release.Namespace }}
  labels: {{ toJson $labels }}
spec:
  {{- toYaml $rules | nindent 2 }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: railyard-dashboard
  namespace: {{ .Release.Namespace }}
  labels: {{ merge (dict) $labels (dict "grafana_dashboard" "1") | toJson }}
data:
  railyard.json: {{ .Files.Get "monitoring/dashboard.json" | quote }}
{{- end }}
