# Lets a pod mount the agent's socket without hostPath, which the baseline and restricted Pod Security levels forbid.
apiVersion: storage.k8s.io/v1
kind: CSIDriver
metadata:
  name: csi.belay.dev
spec:
  attachRequired: false
  volumeLifecycleModes: [Ephemeral]
  # Every pod of the node shares the folder, so no pod's fsGroup may be applied to it.
  fsGroupPolicy: None
