apiVersion: v2
name: belay
description: Peer discovery, secondary NICs, heartbeats and self-fencing for Kubernetes nodes
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
