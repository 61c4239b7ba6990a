image:
  # Where you pushed the image that `deploy/build` makes.
  repository: railyard
  # Empty for the chart's own version.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []
  # The architectures that the image has. Nodes of any other get no agent.
  architectures: [amd64, arm64]

# The nodes' directory of CNI plugins. Empty for that of OpenShift, k3s or GKE, and on any other cluster /opt/cni/bin.
binDir: ""

# Names of upstream plugins to take over, so that existing NADs run unchanged: sriov, rdma, ib-sriov, host-device, sbr,
# whereabouts. Before adding whereabouts on a cluster that uses it, read docs/migrate.md.
upstreamNames: []

# How agents prepare their nodes at each boot: see docs/install.md. Empty, to leave the NICs as they are. An example:
#   - {nodeSelector: {example.com/gpus: "8"}, pfs: [ens1f0, ens2f0], vfs: 4, mtu: 9000, rdmaMode: exclusive}
prepare: []

devicePlugin:
  # Off, to keep another device plugin.
  enabled: true
  # The device config of docs/device-config.md: its keys, or with --set-file its JSON. Empty offers railyard.cni/PF.
  config:
  # The kubelet's --root-dir.
  kubeletRoot: /var/lib/kubelet

# Dynamic Resource Allocation, from Kubernetes 1.34: see docs/dra.md.
dra:
  # Whether nodes give out the device config's devices to claims, in place of the device plugin.
  enabled: false
  # The labels of the nodes that do. The others keep the device plugin. Empty for every node.
  nodeSelector: {}
  # The networks that agents attach without Multus, by name. Each is a conflist, or with --set-file its JSON.
  networks: {}
  # The namespaces that get the claim template all-rails. They must exist.
  claimNamespaces: [default]

# Take Railyard off every node, in place of running its agent. Set it before `helm uninstall`: see docs/install.md.
uninstall: false

# Whether each agent labels its Node with its rails.
nodeLabels: true

# Whether the agents probe each other on the rails, and withhold the devices of a port that fails: see docs/fabric.md.
railProbe: true

# Whether a node may write only its own Leases. It has no effect before Kubernetes 1.31.
confineNodes: true

# The plugins' share of each API server's concurrent requests, beside Kubernetes' own 245 shares. 0 for no priority level.
apiPriorityShares: 40

# How long the plugins' token lasts. Pods still start for two thirds of this after the agent has stopped.
tokenLifetime: 48h

# The API server's address, where nodes cannot reach the `kubernetes` Service.
apiServer:
  host: ""
  port: 6443

# The port of /metrics, /healthz and /readyz, on each node and in the controller's pod.
metricsPort: 9478

# A PodMonitor and alert rules for the Prometheus Operator, and a dashboard for Grafana's sidecar: see docs/operate.md.
monitoring:
  enabled: false
  # The labels by which your Prometheus selects them, such as {release: kube-prometheus-stack}.
  labels: {}
  # Where you publish the directory docs, for the alerts' links to their runbooks.
  docsUrl: docs

# More arguments for `railyard agent`.
agentArguments: []

nodeSelector:
  kubernetes.io/os: linux
tolerations:
  - operator: Exists
priorityClassName: system-node-critical
resources:
  requests: {cpu: 10m, memory: 32Mi}
  limits: {memory: 256Mi}

controller:
  # More arguments for `railyard controller`.
  arguments: []
  nodeSelector:
    kubernetes.io/os: linux
  tolerations:
    - {key: node-role.kubernetes.io/control-plane, effect: NoSchedule}
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  resources:
    requests: {cpu: 10m, memory: 64Mi}
    limits: {memory: 512Mi}
