# Two groups, each of a leader and a worker, behind the one Service that LeaderWorkerSet makes.
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  name: serve
spec:
  replicas: 2
  leaderWorkerTemplate:
    size: 2
    # The leader uses this template too, unless there is a leaderTemplate.
    workerTemplate:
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
