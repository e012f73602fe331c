# How `belay power` switches a node off: with fence_ipmilan, through the node's BMC. Give it the BMCs' login, and give
# each node the address of its own BMC:
#   kubectl -n belay-power create secret generic bmc --from-literal username=USER --from-literal password=PASSWORD
#   kubectl apply -f power-template.yaml
#   kubectl annotate node NAME fencing/enabled=true fencing/id=ADDRESS
apiVersion: v1
kind: PodTemplate
metadata:
  name: fencing
  namespace: belay-power
template:
  spec:
    restartPolicy: OnFailure
    automountServiceAccountToken: false
    # Root on the node of this pod can read the password, so keep it to the nodes that may run the controller.
    affinity:
      nodeAffinity:
        requiredDuringSchedulingIgnoredDuringExecution:
          nodeSelectorTerms:
            - matchExpressions: [{key: node-role.kubernetes.io/control-plane, operator: Exists}]
            - matchExpressions: [{key: node-restriction.kubernetes.io/belay-power, operator: Exists}]
    tolerations:
      - {key: node-role.kubernetes.io/control-plane, operator: Exists}
    securityContext: {runAsNonRoot: true, runAsUser: 65532, seccompProfile: {type: RuntimeDefault}}
    containers:
      - name: fence
        # Any image with the packages fence-agents and ipmitool will do.
        image: ghcr.io/kvaps/kube-fencing-agents:v2.4.0
        # It must succeed only once the machine is off. With `--action=off`, it asks the BMC until that says so.
        command:
          - fence_ipmilan
          - --action=off
          - --lanplus
          # Some BMCs take only suite 17. Others do not answer when ipmitool asks which they take.
          - --cipher=3
          - --ip=$(FENCING_ID)
          - --username=$(BMC_USERNAME)
          - --password=$(BMC_PASSWORD)
        env:
          - name: FENCING_NODE
            valueFrom: {fieldRef: {fieldPath: "metadata.annotations['fencing/node']"}}
          - name: FENCING_ID
            valueFrom: {fieldRef: {fieldPath: "metadata.annotations['fencing/id']"}}
          - name: BMC_USERNAME
            valueFrom: {secretKeyRef: {name: bmc, key: username}}
          - name: BMC_PASSWORD
            valueFrom: {secretKeyRef: {name: bmc, key: password}}
        securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
