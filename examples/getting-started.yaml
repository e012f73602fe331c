# The job of docs/getting-started.md: three pods that print their peers. Unlike the other examples, it does not have
# Belay's init container yet. Apply it with: belay inject -f examples/getting-started.yaml | kubectl apply -f -
apiVersion: v1
kind: Service
metadata:
  name: hello
spec:
  clusterIP: None
  selector: {app: hello}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: hello
spec:
  serviceName: hello
  replicas: 3
  # The pods wait for each other, so Kubernetes must not start them one by one.
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: hello}
  template:
    metadata:
      labels: {app: hello}
    spec:
      terminationGracePeriodSeconds: 1
      securityContext: {runAsNonRoot: true, runAsUser: 65532, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: main
          image: busybox:1
          command: [sh, -c, 'cat /etc/peers/hosts && exec sleep 2147483647']
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
