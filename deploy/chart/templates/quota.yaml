{{- if hasPrefix "system-" (.Values.priorityClassName | default "") }}
# Some clusters, such as GKE's, admit a pod of a system priority class outside kube-system only under a quota for it.
apiVersion: v1
kind: ResourceQuota
metadata:
  name: railyard-priority
  namespace: {{ .Release.Namespace }}
spec:
  hard: {pods: 1G}
  scopeSelector:
    matchExpressions:
      - {scopeName: PriorityClass, operator: In, values: [{{ quote .Values.priorityClassName }}]}
{{- end }}
