# Run with `promtool test rules`. Each test has series that must fire and series that must not.
rule_files:
  - alerts.yml

tests:
  - name: a leak fires, and a flat heap, one step, bursts and a trickle do not
    interval: 5m
    input_series:
      - series: memprofd_live_bytes{instance="a", exe="/leak", unit="leak.service"}
        values: 0+5242880x36
      - series: memprofd_live_bytes{instance="a", exe="/flat"}
        values: 1e9x36
      - series: memprofd_live_bytes{instance="a", exe="/step"}
        values: 0x14 1e9x21
      - series: memprofd_live_bytes{instance="a", exe="/bursts"}
        values: 0 1e9 0 2e9 0 3e9 0 4e9 0 5e9 0 6e9 0 7e9 0 8e9 0 9e9 0 10e9 0 11e9 0 12e9 0 13e9
      - series: memprofd_live_bytes{instance="a", exe="/trickle"}
        values: 0+1048576x36
    alert_rule_test:
      - alertname: MemprofdHeapGrowing
        eval_time: 1h
        exp_alerts: []
      - alertname: MemprofdHeapGrowing
        eval_time: 1h55m
        exp_alerts:
          - exp_labels: { severity: warning, instance: a, exe: /leak, unit: leak.service }
            exp_annotations:
              summary: The heap of /leak on a keeps growing
              description: >-
                It gained 30MiB in the last half hour.
                memprofd_site_live_bytes shows where it was allocated.

  - name: a lasting candidate fires though it misses a snapshot, and a cache that fills and a trickle do not
    interval: 1m
    input_series:
      - series: memprofd_leak_candidate_bytes_per_second{instance="a", exe="/leak", site="copy a.c:7"}
        values: 102400x8 stale 102400x20
      - series: memprofd_leak_candidate_bytes_per_second{instance="a", exe="/cache", site="fill"}
        values: _x6 1e6x9 stale
      - series: memprofd_leak_candidate_bytes_per_second{instance="a", exe="/trickle", site="note"}
        values: 500x30
    alert_rule_test:
      - alertname: MemprofdLeakCandidate
        eval_time: 14m
        exp_alerts: []
      - alertname: MemprofdLeakCandidate
        eval_time: 21m
        exp_alerts:
          - exp_labels: { severity: warning, instance: a, exe: /leak, site: "copy a.c:7" }
            exp_annotations:
              summary: The memory of /leak on a grows, and may leak
              description: >-
                copy a.c:7 keeps roughly 100kiB a second.
                `memprofd attach PID --insert` measures it.

  - name: a lasting suspect fires if gaps hide its growth, but not twice, nor for a cache or a trickle
    interval: 5m
    input_series:
      - series: memprofd_live_bytes{instance="a", exe="/gaps"}
        values: 3e7x36
      - series: memprofd_leak_suspect_bytes_per_second{instance="a", exe="/gaps", site="copy a.c:7"}
        values: 102400x36
      - series: memprofd_live_bytes{instance="a", exe="/quiet"}
        values: 0+3e7x36
      - series: memprofd_leak_suspect_bytes_per_second{instance="a", exe="/quiet", site="keep"}
        values: 102400x36
      - series: memprofd_leak_suspect_bytes_per_second{instance="a", exe="/cache", site="fill"}
        values: _x6 1e6x20
      - series: memprofd_leak_suspect_bytes_per_second{instance="a", exe="/trickle", site="note"}
        values: 5000x36
    alert_rule_test:
      - alertname: MemprofdLeakSuspect
        eval_time: 1h55m
        exp_alerts: []
      - alertname: MemprofdLeakSuspect
        eval_time: 2h1m
        exp_alerts:
          - exp_labels: { severity: warning, instance: a, exe: /gaps, site: "copy a.c:7" }
            exp_annotations:
              summary: The heap of /gaps on a keeps growing
              description: copy a.c:7 keeps 100kiB a second.

  - name: steady losses fire, and neither one loss nor a program's own ways do
    interval: 1m
    input_series:
      - series: memprofd_lost_events_total{instance="a", cause="ring_full"}
        values: 0+10x30
      - series: memprofd_lost_events_total{instance="b", cause="ring_full"}
        values: 0x17 500x12
      - series: memprofd_lost_events_total{instance="c", cause="bulk_releases"}
        values: 0+10x30
      - series: memprofd_lost_events_total{instance="c", cause="uncounted_growth"}
        values: 0+1x30
    alert_rule_test:
      - alertname: MemprofdLosingEvents
        eval_time: 20m
        exp_alerts:
          - exp_labels: { severity: warning, instance: a, cause: ring_full }
            exp_annotations:
              summary: memprofd on a keeps losing events
              description: The cause is ring_full. Profiles count each loss.

  - name: a process is held to the budget of its own host, and may burst
    interval: 1m
    input_series:
      - series: memprofd_budget_ratio{instance="a"}
        values: 0.01x30
      - series: memprofd_budget_ratio{instance="b"}
        values: 0.05x30
      - series: memprofd_overhead_ratio{instance="a", exe="/over", unit="over.service"}
        values: 0.03x30
      - series: memprofd_overhead_ratio{instance="a", exe="/at"}
        values: 0.01x30
      - series: memprofd_overhead_ratio{instance="a", exe="/burst"}
        values: 0.01x17 0.2 0.01x11
      - series: memprofd_overhead_ratio{instance="b", exe="/over", unit="over.service"}
        values: 0.03x30
    alert_rule_test:
      - alertname: MemprofdProcessOverBudget
        eval_time: 20m
        exp_alerts:
          - exp_labels: { severity: warning, instance: a, exe: /over, unit: over.service }
            exp_annotations:
              summary: memprofd slows /over on a past its budget
              description: Probes take 3% of its time.

  - name: a host over its budget fires, and one at it does not
    interval: 1m
    input_series:
      - series: memprofd_host_budget_ratio{instance="a"}
        values: 0.02x30
      - series: memprofd_host_budget_ratio{instance="b"}
        values: 0.02x30
      - series: memprofd_host_overhead_ratio{instance="a"}
        values: 0.05x30
      - series: memprofd_host_overhead_ratio{instance="b"}
        values: 0.02x30
    alert_rule_test:
      - alertname: MemprofdHostOverBudget
        eval_time: 20m
        exp_alerts:
          - exp_labels: { severity: warning, instance: a }
            exp_annotations:
              summary: memprofd costs a more than the host's budget
              description: The overhead is 5%.

  - name: writes that keep failing fire, and one failure does not
    interval: 1m
    input_series:
      - series: memprofd_write_failures_total{instance="a"}
        values: 0+1x30
      - series: memprofd_write_failures_total{instance="b"}
        values: 0x14 1x15
    alert_rule_test:
      - alertname: MemprofdCannotWrite
        eval_time: 20m
        exp_alerts:
          - exp_labels: { severity: warning, instance: a }
            exp_annotations:
              summary: memprofd on a cannot write profiles
              description: Earlier files are kept. The journal has the reason, often a full disk.

  - name: profiles that keep being dropped fire, and one drop does not
    interval: 1m
    input_series:
      - series: memprofd_otlp_dropped_profiles_total{instance="a", cause="rejected"}
        values: 0+4x30
      - series: memprofd_otlp_dropped_profiles_total{instance="b", cause="rejected"}
        values: 0x14 4x15
    alert_rule_test:
      - alertname: MemprofdDroppingProfiles
        eval_time: 20m
        exp_alerts:
          - exp_labels: { severity: warning, instance: a, cause: rejected }
            exp_annotations:
              summary: memprofd on a keeps dropping profiles that it should send
              description: The cause is rejected. `memprofd status` has the last error.

  - name: a daemon that is down fires, and a restart or another job does not
    interval: 1m
    input_series:
      - series: up{job="memprofd", instance="a"}
        values: 0x30
      - series: up{job="memprofd", instance="b"}
        values: 1x18 0 0 1x9
      - series: up{job="node", instance="a"}
        values: 0x30
    alert_rule_test:
      - alertname: MemprofdDown
        eval_time: 20m
        exp_alerts:
          - exp_labels: { severity: warning, job: memprofd, instance: a }
            exp_annotations:
              summary: memprofd on a does not answer
              description: The other alerts cannot fire for this host.
