apiVersion: v1
kind: Namespace
metadata:
  name: memprofd
  labels:
    # No stricter level allows hostPID. Run nothing else in this namespace.
    pod-security.kubernetes.io/enforce: privileged
    pod-security.kubernetes.io/audit: privileged
    pod-security.kubernetes.io/warn: privileged
