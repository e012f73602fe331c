# Three servers on the plane `data`. One whose plane is down leaves the clients' Service, and stays known to its peers.
apiVersion: v1
kind: Service
metadata:
  name: store-peers
spec:
  clusterIP: None
  # Peers must resolve each other before they are ready. This makes the Service ignore readiness, and so the gate.
  publishNotReadyAddresses: true
  selector: {app: store}
---
apiVersion: v1
kind: Service
metadata:
  name: store
spec:
  selector: {app: store}
  ports: [{name: http, port: 80, targetPort: 8080}]
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: store
spec:
  serviceName: store-peers
  replicas: 3
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: store}
  template:
    metadata:
      labels: {app: store}
    spec:
      readinessGates: [{conditionType: belay.dev/network-ready}]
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
          command: [httpd, -f, -p, "8080", -h, /etc/peers]
          securityContext: *restricted
          volumeMounts: [{name: belay-peers, mountPath: /etc/peers, readOnly: true}]
      volumes:
        - {name: belay-socket, csi: {driver: csi.belay.dev, readOnly: true}}
        - {name: belay-peers, emptyDir: {}}
