# For a Prometheus that runs in the cluster, and may list and watch the pods of the namespace memprofd.
rule_files: [alerts.yml]
scrape_configs:
  - job_name: memprofd
    kubernetes_sd_configs:
      - role: pod
        namespaces:
          names: [memprofd]
    relabel_configs:
      - source_labels: [__meta_kubernetes_pod_label_app_kubernetes_io_name, __meta_kubernetes_pod_container_port_name]
        regex: memprofd;metrics
        action: keep
      # A series then outlasts the pod, which a rollout replaces.
      - source_labels: [__meta_kubernetes_pod_node_name]
        target_label: instance
