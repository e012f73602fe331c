apiVersion: v1
kind: ServiceAccount
metadata:
  name: belay-power
  namespace: belay-power
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: belay-power
rules:
  # Record a fence on the Node, and taint it.
  - {apiGroups: [""], resources: [nodes], verbs: [get, list, watch, patch]}
  # See whether a node has pods to fail over, and end them once it is off.
  - {apiGroups: [""], resources: [pods], verbs: [get, list, delete]}
  - {apiGroups: [""], resources: [pods/status], verbs: [patch]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
  # This namespace's UID stands for the cluster.
  - {apiGroups: [""], resources: [namespaces], resourceNames: [kube-system], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: belay-power
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: belay-power}
subjects:
  - {kind: ServiceAccount, name: belay-power, namespace: belay-power}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: belay-power
  namespace: belay-power
rules:
  # The leader's Lease, and the budget's slots. RBAC cannot limit `create` to a name.
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [belay-power, belay-power-budget], verbs: [get, patch]}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [belay-power], verbs: [get]}
  - {apiGroups: [""], resources: [podtemplates], verbs: [get, list, watch]}
  - {apiGroups: [batch], resources: [jobs], verbs: [get, list, create, patch, delete]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: belay-power
  namespace: belay-power
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: belay-power}
subjects:
  - {kind: ServiceAccount, name: belay-power, namespace: belay-power}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: belay-power
  namespace: belay-system
rules:
  # Follow the agents' Leases, and mark that of a node that is off Fenced.
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, list, watch, patch]}
  # Ask a node's guardians whether they hear it.
  - {apiGroups: [""], resources: [secrets], resourceNames: [belay-key], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: belay-power
  namespace: belay-system
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: belay-power}
subjects:
  - {kind: ServiceAccount, name: belay-power, namespace: belay-power}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: belay-power
  namespace: kube-node-lease
rules:
  # A node whose kubelet renews is not lost.
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: belay-power
  namespace: kube-node-lease
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: belay-power}
subjects:
  - {kind: ServiceAccount, name: belay-power, namespace: belay-power}
