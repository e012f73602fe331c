# Three pods that start together, each with a NIC on the plane `data`.
apiVersion: v1
kind: Service
metadata:
  name: train
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app: train}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: train
spec:
  serviceName: train
  replicas: 3
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: train}
  template:
    metadata:
      labels: {app: train}
    spec:
      terminationGracePeriodSeconds: 1
      securityContext: {runAsNonRoot: true, runAsUser: 65532, seccompProfile: {type: RuntimeDefault}}
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions: [{key: belay.dev/plane-data, operator: NotIn, values: [down]}]
      initContainers:
        - name: belay-wait
          image: belay.invalid/belay:0.1.0
          args: [wait, --plane, data, --out, /etc/peers]
          securityContext: &restricted {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: belay-socket, mountPath: /run/belay, readOnly: true}
            - {name: belay-peers, mountPath: /etc/peers}
      containers:
        - name: main
          image: busybox
          command: [sh, -c, 'cat /etc/peers/hosts && exec sleep 2147483647']
          securityContext: *restricted
          volumeMounts: [{name: belay-peers, mountPath: /etc/peers, readOnly: true}]
      volumes:
        - {name: belay-socket, csi: {driver: csi.belay.dev, readOnly: true}}
        - {name: belay-peers, emptyDir: {}}
