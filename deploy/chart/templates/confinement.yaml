{{- if include "railyard.confinesNodes" . }}
{{- $agent := printf "request.userInfo.username == 'system:serviceaccount:%s:railyard-agent'" .Release.Namespace }}
{{- $plugins := printf "request.userInfo.username == 'system:serviceaccount:%s:railyard-plugins'" .Release.Namespace }}
{{- $node := "request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([''])[0]" }}
# A node may write only the Leases that name it. `railyard install` binds the plugins' token if this policy exists.
# A token that names no node dates from before the confinement, and keeps its node working until the agent is replaced.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: railyard-leases
spec:
  matchConstraints:
    namespaceSelector:
      matchLabels:
        kubernetes.io/metadata.name: {{ .Release.Namespace }}
    resourceRules:
      - {apiGroups: [coordination.k8s.io], apiVersions: [v1], operations: [CREATE, UPDATE, DELETE], resources: [leases]}
  matchConditions:
    - name: node
      expression: ({{ $plugins }} || {{ $agent }}) && {{ $node }} != ''
  variables:
    - name: node
      expression: {{ $node }}
    - {name: old, expression: "oldObject.metadata.?annotations.orValue({})"}
    - {name: new, expression: "object.metadata.?annotations.orValue({})"}
  validations:
    # Two kinds of exclusion are any node's to replace or free: that of an address that a pod has declined, which
    # expires, and that of a deleted Node's PF.
    - reason: Forbidden
      messageExpression: >-
        'node ' + variables.node + ' may change only its own Leases: let the controller or an administrator do this'
      expression: >-
        oldObject == null
        || variables.old[?'railyard.cni/node'].orValue('') == variables.node
        || oldObject.spec.?holderIdentity.orValue('') == 'excluded' && ('railyard.cni/expires' in variables.old
        || 'railyard.cni/pf' in variables.old && 'railyard.cni/orphaned-since' in variables.old)
    # The one Lease without a node that a node may write is the exclusion into which it turns a declined address.
    - reason: Forbidden
      messageExpression: >-
        'node ' + variables.node + ' may hold addresses only under that name: correct NODENAME, or the file nodename'
      expression: >-
        object == null
        || variables.new[?'railyard.cni/node'].orValue('') == variables.node
        || oldObject != null && !('railyard.cni/node' in variables.new)
        && object.spec.?holderIdentity.orValue('') == 'excluded' && 'railyard.cni/expires' in variables.new
{{- include "railyard.binding" "railyard-leases" }}
---
# An agent must name its node in every write, and gets the plugins a token for that node alone.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: railyard-tokens
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [serviceaccounts/token]}
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [nodes]}
      - {apiGroups: [coordination.k8s.io], apiVersions: [v1], operations: [CREATE, UPDATE, DELETE], resources: [leases]}
  matchConditions:
    - name: agent
      expression: {{ $agent }}
  variables:
    - name: node
      expression: {{ $node }}
  validations:
    - reason: Forbidden
      message: "the agent's token names no node: use the token of the agent's pod"
      expression: variables.node != ''
    - reason: Forbidden
      message: an agent may get only a token that is bound to its own Node
      expression: >-
        request.?subResource.orValue('') != 'token'
        || dyn(object).spec.?boundObjectRef.?kind.orValue('') == 'Node'
        && dyn(object).spec.boundObjectRef.?name.orValue('') == variables.node
{{- include "railyard.binding" "railyard-tokens" }}
{{- end }}
