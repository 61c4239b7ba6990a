# With Kueue, a job that starts only once all of its pods fit under one group of leaves, so that each rail crosses one
# switch. Railyard's agents set the label railyard.cni/leaf-group from what the switches say by LLDP.
apiVersion: kueue.x-k8s.io/v1beta2
kind: Topology
metadata:
  name: rails
spec:
  levels:
    - nodeLabel: railyard.cni/leaf-group
    - nodeLabel: kubernetes.io/hostname
---
apiVersion: kueue.x-k8s.io/v1beta2
kind: ResourceFlavor
metadata:
  name: rails
spec:
  nodeLabels: {railyard.cni/sriov: "true"}
  topologyName: rails
---
apiVersion: kueue.x-k8s.io/v1beta2
kind: ClusterQueue
metadata:
  name: training
spec:
  namespaceSelector: {}
  resourceGroups:
    - coveredResources: [nvidia.com/gpu, railyard.cni/rail0, railyard.cni/rail1]
      flavors:
        - name: rails
          resources:
            - {name: nvidia.com/gpu, nominalQuota: 1024}
            - {name: railyard.cni/rail0, nominalQuota: 512}
            - {name: railyard.cni/rail1, nominalQuota: 512}
---
apiVersion: kueue.x-k8s.io/v1beta2
kind: LocalQueue
metadata:
  name: training
spec:
  clusterQueue: training
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
  labels: {kueue.x-k8s.io/queue-name: training}
spec:
  completionMode: Indexed
  completions: 4
  parallelism: 4
  template:
    metadata:
      annotations:
        k8s.v1.cni.cncf.io/networks: rail0, rail1
        kueue.x-k8s.io/podset-required-topology: railyard.cni/leaf-group
    spec:
      restartPolicy: Never
      containers:
        - name: worker
          image: pytorch/pytorch
          command: [railyard, env, --, torchrun, --nproc-per-node, gpu, train.py]
          resources:
            limits:
              nvidia.com/gpu: "8"
              railyard.cni/rail0: "1"
              railyard.cni/rail1: "1"
