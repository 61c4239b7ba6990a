{{- /* With --reuse-values, Helm gives an upgrade none of the values that its earlier release lacked. */}}
{{- $controller := .Values.controller | default (dict
  "tolerations" (list
    (dict "key" "node-role.kubernetes.io/control-plane" "effect" "NoSchedule")
    (dict "key" "nvidia.com/gpu" "operator" "Exists" "effect" "NoSchedule"))
  "resources" (dict "requests" (dict "cpu" "10m" "memory" "64Mi") "limits" (dict "memory" "512Mi"))) }}
{{- if not .Values.uninstall }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: railyard-controller
  namespace: {{ .Release.Namespace }}
  labels: {app.kubernetes.io/name: railyard-controller}
spec:
  replicas: 1
  selector:
    matchLabels: {app.kubernetes.io/name: railyard-controller}
  template:
    metadata:
      labels: {app.kubernetes.io/name: railyard-controller}
    spec:
      serviceAccountName: railyard-controller
      priorityClassName: {{ .Values.priorityClassName | quote }}
      nodeSelector: {{ toJson ($controller.nodeSelector | default (dict "kubernetes.io/os" "linux")) }}
      {{- include "railyard.affinity" . | nindent 6 }}
      # Not the agents' tolerations, with which the controller would stay on a dead node.
      tolerations: {{ toJson ($controller.tolerations | default list) }}
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      containers:
        - name: controller
          {{- include "railyard.image" . | nindent 10 }}
          env:
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            {{- with include "railyard.apiServer" . }}{{ nindent 12 . }}{{ end }}
          args:
            - controller
            - --namespace={{ .Release.Namespace }}
            - --listen=$(POD_IP)
            - --port={{ .Values.metricsPort }}
            {{- range $controller.arguments }}
            - {{ quote . }}
            {{- end }}
          resources: {{ toJson ($controller.resources | default dict) }}
          securityContext:
            runAsNonRoot: true
            {{- /* OpenShift chooses the user itself. */}}
            {{- if not (.Capabilities.APIVersions.Has "security.openshift.io/v1") }}
            runAsUser: 65532
            {{- end }}
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          ports:
            - {name: metrics, containerPort: {{ .Values.metricsPort }}}
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 30
            timeoutSeconds: 10
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            timeoutSeconds: 10
{{- end }}
---
# A role cannot narrow a write to names with a prefix, and the device config beside the indexes decides what pods get.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: railyard-indexes
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE, UPDATE, DELETE], resources: [configmaps]}
  matchConditions:
    - name: controller
      expression: request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:railyard-controller'
  validations:
    - message: the controller may write only the indexes of nodes' Leases and the reports of their ports
      expression: >-
        request.name.startsWith('railyard-leases-')
        || request.name.startsWith('railyard-ports-') && request.operation == 'UPDATE'
{{- include "railyard.binding" "railyard-indexes" }}
