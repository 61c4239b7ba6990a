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
    # For choosing the one agent that sweeps the cluster. A create cannot be limited to a name.
    - {apiGroups: [""], resources: [configmaps], verbs: [create]}
    - {apiGroups: [""], resources: [configmaps], resourceNames: [railyard-coordinator], verbs: [list, watch, update]}
  ClusterRole:
    # For the ToRs, the usage of their ranges, and the address spaces in which the PFs' addresses are excluded.
    - {apiGroups: [k8s.cni.cncf.io], resources: [network-attachment-definitions], verbs: [list, watch]}
    # For `install`, which replaces whereabouts only once a migration has begun.
    - apiGroups: [admissionregistration.k8s.io]
      resources: [validatingadmissionpolicies]
      resourceNames: [railyard-migration]
      verbs: [get]
    # For its own Node's labels; and for the cluster sweep, which nodes are out of service and which pods are gone.
    - {apiGroups: [""], resources: [nodes], verbs: [get, list, watch]}
    - {apiGroups: [""], resources: [pods], verbs: [get]}
    - {apiGroups: [events.k8s.io], resources: [events], verbs: [create, patch]}
