# A PyTorch job of three pods, with nothing of Belay in it. To make it survive the loss of a node, run:
#   belay inject --run -f pytorch.yaml | kubectl apply -f -
# Name your own image. Its train.py must save checkpoints in /checkpoints, and load the latest when it starts.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: checkpoints
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 1Gi}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  completions: 3
  parallelism: 3
  # A pod that is lost with its node does not count towards backoffLimit.
  podFailurePolicy:
    rules: [{action: Ignore, onPodConditions: [{type: DisruptionTarget}]}]
  template:
    metadata:
      labels: {app: train}
    spec:
      restartPolicy: Never
      securityContext: {runAsNonRoot: true, runAsUser: 65532, fsGroup: 65532, seccompProfile: {type: RuntimeDefault}}
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels: {app: train}
      containers:
        - name: main
          image: registry.example.com/team/train:1
          command: [torchrun, --nproc-per-node=1, train.py]
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts: [{name: checkpoints, mountPath: /checkpoints}]
      volumes:
        - {name: checkpoints, persistentVolumeClaim: {claimName: checkpoints}}
