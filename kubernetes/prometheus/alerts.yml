# Use these in place of the rules for hosts. They need the DaemonSet's `group_by`, and a job named memprofd.
groups:
  - name: memprofd
    rules:
      # Using the heap's minimum ignores bursts. A single step up leaves the comparison before the
      # alert can fire.
      - alert: MemprofdHeapGrowing
        expr: >-
          min_over_time(memprofd_group_live_bytes[15m])
          - min_over_time(memprofd_group_live_bytes[15m] offset 30m)
          > 16 * 1024 * 1024
        for: 1h
        labels:
          severity: warning
        annotations:
          summary: >-
            The heap of {{ $labels.k8s_namespace_name }}/{{ $labels.service_name }}
            on {{ $labels.instance }} keeps growing
          description: >-
            It gained {{ $value | humanize1024 }}B in the last half hour.
            memprofd_group_site_live_bytes shows where it was allocated.

      # A busy process has no live bytes to compare. A cache that is still filling is a candidate too,
      # so the site must stay one. Few blocks may be behind it, so it may miss a snapshot.
      - alert: MemprofdLeakCandidate
        expr: max_over_time(memprofd_group_leak_candidate_bytes_per_second[3m]) > 1024
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: >-
            The memory of {{ $labels.k8s_namespace_name }}/{{ $labels.service_name }}
            on {{ $labels.instance }} grows, and may leak
          description: >-
            {{ $labels.site }} keeps roughly {{ $value | humanize1024 }}B a second.
            `memprofd attach PID --insert` in that node's memprofd pod measures it.

      # Each gap in the probing resets the live bytes, so the first rule misses a process that is just
      # over its budget. This one has the same rate, and waits until the others have had their turn.
      - alert: MemprofdLeakSuspect
        expr: >-
          max_over_time(memprofd_group_leak_suspect_bytes_per_second[5m]) > 16 * 1024 * 1024 / 1800
          unless ignoring (site, alertname, alertstate, severity)
          ALERTS{alertname=~"MemprofdHeapGrowing|MemprofdLeakCandidate", alertstate="firing"}
        for: 2h
        labels:
          severity: warning
        annotations:
          summary: >-
            The heap of {{ $labels.k8s_namespace_name }}/{{ $labels.service_name }}
            on {{ $labels.instance }} keeps growing
          description: "{{ $labels.site }} keeps {{ $value | humanize1024 }}B a second."

      # These two causes come from how a program manages its memory, which no operator can change.
      - alert: MemprofdLosingEvents
        expr: rate(memprofd_lost_events_total{cause!~"bulk_releases|uncounted_growth"}[5m]) > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: memprofd on {{ $labels.instance }} keeps losing events
          description: The cause is {{ $labels.cause }}. Profiles count each loss.

      # The budgets allow short bursts, so both rules take a mean.
      - alert: MemprofdProcessOverBudget
        expr: >-
          avg_over_time(memprofd_group_overhead_ratio[5m])
          > ignoring (k8s_namespace_name, service_name) group_left () 1.5 * memprofd_budget_ratio
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: >-
            memprofd slows {{ $labels.k8s_namespace_name }}/{{ $labels.service_name }}
            on {{ $labels.instance }} past its budget
          description: Probes take {{ $value | humanizePercentage }} of its time.

      - alert: MemprofdHostOverBudget
        expr: avg_over_time(memprofd_host_overhead_ratio[5m]) > 1.5 * memprofd_host_budget_ratio
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: memprofd costs {{ $labels.instance }} more than the node's budget
          description: The overhead is {{ $value | humanizePercentage }}.

      - alert: MemprofdCannotWrite
        expr: increase(memprofd_write_failures_total[10m]) > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: memprofd on {{ $labels.instance }} cannot write profiles
          description: Earlier files are kept. The pod's log has the reason, often a full disk.

      - alert: MemprofdDroppingProfiles
        expr: increase(memprofd_otlp_dropped_profiles_total[10m]) > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: memprofd on {{ $labels.instance }} keeps dropping profiles that it should send
          description: The cause is {{ $labels.cause }}. `memprofd status` has the last error.

      - alert: MemprofdDown
        expr: up{job="memprofd"} == 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: memprofd on {{ $labels.instance }} does not answer
          description: The other alerts cannot fire for this node.
