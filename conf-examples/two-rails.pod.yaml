# A pod on both rails of two-rails.nad.yaml: it gets net1 and net2, each with its own RDMA device.
apiVersion: v1
kind: Pod
metadata:
  name: worker-0
  annotations:
    k8s.v1.cni.cncf.io/networks: rail0, rail1
spec:
  containers:
    - name: worker
      image: debian:12
      command: [sleep, infinity]
      securityContext:
        capabilities:
          add: [IPC_LOCK] # RDMA pins the memory that it registers
      resources:
        limits:
          example.com/rail0: "1"
          example.com/rail1: "1"
