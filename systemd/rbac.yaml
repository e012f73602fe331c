# Gives agents that run under systemd the roles of daemonset/rbac.yaml. Each is the user belay:node:NAME.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: belay-systemd
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: belay}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "belay:agents"}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: belay-systemd
  namespace: belay-system
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: belay}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "belay:agents"}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: belay-systemd
  namespace: kube-node-lease
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: belay}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "belay:agents"}
