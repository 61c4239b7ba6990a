{{- if .Values.nodeLabels }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: railyard-labels
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: railyard-labels
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: railyard-labels}
subjects:
  - {kind: ServiceAccount, name: railyard-agent, namespace: {{ .Release.Namespace }}}
---
# A role cannot narrow `patch` to some labels of one Node, so this does.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: railyard-labels
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [nodes]}
  matchConditions:
    - name: agent
      expression: request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:railyard-agent'
  variables:
    - {name: old, expression: "oldObject.metadata.?labels.orValue({})"}
    - {name: new, expression: "object.metadata.?labels.orValue({})"}
  validations:
    - message: an agent may label only its own Node
      expression: >-
        request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([]).all(node, node == request.name)
    - message: an agent may change only Railyard's labels
      expression: >-
        object.?spec == oldObject.?spec
        && object.metadata.?annotations == oldObject.metadata.?annotations
        && object.metadata.?finalizers == oldObject.metadata.?finalizers
        && object.metadata.?ownerReferences == oldObject.metadata.?ownerReferences
        && [variables.old, variables.new].all(labels, labels.all(key, variables.old[?key] == variables.new[?key]
        || key.matches('^((tor|switch)[.]railyard[.]cni/.*|railyard[.]cni/(sriov|rdma|rdma-mode|link-layer|leaf-group))$')))
{{- include "railyard.binding" "railyard-labels" }}
{{- end }}
