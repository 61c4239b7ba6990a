# What each service account may do: a Role in the Leases' namespace, and a ClusterRole.
railyard-plugins:
  Role:
    - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, list, create, update, delete]}
  ClusterRole:
    # For ToRs that match by node labels.
    - {apiGroups: [""], resources: [nodes], verbs: [get]}
railyard-agent:
  Role:
    - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, list, watch, create, update, delete]}
    - {apiGroups: [""], resources: [serviceaccounts/token], resourceNames: [railyard-plugins], verbs: [create]}
  ClusterRole:
    # For the cluster sweep: which nodes are out of service, and whether their pods are gone.
    - {apiGroups: [""], resources: [nodes], verbs: [get, list, watch]}
    - {apiGroups: [""], resources: [pods], verbs: [get]}
    - {apiGroups: [events.k8s.io], resources: [events], verbs: [create, patch]}
