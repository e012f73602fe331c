# Three pods that count steps together, with nothing of Belay in them. Each step goes once round a ring of TCP
# connections, so all ranks block if one is lost. To give them their peers, and make them survive that, run:
#   belay inject --run -f counter.yaml | kubectl apply -f -
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: checkpoints
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 1Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: count
spec:
  clusterIP: None
  selector: {app: count}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: count
spec:
  serviceName: count
  replicas: 3
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: count}
  template:
    metadata:
      labels: {app: count}
    spec:
      securityContext: {runAsNonRoot: true, runAsUser: 65532, fsGroup: 65532, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: main
          image: busybox
          command:
            - sh
            - -c
            - |
              next=$(sed -n "$(((BELAY_RANK + 1) % BELAY_SIZE + 1))s/ .*//p" /etc/peers/hosts)
              # Steps come in from the rank before, and go out on descriptor 3 to the next.
              exec < <(nc -l -p 29500 < <(sleep 2147483647))
              exec 3> >(until nc -w 1 "$next" 29500 2>/dev/null; do sleep 0.05; done)
              cd /checkpoints
              saved=$(cat step 2>/dev/null || echo 0)
              echo "rank $BELAY_RANK starts from checkpoint $saved"
              [ "$BELAY_RANK" = 0 ] && echo $((saved + 1)) >&3
              while read -r step; do
                echo "step $step"
                if [ "$BELAY_RANK" = 0 ]; then
                  [ $((step % 5)) = 0 ] && echo "$step" >step.new && mv step.new step
                  step=$((step + 1))
                  sleep 0.2
                fi
                echo "$step" >&3
              done
              exit 1
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts: [{name: checkpoints, mountPath: /checkpoints}]
      volumes:
        - {name: checkpoints, persistentVolumeClaim: {claimName: checkpoints}}
