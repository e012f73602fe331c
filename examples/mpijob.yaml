# Two workers, and a launcher that waits for them. mpi-operator makes the Service.
# With an MPI image, the workers run sshd and the launcher runs the mpirun command in docs/launchers.md.
apiVersion: kubeflow.org/v2beta1
kind: MPIJob
metadata:
  name: train
spec:
  slotsPerWorker: 4
  # With true, the launcher is rank 0 and is in the hostfile.
  runLauncherAsWorker: false
  mpiReplicaSpecs:
    Launcher:
      replicas: 1
      template: &pod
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
              command: [sh, -c, 'cat /etc/peers/hostfile && exec sleep 2147483647']
              securityContext: *restricted
              volumeMounts: [{name: belay-peers, mountPath: /etc/peers, readOnly: true}]
          volumes:
            - {name: belay-socket, csi: {driver: csi.belay.dev, readOnly: true}}
            - {name: belay-peers, emptyDir: {}}
    Worker:
      replicas: 2
      template: *pod
