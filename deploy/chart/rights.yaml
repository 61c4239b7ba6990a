# What each service account may do: a Role in the Leases' namespace, and a ClusterRole.
railyard-plugins:
  Role:
    - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, list, create, update, delete]}
  ClusterRole:
    # For ToRs that match by node labels.
    - {apiGroups: [""], resources: [nodes], verbs: [get]}
railyard-agent:
  Role:
    - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, list, create, update, delete]}
    - {apiGroups: [""], resources: [serviceaccounts/token], resourceNames: [railyard-plugins], verbs: [create]}
    # For the index of its node's Leases, and the networks of claims.
    - {apiGroups: [""], resources: [configmaps], verbs: [list, watch]}
    # For the report of its node's ports. The policy railyard-ports spares every other ConfigMap.
    - {apiGroups: [""], resources: [configmaps], verbs: [create, patch, delete]}
  ClusterRole:
    # For the ToRs, and the address spaces in which the PFs' addresses are excluded.
    - {apiGroups: [k8s.cni.cncf.io], resources: [network-attachment-definitions], verbs: [list, watch]}
    # For `install`, which replaces whereabouts only once a migration has begun, and binds the token to the Node
    # where nodes are confined.
    - apiGroups: [admissionregistration.k8s.io]
      resources: [validatingadmissionpolicies]
      resourceNames: [railyard-migration, railyard-leases]
      verbs: [get]
    # For its own Node's labels, and for `doctor`, which compares all Nodes' resources.
    - {apiGroups: [""], resources: [nodes], verbs: [get, list, watch]}
    # For whether the pod of an imported Lease has ended, the variables that a claim's pod sets, and `doctor`.
    - {apiGroups: [""], resources: [pods], verbs: [get]}
    - {apiGroups: [events.k8s.io], resources: [events], verbs: [create, patch]}
    # For DRA, also after it is switched off, while pods still have claims. The policy railyard-dra narrows the writes.
    - {apiGroups: [resource.k8s.io], resources: [deviceclasses], verbs: [list, watch]}
    - {apiGroups: [resource.k8s.io], resources: [resourceslices], verbs: [list, watch, create, patch, delete]}
    - {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [get]}
    - {apiGroups: [resource.k8s.io], resources: [resourceclaims/status], verbs: [patch]}
    # Kubernetes 1.36 and later ask for this too.
    - apiGroups: [resource.k8s.io]
      resources: [resourceclaims/driver]
      resourceNames: [railyard.cni]
      verbs: ["associated-node:patch"]
railyard-controller:
  Role:
    - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, list, watch, update, delete]}
    # For the indexes of the nodes' Leases, which the account owns, and the peers in the reports of their ports.
    # The policy railyard-indexes spares other ConfigMaps.
    - {apiGroups: [""], resources: [configmaps], verbs: [list, watch, create, patch, delete]}
    - {apiGroups: [""], resources: [serviceaccounts], resourceNames: [railyard-controller], verbs: [get]}
  ClusterRole:
    # For the usage of the ranges.
    - {apiGroups: [k8s.cni.cncf.io], resources: [network-attachment-definitions], verbs: [list, watch]}
    - {apiGroups: [resource.k8s.io], resources: [deviceclasses], verbs: [list, watch]}
    # For which nodes are out of service, and which pods are gone.
    - {apiGroups: [""], resources: [nodes], verbs: [get, list, watch]}
    - {apiGroups: [""], resources: [pods], verbs: [get]}
    - {apiGroups: [events.k8s.io], resources: [events], verbs: [create, patch]}
