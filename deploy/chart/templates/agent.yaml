apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: railyard
  namespace: {{ .Release.Namespace }}
  labels: {app.kubernetes.io/name: railyard}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: railyard}
  updateStrategy:
    rollingUpdate: {maxUnavailable: 10%}
  template:
    metadata:
      labels: {app.kubernetes.io/name: railyard}
      # A change replaces the pods, each of which then gets the plugins the right kind of token.
      annotations: {railyard.cni/confined: {{ include "railyard.confinesNodes" . | default "false" | quote }}}
    spec:
      serviceAccountName: railyard-agent
      # A sweep proves a sandbox gone from the host's network namespace, and finds live ones through its processes.
      hostNetwork: true
      hostPID: true
      priorityClassName: {{ .Values.priorityClassName | quote }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      {{- include "railyard.affinity" . | nindent 6 }}
      tolerations: {{ toJson .Values.tolerations }}
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      initContainers:
        {{- if .Values.uninstall }}
        - name: uninstall
          {{- include "railyard.container" . | nindent 10 }}
          args: [uninstall, --namespace={{ .Release.Namespace }}]
          # It sweeps first, as the agent does.
          securityContext: {privileged: true, readOnlyRootFilesystem: true}
          volumeMounts:
            {{- include "railyard.mounts" . | nindent 12 }}
      containers:
        # A DaemonSet's pod cannot end. It is ready once its node is clean.
        - name: rest
          {{- include "railyard.container" . | nindent 10 }}
          args: [uninstall, --rest]
        {{- else }}
        - name: install
          {{- include "railyard.container" . | nindent 10 }}
          args:
            - install
            - --namespace={{ .Release.Namespace }}
            - --token-lifetime={{ .Values.tokenLifetime }}
            - --upstream-names{{ with .Values.upstreamNames }}={{ join "," . }}{{ end }}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL], add: [DAC_OVERRIDE, FOWNER]}
            seLinuxOptions: {type: spc_t}
          volumeMounts:
            - {name: bin, mountPath: {{ include "railyard.binDir" . | quote }}}
            - {name: config, mountPath: /etc/cni/net.d}
            - {name: log, mountPath: /var/log/railyard}
      containers:
        - name: agent
          {{- include "railyard.container" . | nindent 10 }}
          args:
            - agent
            - --namespace={{ .Release.Namespace }}
            - --token-lifetime={{ .Values.tokenLifetime }}
            - --listen=$(NODE_IP)
            - --port={{ .Values.metricsPort }}
            {{- if not .Values.devicePlugin.enabled }}
            - --no-device-plugin
            {{- end }}
            {{- if (.Values.dra).enabled }}
            {{- $labels := list }}
            {{- range $key, $value := .Values.dra.nodeSelector }}
            {{- $labels = append $labels (printf "%s=%v" $key $value) }}
            {{- end }}
            - {{ join "," $labels | printf "--dra=%s" | quote }}
            {{- end }}
            {{- if not .Values.nodeLabels }}
            - --no-node-labels
            {{- end }}
            {{- if eq (toString .Values.railProbe | lower) "false" }}
            - --no-rail-probe
            {{- end }}
            {{- if .Values.prepare }}
            - --prepare-config=/etc/railyard-prepare/prepare.json
            {{- end }}
            {{- range .Values.agentArguments }}
            {{- if regexMatch "^--(deleted-node-)?grace" (toString .) }}
            {{- fail (printf "agentArguments has %s, which is now the controller's: move it to controller.arguments" .) }}
            {{- end }}
            - {{ quote . }}
            {{- end }}
          # It enters pods' namespaces, and gives VFs back through netlink and sysfs.
          securityContext: {privileged: true, readOnlyRootFilesystem: true}
          ports:
            - {name: metrics, containerPort: {{ .Values.metricsPort }}}
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 30
            timeoutSeconds: 10
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            timeoutSeconds: 10
          volumeMounts:
            {{- include "railyard.mounts" . | nindent 12 }}
        {{- end }}
      volumes:
        - {name: bin, hostPath: {path: {{ include "railyard.binDir" . | quote }}, type: DirectoryOrCreate}}
        - {name: config, hostPath: {path: /etc/cni/net.d, type: DirectoryOrCreate}}
        - {name: state, hostPath: {path: /var/lib/cni, type: DirectoryOrCreate}}
        - {name: log, hostPath: {path: {{ include "railyard.logs" . }}, type: DirectoryOrCreate}}
        - {name: locks, hostPath: {path: /run/railyard, type: DirectoryOrCreate}}
        - {name: rdma-lock, hostPath: {path: /var/run/cni, type: DirectoryOrCreate}}
        - {name: device-info, hostPath: {path: /var/run/k8s.cni.cncf.io, type: DirectoryOrCreate}}
        - {name: machine-id, hostPath: {path: /etc/machine-id, type: File}}
        - {name: netns, hostPath: {path: /run/netns, type: DirectoryOrCreate}}
        {{- if .Values.prepare }}
        - {name: prepare-config, configMap: {name: railyard-prepare}}
        {{- end }}
        {{- if .Values.devicePlugin.enabled }}
        - {name: device-config, configMap: {name: railyard-devices}}
        # The kubelet has this one here whatever its --root-dir.
        - {name: device-plugins, hostPath: {path: /var/lib/kubelet/device-plugins}}
        - {name: pod-resources, hostPath: {path: {{ printf "%s/pod-resources" .Values.devicePlugin.kubeletRoot | quote }}}}
        - {name: cdi, hostPath: {path: /var/run/cdi, type: DirectoryOrCreate}}
        - {name: registry, hostPath: {path: {{ printf "%s/plugins_registry" .Values.devicePlugin.kubeletRoot | quote }}}}
        - {name: nri, hostPath: {path: /var/run/nri, type: DirectoryOrCreate}}
        {{- end }}
