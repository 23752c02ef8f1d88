apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: memprofd
  namespace: memprofd
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: memprofd
  jobLabel: app.kubernetes.io/name
  podMetricsEndpoints:
    - port: metrics
      relabelings:
        # A series then outlasts the pod, which a rollout replaces.
        - sourceLabels: [__meta_kubernetes_pod_node_name]
          targetLabel: instance
        - action: labeldrop
          regex: pod
