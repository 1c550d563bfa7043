# docs/monitoring.md lists these. The two latency limits are only a start: set them from your own targets.
groups:
  - name: jaxserve
    rules:
      - alert: JaxserveDown
        expr: up{job="jaxserve"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer. Read the end of its log."

      - alert: JaxserveMissing
        expr: absent(up{job="jaxserve"})
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The job jaxserve has no target. Check the job's name and its discovery."

      # jaxserve_slots appears with the first engine, so it tells a restart from a first start, which may be long.
      - alert: JaxserveNotServing
        expr: jaxserve_ready == 0 and jaxserve_slots
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has stopped taking requests. Its /health gives the reason."

      - alert: JaxserveSlowStart
        expr: jaxserve_ready == 0 unless jaxserve_slots
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is still starting. Its log shows the download and the compiling."

      - alert: JaxserveCrashLoop
        expr: changes(process_start_time_seconds{job="jaxserve"}[30m]) >= 3
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} started {{ $value }} times in 30 minutes. Its log says why it stopped."

      - alert: JaxserveEngineRestarted
        expr: increase(jaxserve_engine_restarts_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} lost its engine. Its log has the cause."

      # A client's own mistakes and cancels are no failure of the server.
      - alert: JaxserveErrors
        expr: |
          sum without (protocol, code) (rate(jaxserve_requests_total{code=~"INTERNAL|UNAVAILABLE"}[5m]))
            / sum without (protocol, code) (rate(jaxserve_requests_total[5m])) > 0.02
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} fails {{ $value | humanizePercentage }} of its calls. Its log has a line for each."

      - alert: JaxserveRefusing
        expr: |
          sum without (protocol, code) (rate(jaxserve_requests_total{code="RESOURCE_EXHAUSTED"}[5m]))
            / sum without (protocol, code) (rate(jaxserve_requests_total[5m])) > 0.02
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has no room for {{ $value | humanizePercentage }} of its calls. Add servers."

      - alert: JaxserveQueueFilling
        expr: jaxserve_requests_waiting > 0.8 * jaxserve_max_waiting
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has {{ $value }} waiting, and is near --max-waiting. Add servers."

      - alert: JaxserveSlowFirstToken
        expr: histogram_quantile(0.99, rate(jaxserve_time_to_first_token_seconds_bucket[5m])) > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has a p99 TTFT of {{ $value | humanizeDuration }}. Compare it with the queue time."

      - alert: JaxserveSlowTokens
        expr: histogram_quantile(0.99, rate(jaxserve_inter_token_latency_seconds_bucket[5m])) > 0.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has a p99 ITL of {{ $value | humanizeDuration }}. Try --target-tpot-ms."

      - alert: JaxservePreempting
        expr: |
          rate(jaxserve_preemptions_total[5m])
            > 0.1 * sum without (protocol, code) (rate(jaxserve_requests_total[5m]))
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} preempts often. Enlarge the pool, or lower --max-num-seqs."

      - alert: JaxserveCompiling
        expr: increase(jaxserve_compilations_after_warmup_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} compiled while serving, which stalls every stream. This is a bug."

      - alert: JaxserveWrongKeys
        expr: rate(jaxserve_unauthenticated_total[5m]) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} refuses many keys. A client has an old one, or someone is guessing."
