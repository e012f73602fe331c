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
# One object for each claimed address of a plane. docs/addresses.md describes it.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: addressclaims.belay.dev
spec:
  group: belay.dev
  scope: Cluster
  names: {kind: AddressClaim, plural: addressclaims}
  versions:
    - name: v1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          type: object
          properties:
            spec: {type: object, x-kubernetes-preserve-unknown-fields: true}
      additionalPrinterColumns:
        - {name: Plane, type: string, jsonPath: .spec.plane}
        - {name: Namespace, type: string, jsonPath: .spec.member.namespace}
        - {name: Owner, type: string, jsonPath: .spec.member.name}
        - {name: Pod, type: string, jsonPath: .spec.holder.pod}
        - {name: Node, type: string, jsonPath: .spec.holder.node}
---
# Whoever may view a namespace may run `belay groups` there.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: belay-view
  labels: {rbac.authorization.k8s.io/aggregate-to-view: "true"}
rules:
  - {apiGroups: [belay.dev], resources: [peergroups, peergroupmembers], verbs: [get, list, watch]}
