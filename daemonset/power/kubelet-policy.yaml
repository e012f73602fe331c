# Kubernetes lets a kubelet write any annotation on its own Node. With fencing/id, root on a worker could have another
# machine switched off. Agents are kept from the same annotations by ../agent-policy.yaml.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: belay-power-kubelet-nodes
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {operations: [CREATE, UPDATE], apiGroups: [""], apiVersions: [v1], resources: [nodes, nodes/status]}
  matchConditions:
    - name: is-a-kubelet
      expression: "has(request.userInfo.groups) && 'system:nodes' in request.userInfo.groups"
  variables:
    - {name: create, expression: "request.operation == 'CREATE'"}
    - {name: after, expression: dyn(object.metadata)}
    - {name: before, expression: "variables.create ? dyn({}) : dyn(oldObject.metadata)"}
    - {name: annotations, expression: "variables.after.?annotations.orValue({})"}
    - {name: oldAnnotations, expression: "variables.before.?annotations.orValue({})"}
  validations:
    - message: a kubelet may not set, change or remove an annotation that begins with fencing/ or power.belay.dev/
      reason: Forbidden
      expression: |-
        [variables.annotations, variables.oldAnnotations].all(side, side.all(k,
          !(k.startsWith('fencing/') || k.startsWith('power.belay.dev/')) ||
          variables.annotations[?k] == variables.oldAnnotations[?k]))
    - message: a kubelet may set the label fencing/mode only when it registers its Node
      reason: Forbidden
      expression: "variables.create || variables.after.?labels[?'fencing/mode'] == variables.before.?labels[?'fencing/mode']"
    # The garbage collector deletes a Node whose owner is missing. The kubelet could then register it afresh, rid of its
    # annotations and taints. NodeRestriction refuses this only in recent releases.
    - message: a kubelet may not change the owners of its Node
      reason: Forbidden
      expression: "variables.create || variables.after.?ownerReferences.orValue([]) == variables.before.?ownerReferences.orValue([])"
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: belay-power-kubelet-nodes
spec:
  policyName: belay-power-kubelet-nodes
  validationActions: [Deny]
---
# A kubelet may create a mirror pod in any namespace, with any labels and status. Here it could pose as a Job's pod.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: belay-power-kubelet-pods
spec:
  failurePolicy: Fail
  matchConstraints:
    namespaceSelector:
      matchLabels: {kubernetes.io/metadata.name: belay-power}
    resourceRules:
      - {operations: [CREATE], apiGroups: [""], apiVersions: [v1], resources: [pods]}
  validations:
    - message: a kubelet may not create a pod in the namespace belay-power
      reason: Forbidden
      expression: "!has(request.userInfo.groups) || !('system:nodes' in request.userInfo.groups)"
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: belay-power-kubelet-pods
spec:
  policyName: belay-power-kubelet-pods
  validationActions: [Deny]
