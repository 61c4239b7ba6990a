# Made from deploy/chart by 'deploy/build manifest'. Run 'kubectl create namespace railyard' first: it is left
# out here so that deleting these objects keeps the Leases.
---
# Source: railyard/templates/quota.yaml
# Some clusters, such as GKE's, admit a pod of a system priority class outside kube-system only under a quota for it.
apiVersion: v1
kind: ResourceQuota
metadata:
  name: railyard-priority
  namespace: railyard
spec:
  hard: {pods: 1G}
  scopeSelector:
    matchExpressions:
      - {scopeName: PriorityClass, operator: In, values: ["system-node-critical"]}

---
# Source: railyard/templates/rbac.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: railyard-agent
  namespace: railyard
---
# Source: railyard/templates/rbac.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: railyard-controller
  namespace: railyard
---
# Source: railyard/templates/rbac.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: railyard-plugins
  namespace: railyard
---
# Source: railyard/templates/devices.yaml
# The agents read a change within about a minute, with no restart.
apiVersion: v1
kind: ConfigMap
metadata:
  name: railyard-devices
  namespace: railyard
data:
  devices.json: "{}"

---
# Source: railyard/templates/labels.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: railyard-labels
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [patch]}
---
# Source: railyard/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: railyard-agent
rules:
  - apiGroups:
    - k8s.cni.cncf.io
    resources:
    - network-attachment-definitions
    verbs:
    - list
    - watch
  - apiGroups:
    - admissionregistration.k8s.io
    resourceNames:
    - railyard-migration
    - railyard-leases
    resources:
    - validatingadmissionpolicies
    verbs:
    - get
  - apiGroups:
    - ""
    resources:
    - nodes
    verbs:
    - get
    - list
    - watch
  - apiGroups:
    - ""
    resources:
    - pods
    verbs:
    - get
  - apiGroups:
    - events.k8s.io
    resources:
    - events
    verbs:
    - create
    - patch
  - apiGroups:
    - resource.k8s.io
    resources:
    - deviceclasses
    verbs:
    - list
    - watch
  - apiGroups:
    - resource.k8s.io
    resources:
    - resourceslices
    verbs:
    - list
    - watch
    - create
    - patch
    - delete
  - apiGroups:
    - resource.k8s.io
    resources:
    - resourceclaims
    verbs:
    - get
  - apiGroups:
    - resource.k8s.io
    resources:
    - resourceclaims/status
    verbs:
    - patch
  - apiGroups:
    - resource.k8s.io
    resourceNames:
    - railyard.cni
    resources:
    - resourceclaims/driver
    verbs:
    - associated-node:patch
---
# Source: railyard/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: railyard-controller
rules:
  - apiGroups:
    - k8s.cni.cncf.io
    resources:
    - network-attachment-definitions
    verbs:
    - list
    - watch
  - apiGroups:
    - resource.k8s.io
    resources:
    - deviceclasses
    verbs:
    - list
    - watch
  - apiGroups:
    - ""
    resources:
    - nodes
    verbs:
    - get
    - list
    - watch
  - apiGroups:
    - ""
    resources:
    - pods
    verbs:
    - get
  - apiGroups:
    - events.k8s.io
    resources:
    - events
    verbs:
    - create
    - patch
---
# Source: railyard/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: railyard-plugins
rules:
  - apiGroups:
    - ""
    resources:
    - nodes
    verbs:
    - get
---
# Source: railyard/templates/labels.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: railyard-labels
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: railyard-labels}
subjects:
  - {kind: ServiceAccount, name: railyard-agent, namespace: railyard}
---
# Source: railyard/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: railyard-agent
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: railyard-agent}
subjects:
  - {kind: ServiceAccount, name: railyard-agent, namespace: railyard}
---
# Source: railyard/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: railyard-controller
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: railyard-controller}
subjects:
  - {kind: ServiceAccount, name: railyard-controller, namespace: railyard}
---
# Source: railyard/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: railyard-plugins
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: railyard-plugins}
subjects:
  - {kind: ServiceAccount, name: railyard-plugins, namespace: railyard}
---
# Source: railyard/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: railyard-agent
  namespace: railyard
rules:
  - apiGroups:
    - coordination.k8s.io
    resources:
    - leases
    verbs:
    - get
    - list
    - create
    - update
    - delete
  - apiGroups:
    - ""
    resourceNames:
    - railyard-plugins
    resources:
    - serviceaccounts/token
    verbs:
    - create
  - apiGroups:
    - ""
    resources:
    - configmaps
    verbs:
    - list
    - watch
  - apiGroups:
    - ""
    resources:
    - configmaps
    verbs:
    - create
    - patch
    - delete
---
# Source: railyard/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: railyard-controller
  namespace: railyard
rules:
  - apiGroups:
    - coordination.k8s.io
    resources:
    - leases
    verbs:
    - get
    - list
    - watch
    - update
    - delete
  - apiGroups:
    - ""
    resources:
    - configmaps
    verbs:
    - list
    - watch
    - create
    - patch
    - delete
  - apiGroups:
    - ""
    resourceNames:
    - railyard-controller
    resources:
    - serviceaccounts
    verbs:
    - get
---
# Source: railyard/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: railyard-plugins
  namespace: railyard
rules:
  - apiGroups:
    - coordination.k8s.io
    resources:
    - leases
    verbs:
    - get
    - list
    - create
    - update
    - delete
---
# Source: railyard/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: railyard-agent
  namespace: railyard
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: railyard-agent}
subjects:
  - {kind: ServiceAccount, name: railyard-agent, namespace: railyard}
---
# Source: railyard/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: railyard-controller
  namespace: railyard
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: railyard-controller}
subjects:
  - {kind: ServiceAccount, name: railyard-controller, namespace: railyard}
---
# Source: railyard/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: railyard-plugins
  namespace: railyard
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: railyard-plugins}
subjects:
  - {kind: ServiceAccount, name: railyard-plugins, namespace: railyard}

---
# Source: railyard/templates/agent.yaml
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: railyard
  namespace: railyard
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
      annotations: {railyard.cni/confined: "true"}
    spec:
      serviceAccountName: railyard-agent
      # A sweep proves a sandbox gone from the host's network namespace, and finds live ones through its processes.
      hostNetwork: true
      hostPID: true
      priorityClassName: "system-node-critical"
      nodeSelector: {"kubernetes.io/os":"linux"}
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions: [{key: kubernetes.io/arch, operator: In, values: ["amd64","arm64"]}]
      tolerations: [{"operator":"Exists"}]
      imagePullSecrets: []
      initContainers:
        - name: install
          image: "railyard:0.1.0"
          imagePullPolicy: IfNotPresent
          env:
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: NODE_IP, valueFrom: {fieldRef: {fieldPath: status.hostIP}}}
            - {name: RAILYARD_BIN_DIR, value: "/opt/cni/bin"}
            - {name: RAILYARD_DEVICE_CONFIG, value: /etc/railyard/devices.json}
          resources:
            limits:
              memory: 256Mi
            requests:
              cpu: 10m
              memory: 32Mi
          args:
            - install
            - --namespace=railyard
            - --token-lifetime=48h
            - --upstream-names
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL], add: [DAC_OVERRIDE, FOWNER]}
            seLinuxOptions: {type: spc_t}
          volumeMounts:
            - {name: bin, mountPath: "/opt/cni/bin"}
            - {name: config, mountPath: /etc/cni/net.d}
            - {name: log, mountPath: /var/log/railyard}
      containers:
        - name: agent
          image: "railyard:0.1.0"
          imagePullPolicy: IfNotPresent
          env:
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: NODE_IP, valueFrom: {fieldRef: {fieldPath: status.hostIP}}}
            - {name: RAILYARD_BIN_DIR, value: "/opt/cni/bin"}
            - {name: RAILYARD_DEVICE_CONFIG, value: /etc/railyard/devices.json}
          resources:
            limits:
              memory: 256Mi
            requests:
              cpu: 10m
              memory: 32Mi
          args:
            - agent
            - --namespace=railyard
            - --token-lifetime=48h
            - --listen=$(NODE_IP)
            - --port=9478
          # It enters pods' namespaces, and gives VFs back through netlink and sysfs.
          securityContext: {privileged: true, readOnlyRootFilesystem: true}
          ports:
            - {name: metrics, containerPort: 9478}
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 30
            timeoutSeconds: 10
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            timeoutSeconds: 10
          volumeMounts:
            # The agent repairs the plugins, and runs IPAMs from here under the host's root.
            - {name: bin, mountPath: "/opt/cni/bin"}
            - {name: config, mountPath: /etc/cni/net.d}
            - {name: state, mountPath: /var/lib/cni}
            - {name: log, mountPath: /var/log/railyard}
            # A sweep takes the plugins' locks, and removes a dead pod's device-info file.
            - {name: locks, mountPath: /run/railyard}
            - {name: rdma-lock, mountPath: /var/run/cni}
            - {name: device-info, mountPath: /var/run/k8s.cni.cncf.io}
            - {name: machine-id, mountPath: /etc/machine-id, readOnly: true}
            # Runtimes name a sandbox by either path. Propagation also lets a namespace die when the host unmounts it.
            - {name: netns, mountPath: /run/netns, mountPropagation: HostToContainer}
            - {name: netns, mountPath: /var/run/netns, mountPropagation: HostToContainer}
            - {name: device-config, mountPath: /etc/railyard, readOnly: true}
            - {name: device-plugins, mountPath: /var/lib/kubelet/device-plugins}
            - {name: pod-resources, mountPath: /var/lib/kubelet/pod-resources, readOnly: true}
            - {name: cdi, mountPath: /var/run/cdi}
            # Also without dra.enabled, since the pods that have claims cannot end without their driver.
            - {name: registry, mountPath: /var/lib/kubelet/plugins_registry}
            - {name: nri, mountPath: /var/run/nri}
      volumes:
        - {name: bin, hostPath: {path: "/opt/cni/bin", type: DirectoryOrCreate}}
        - {name: config, hostPath: {path: /etc/cni/net.d, type: DirectoryOrCreate}}
        - {name: state, hostPath: {path: /var/lib/cni, type: DirectoryOrCreate}}
        - {name: log, hostPath: {path: /var/log/railyard, type: DirectoryOrCreate}}
        - {name: locks, hostPath: {path: /run/railyard, type: DirectoryOrCreate}}
        - {name: rdma-lock, hostPath: {path: /var/run/cni, type: DirectoryOrCreate}}
        - {name: device-info, hostPath: {path: /var/run/k8s.cni.cncf.io, type: DirectoryOrCreate}}
        - {name: machine-id, hostPath: {path: /etc/machine-id, type: File}}
        - {name: netns, hostPath: {path: /run/netns, type: DirectoryOrCreate}}
        - {name: device-config, configMap: {name: railyard-devices}}
        # The kubelet has this one here whatever its --root-dir.
        - {name: device-plugins, hostPath: {path: /var/lib/kubelet/device-plugins}}
        - {name: pod-resources, hostPath: {path: "/var/lib/kubelet/pod-resources"}}
        - {name: cdi, hostPath: {path: /var/run/cdi, type: DirectoryOrCreate}}
        - {name: registry, hostPath: {path: "/var/lib/kubelet/plugins_registry"}}
        - {name: nri, hostPath: {path: /var/run/nri, type: DirectoryOrCreate}}

---
# Source: railyard/templates/controller.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: railyard-controller
  namespace: railyard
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
      priorityClassName: "system-node-critical"
      nodeSelector: {"kubernetes.io/os":"linux"}
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions: [{key: kubernetes.io/arch, operator: In, values: ["amd64","arm64"]}]
      # Not the agents' tolerations, with which the controller would stay on a dead node.
      tolerations: [{"effect":"NoSchedule","key":"node-role.kubernetes.io/control-plane"},{"effect":"NoSchedule","key":"nvidia.com/gpu","operator":"Exists"}]
      imagePullSecrets: []
      containers:
        - name: controller
          image: "railyard:0.1.0"
          imagePullPolicy: IfNotPresent
          env:
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
          args:
            - controller
            - --namespace=railyard
            - --listen=$(POD_IP)
            - --port=9478
          resources: {"limits":{"memory":"512Mi"},"requests":{"cpu":"10m","memory":"64Mi"}}
          securityContext:
            runAsNonRoot: true
            runAsUser: 65532
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          ports:
            - {name: metrics, containerPort: 9478}
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 30
            timeoutSeconds: 10
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            timeoutSeconds: 10
---
# Source: railyard/templates/priority.yaml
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
          serviceAccount: {name: railyard-plugins, namespace: railyard}
      resourceRules:
        - {verbs: ["*"], apiGroups: ["*"], resources: ["*"], namespaces: ["*"], clusterScope: true}

---
# Source: railyard/templates/priority.yaml
# Without a level of their own, the plugins share `workload-low`, where one account may have only 300 requests waiting.
apiVersion: flowcontrol.apiserver.k8s.io/v1
kind: PriorityLevelConfiguration
metadata:
  name: railyard-plugins
spec:
  type: Limited
  limited:
    nominalConcurrencyShares: 40
    # The seats serve others between jobs.
    lendablePercent: 75
    limitResponse:
      type: Queue
      # All nodes are one user, and so one flow. A node has one request under way for each pod that starts.
      queuing: {queues: 1, handSize: 1, queueLengthLimit: 10000}
---
# Source: railyard/templates/confinement.yaml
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
        kubernetes.io/metadata.name: railyard
    resourceRules:
      - {apiGroups: [coordination.k8s.io], apiVersions: [v1], operations: [CREATE, UPDATE, DELETE], resources: [leases]}
  matchConditions:
    - name: node
      expression: (request.userInfo.username == 'system:serviceaccount:railyard:railyard-plugins' || request.userInfo.username == 'system:serviceaccount:railyard:railyard-agent') && request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([''])[0] != ''
  variables:
    - name: node
      expression: request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([''])[0]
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
---
# Source: railyard/templates/confinement.yaml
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
      expression: request.userInfo.username == 'system:serviceaccount:railyard:railyard-agent'
  variables:
    - name: node
      expression: request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([''])[0]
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
---
# Source: railyard/templates/controller.yaml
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
      expression: request.userInfo.username == 'system:serviceaccount:railyard:railyard-controller'
  validations:
    - message: the controller may write only the indexes of nodes' Leases and the reports of their ports
      expression: >-
        request.name.startsWith('railyard-leases-')
        || request.name.startsWith('railyard-ports-') && request.operation == 'UPDATE'
---
# Source: railyard/templates/dra-confinement.yaml
# An agent may publish only its own node's devices, and report only on the claims that are allocated there.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: railyard-dra
spec:
  matchConstraints:
    resourceRules:
      - apiGroups: [resource.k8s.io]
        apiVersions: ["*"]
        operations: [CREATE, UPDATE, DELETE]
        resources: [resourceslices, resourceclaims/status]
  matchConditions:
    - name: agent
      expression: request.userInfo.username == 'system:serviceaccount:railyard:railyard-agent'
  variables:
    - name: node
      expression: request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([''])[0]
    - {name: isSlice, expression: request.resource.resource == 'resourceslices'}
    - {name: old, expression: dyn(oldObject)}
    - {name: new, expression: dyn(object)}
  validations:
    - reason: Forbidden
      message: an agent may write only its own node's ResourceSlices of railyard.cni
      expression: >-
        !variables.isSlice || [variables.old, variables.new].all(slice, slice == null
        || slice.spec.driver == 'railyard.cni' && has(slice.spec.nodeName) && slice.spec.nodeName == variables.node)
    - reason: Forbidden
      message: an agent may write only status.devices, of a claim that is allocated on its own node
      expression: >-
        variables.isSlice
        || variables.new.status.?allocation == variables.old.status.?allocation
        && variables.new.status.?reservedFor == variables.old.status.?reservedFor
        && variables.old.status.?allocation.?nodeSelector.?nodeSelectorTerms.orValue([]).exists(term,
        term.?matchFields.orValue([]).exists(field, field.operator == 'In' && field.values == [variables.node]))
---
# Source: railyard/templates/labels.yaml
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
      expression: request.userInfo.username == 'system:serviceaccount:railyard:railyard-agent'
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
---
# Source: railyard/templates/ports.yaml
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
      expression: request.userInfo.username == 'system:serviceaccount:railyard:railyard-agent'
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
---
# Source: railyard/templates/confinement.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: railyard-leases
spec:
  policyName: railyard-leases
  validationActions: [Deny]
---
# Source: railyard/templates/confinement.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: railyard-tokens
spec:
  policyName: railyard-tokens
  validationActions: [Deny]

---
# Source: railyard/templates/controller.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: railyard-indexes
spec:
  policyName: railyard-indexes
  validationActions: [Deny]

---
# Source: railyard/templates/dra-confinement.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: railyard-dra
spec:
  policyName: railyard-dra
  validationActions: [Deny]

---
# Source: railyard/templates/labels.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: railyard-labels
spec:
  policyName: railyard-labels
  validationActions: [Deny]

---
# Source: railyard/templates/ports.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: railyard-ports
spec:
  policyName: railyard-ports
  validationActions: [Deny]
