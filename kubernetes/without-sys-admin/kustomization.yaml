# For nodes with Linux 6.6 or later, and kernel.perf_event_paranoid at 2 or lower.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - patch: |-
      apiVersion: apps/v1
      kind: DaemonSet
      metadata:
        name: memprofd
      spec:
        template:
          spec:
            containers:
              - name: memprofd
                securityContext:
                  capabilities:
                    add: [BPF, PERFMON, CHECKPOINT_RESTORE, SYS_PTRACE, DAC_OVERRIDE, SYS_NICE, IPC_LOCK]
