# One NAD per rail serves every rack: the IPAM picks the ToR from the address of the VF's PF.
# The two differ only in the resource that their VF comes from: see two-rails.devices.json.
# Each VF keeps its address, so a job starts without asking the API server. Each range needs an address for every VF.
apiVersion: k8s.cni.cncf.io/v1
kind: NetworkAttachmentDefinition
metadata:
  name: rail0
  annotations:
    k8s.v1.cni.cncf.io/resourceName: railyard.cni/rail0
spec:
  config: |
    {
      "cniVersion": "1.0.0",
      "name": "rail0",
      "plugins": [
        {
          "type": "cni-sriov-rdma",
          "ipam": {
            "type": "ipam-whereabouts-rs",
            "reserve": "device",
            "tors": [
              {"name": "tor-a", "rail": "rail0", "range": "192.168.8.0/24", "gateway": "192.168.8.30", "exclude": ["192.168.8.0/27", "192.168.8.32/32"]},
              {"name": "tor-b", "rail": "rail1", "range": "192.168.9.0/24", "gateway": "192.168.9.30", "exclude": ["192.168.9.0/27", "192.168.9.32/32"]}
            ]
          }
        },
        {"type": "cni-sbr"}
      ]
    }
---
apiVersion: k8s.cni.cncf.io/v1
kind: NetworkAttachmentDefinition
metadata:
  name: rail1
  annotations:
    k8s.v1.cni.cncf.io/resourceName: railyard.cni/rail1
spec:
  config: |
    {
      "cniVersion": "1.0.0",
      "name": "rail1",
      "plugins": [
        {
          "type": "cni-sriov-rdma",
          "ipam": {
            "type": "ipam-whereabouts-rs",
            "reserve": "device",
            "tors": [
              {"name": "tor-a", "rail": "rail0", "range": "192.168.8.0/24", "gateway": "192.168.8.30", "exclude": ["192.168.8.0/27", "192.168.8.32/32"]},
              {"name": "tor-b", "rail": "rail1", "range": "192.168.9.0/24", "gateway": "192.168.9.30", "exclude": ["192.168.9.0/27", "192.168.9.32/32"]}
            ]
          }
        },
        {"type": "cni-sbr"}
      ]
    }
