apiVersion: v1
kind: ConfigMap
metadata:
  name: belay-power
  namespace: belay-power
data:
  # How many nodes may be switched off at a time: a percentage, or a number in quotes. An edit takes effect at once.
  budget: 10%
