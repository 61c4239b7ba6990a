# A NAD as it is written for sriov, whereabouts and sbr, with the plugins' names and the kubeconfig's path changed.
apiVersion: k8s.cni.cncf.io/v1
kind: NetworkAttachmentDefinition
metadata:
  name: single-rail
  annotations:
    k8s.v1.cni.cncf.io/resourceName: example.com/rail0
spec:
  config: |
    {
      "cniVersion": "0.3.1",
      "name": "single-rail",
      "plugins": [
        {
          "type": "cni-sriov-rdma",
          "vlan": 0,
          "vlanQoS": 0,
          "ipam": {
            "type": "ipam-whereabouts-rs",
            "datastore": "kubernetes",
            "kubernetes": {"kubeconfig": "/etc/cni/net.d/railyard.d/railyard.kubeconfig"},
            "log_file": "/tmp/whereabouts.log",
            "log_level": "debug",
            "range": "192.168.8.0/24",
            "exclude": ["192.168.8.0/27", "192.168.8.32/32"]
          }
        },
        {"type": "cni-sbr"}
      ]
    }
