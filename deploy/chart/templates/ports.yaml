# An agent may write its node's report and no other ConfigMap. A label could make a report pass for the networks of
# claims, which every node runs.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: railyard-ports
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE, UPDATE, DELETE], resources: [configmaps]}
  matchConditions:
    - name: agent
      expression: request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:railyard-agent'
  validations:
    - reason: Forbidden
      message: an agent may write only the report of its node's ports
      expression: >-
        request.?name.orValue('').startsWith('railyard-ports-')
        && (object == null || object.metadata.?labels.orValue({}).all(key, key == 'railyard.cni/ports'
        || oldObject != null && key in oldObject.metadata.?labels.orValue({})))
    - reason: Forbidden
      message: a report must be small, and stay open to change
      expression: >-
        object == null || !object.?immutable.orValue(false) && !has(object.binaryData) && !has(object.metadata.finalizers)
        && object.?data.orValue({}).all(key, key in ['format', 'node', 'ports', 'assignment'] && size(object.data[key]) <= 131072)
    # The report of a node whose name is too long for the prefix is named by a digest.
    - reason: Forbidden
      message: an agent may report only for its own Node
      expression: >-
        request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([]).all(node,
        request.?name.orValue('') == 'railyard-ports-' + node || size(node) > 238
        && (object == null || object.?data[?'node'].orValue('') == node)
        && (oldObject == null || oldObject.?data[?'node'].orValue('') == node))
{{- include "railyard.binding" "railyard-ports" }}
