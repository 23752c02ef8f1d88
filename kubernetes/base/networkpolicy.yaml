# The metrics have no authentication, and name the executables and functions of every pod.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: memprofd
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: memprofd
  policyTypes: [Ingress]
  ingress:
    - from:
        # The namespace in which Prometheus runs.
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: monitoring
      ports:
        - port: metrics
