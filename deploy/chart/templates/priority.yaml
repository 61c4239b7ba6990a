{{- $shares := hasKey .Values "apiPriorityShares" | ternary .Values.apiPriorityShares 40 | int }}
{{- if $shares }}
# Without a level of their own, the plugins share `workload-low`, where one account may have only 300 requests waiting.
apiVersion: flowcontrol.apiserver.k8s.io/v1
kind: PriorityLevelConfiguration
metadata:
  name: railyard-plugins
spec:
  type: Limited
  limited:
    nominalConcurrencyShares: {{ $shares }}
    # The seats serve others between jobs.
    lendablePercent: 75
    limitResponse:
      type: Queue
      # All nodes are one user, and so one flow. A node has one request under way for each pod that starts.
      queuing: {queues: 1, handSize: 1, queueLengthLimit: 10000}
---
apiVersion: flowcontrol.apiserver.k8s.io/v1
kind: FlowSchema
metadata:
  name: railyard-plugins
spec:
  # Before `service-accounts`, which has 9000.
  matchingPrecedence: 8000
  priorityLevelConfiguration: {name: railyard-plugins}
  rules:
    - subjects:
        - kind: ServiceAccount
          serviceAccount: {name: railyard-plugins, namespace: {{ .Release.Namespace }}}
      resourceRules:
        - {verbs: ["*"], apiGroups: ["*"], resources: ["*"], namespaces: ["*"], clusterScope: true}
{{- end }}
