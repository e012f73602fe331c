# Confines an agent to the AddressClaims that it may change. docs/security.md lists what these policies allow.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: belay-claims
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {operations: [CREATE, UPDATE, DELETE], apiGroups: [belay.dev], apiVersions: ["*"], resources: [addressclaims]}
  matchConditions:
    - name: is-an-agent
      expression: |-
        request.userInfo.username == 'system:serviceaccount:belay-system:belay' ||
        (has(request.userInfo.groups) && 'belay:agents' in request.userInfo.groups)
  variables:
    - name: me
      expression: |-
        request.userInfo.username.startsWith('belay:node:') ? request.userInfo.username.substring(11) :
        request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([''])[0]
    - {name: after, expression: dyn(object)}
    - {name: before, expression: dyn(oldObject)}
    - name: holder
      expression: "request.operation == 'DELETE' ? '' : string(variables.after.?spec.?holder.?node.orValue(''))"
    - name: oldHolder
      expression: "request.operation == 'CREATE' ? '' : string(variables.before.?spec.?holder.?node.orValue(''))"
  validations:
    - message: a Belay agent may claim an address only for its own node, and give up only its own node's
      reason: Forbidden
      expression: "variables.me in ['', variables.holder != '' ? variables.holder : variables.oldHolder]"
    # The label leads to the policy below.
    - message: a Belay agent may not take an address that another node holds
      reason: Forbidden
      expression: |-
        variables.holder == '' || variables.oldHolder in ['', variables.holder] ||
        'belay.dev/taken-over' in variables.after.metadata.?labels.orValue({})
    # With either, Kubernetes would delete a claim that is held, or keep one that has been given up.
    - message: a Belay agent may give a claim no owner and no finalizer
      reason: Forbidden
      expression: |-
        request.operation == 'DELETE' ||
        (!has(variables.after.metadata.ownerReferences) && !has(variables.after.metadata.finalizers))
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: belay-claims
spec:
  policyName: belay-claims
  validationActions: [Deny]
---
# This runs once for each Node, so only the few writes that have the label reach it. A deleted Node objects to nothing.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: belay-claim-takeover
spec:
  failurePolicy: Fail
  paramKind: {apiVersion: v1, kind: Node}
  matchConstraints:
    objectSelector:
      matchExpressions: [{key: belay.dev/taken-over, operator: Exists}]
    resourceRules:
      - {operations: [UPDATE], apiGroups: [belay.dev], apiVersions: ["*"], resources: [addressclaims]}
  variables:
    - {name: old, expression: "dyn(dyn(oldObject).?spec.?holder.orValue({}))"}
    - {name: boot, expression: "string(variables.old.?bootID.orValue(''))"}
  validations:
    - message: an address may be taken from a node only once that has been fenced, has rebooted, or has been deleted
      reason: Forbidden
      expression: |-
        variables.old.?node.orValue('') != params.metadata.name ||
        dyn(object).?spec.?holder.?node.orValue('') in ['', string(params.metadata.name)] ||
        !(params.?status.?nodeInfo.?bootID.orValue('') in ['', string(variables.boot)]) ||
        params.spec.?taints.orValue([]).exists(t, t.key == 'belay.dev/fenced' && t.?value.orValue('') == variables.boot) ||
        params.metadata.?annotations[?'belay.dev/taint'].orValue('').contains('"' + variables.boot + '"')
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: belay-claim-takeover
spec:
  policyName: belay-claim-takeover
  validationActions: [Deny]
  paramRef:
    selector: {}
    parameterNotFoundAction: Deny
