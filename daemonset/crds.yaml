# What agents store about a group of pods. docs/run.md describes both kinds. Each object goes with its owner.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: peergroups.belay.dev
spec:
  group: belay.dev
  scope: Namespaced
  names: {kind: PeerGroup, plural: peergroups}
  versions:
    - name: v1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          type: object
          properties:
            spec: {type: object, x-kubernetes-preserve-unknown-fields: true}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: peergroupmembers.belay.dev
spec:
  group: belay.dev
  scope: Namespaced
  names: {kind: PeerGroupMember, plural: peergroupmembers}
  versions:
    - name: v1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          type: object
          properties:
            spec: {type: object, x-kubernetes-preserve-unknown-fields: true}
---
# Whoever may view a namespace may run `belay groups` there.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: belay-view
  labels: {rbac.authorization.k8s.io/aggregate-to-view: "true"}
rules:
  - {apiGroups: [belay.dev], resources: [peergroups, peergroupmembers], verbs: [get, list, watch]}
