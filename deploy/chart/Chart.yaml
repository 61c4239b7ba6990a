apiVersion: v2
name: railyard
description: CNI plugins that give pods their own RDMA interfaces on multi-rail GPU clusters
version: 0.1.0
appVersion: 0.1.0
