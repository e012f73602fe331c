# One group of five pods: a driver, and two Jobs of two workers. JobSet makes the Service.
apiVersion: jobset.x-k8s.io/v1alpha2
kind: JobSet
metadata:
  name: train
spec:
  replicatedJobs:
    - name: driver
      replicas: 1
      template:
        spec:
          completions: 1
          parallelism: 1
          template: &pod
            spec:
              terminationGracePeriodSeconds: 1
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
                  command: [sh, -c, 'cat /etc/peers/env && exec sleep 2147483647']
                  securityContext: *restricted
                  volumeMounts: [{name: belay-peers, mountPath: /etc/peers, readOnly: true}]
              volumes:
                - {name: belay-socket, csi: {driver: csi.belay.dev, readOnly: true}}
                - {name: belay-peers, emptyDir: {}}
    - name: workers
      replicas: 2
      template:
        spec:
          completions: 2
          parallelism: 2
          template: *pod
