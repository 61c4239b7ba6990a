# A training pod on both rails of two-rails.nad.yaml: it gets net1 and net2, each with its own RDMA device.
# It needs no privilege, but the container runtime needs LimitMEMLOCK=infinity, since RDMA pins its memory.
apiVersion: v1
kind: Pod
metadata:
  name: worker-0
  annotations:
    k8s.v1.cni.cncf.io/networks: rail0, rail1
spec:
  restartPolicy: Never
  containers:
    - name: worker
      image: pytorch/pytorch
      # `railyard` comes with the VFs. It points NCCL and UCX at them, and does not start the job without them.
      command: [railyard, env, --, torchrun, --nproc-per-node, gpu, train.py]
      env:
        - {name: NCCL_SOCKET_IFNAME, value: eth0}
      resources:
        limits:
          nvidia.com/gpu: "2"
          railyard.cni/rail0: "1"
          railyard.cni/rail1: "1"
      volumeMounts:
        - {name: shm, mountPath: /dev/shm}
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
        seccompProfile: {type: RuntimeDefault}
  volumes:
    - {name: shm, emptyDir: {medium: Memory}}
