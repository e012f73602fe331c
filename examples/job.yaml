# An Indexed Job of three pods. In place of the echo, a training image would run: exec torchrun train.py
apiVersion: v1
kind: Service
metadata:
  name: train
spec:
  clusterIP: None
  selector: {batch.kubernetes.io/job-name: train}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  completions: 3
  parallelism: 3
  template:
    spec:
      subdomain: train
      restartPolicy: Never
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
          command: [sh, -c, '. /etc/peers/env && echo "node $PET_NODE_RANK of $PET_NNODES, master $PET_MASTER_ADDR"']
          securityContext: *restricted
          volumeMounts: [{name: belay-peers, mountPath: /etc/peers, readOnly: true}]
      volumes:
        - {name: belay-socket, csi: {driver: csi.belay.dev, readOnly: true}}
        - {name: belay-peers, emptyDir: {}}
