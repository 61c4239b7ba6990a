apiVersion: v2
name: railyard
description: CNI plugins that give pods their own RDMA interfaces on multi-rail GPU clusters
version: 0.1.0
appVersion: 0.1.0
# Earlier ones lack the admission policy that holds an agent to its own labels.
kubeVersion: ">=1.30.0-0"
