# For `promtool test rules`. In each case only the instance `bad` may fire, and a check with no `exp_alerts` expects none.
rule_files: [../../scripts/monitoring/alerts.yml]
evaluation_interval: 1m
tests:
  - name: One missed scrape is not down, nor is another job
    interval: 1m
    input_series:
      - {series: 'up{job="jaxserve", instance="bad"}', values: 1 0 0 0 1}
      - {series: 'up{job="jaxserve", instance="good"}', values: 1 1 1 0 1}
      - {series: 'up{job="other", instance="bad"}', values: 0x4}
    alert_rule_test:
      - {alertname: JaxserveDown, eval_time: 2m}
      - alertname: JaxserveDown
        eval_time: 3m
        exp_alerts:
          - exp_labels: {job: jaxserve, instance: bad, severity: critical}
            exp_annotations: {summary: "bad does not answer. Read the end of its log."}
      - {alertname: JaxserveDown, eval_time: 4m}

  - name: A target that vanishes is noticed
    interval: 1m
    input_series:
      - {series: 'up{job="jaxserve", instance="bad"}', values: 1 stale _x5 1}
    alert_rule_test:
      - {alertname: JaxserveMissing, eval_time: 5m}
      - alertname: JaxserveMissing
        eval_time: 6m
        exp_alerts:
          - exp_labels: {job: jaxserve, severity: critical}
            exp_annotations: {summary: "The job jaxserve has no target. Check the job's name and its discovery."}
      - {alertname: JaxserveMissing, eval_time: 7m}

  - name: A first start is not a server that stopped serving
    interval: 1m
    input_series:
      - {series: 'jaxserve_ready{job="jaxserve", instance="bad"}', values: 1 0x5 1}
      - {series: 'jaxserve_slots{job="jaxserve", instance="bad"}', values: 8x7}
      - {series: 'jaxserve_ready{job="jaxserve", instance="starting"}', values: 0x7}
    alert_rule_test:
      - {alertname: JaxserveNotServing, eval_time: 5m}
      - alertname: JaxserveNotServing
        eval_time: 6m
        exp_alerts:
          - exp_labels: {job: jaxserve, instance: bad, severity: critical}
            exp_annotations: {summary: "bad has stopped taking requests. Its /health gives the reason."}
      - {alertname: JaxserveNotServing, eval_time: 7m}

  - name: A restart is not a slow start
    interval: 1m
    input_series:
      - {series: 'jaxserve_ready{job="jaxserve", instance="bad"}', values: 0x30 1}
      - {series: 'jaxserve_ready{job="jaxserve", instance="restarting"}', values: 0x31}
      - {series: 'jaxserve_slots{job="jaxserve", instance="restarting"}', values: 8x31}
    alert_rule_test:
      - {alertname: JaxserveSlowStart, eval_time: 29m}
      - alertname: JaxserveSlowStart
        eval_time: 30m
        exp_alerts:
          - exp_labels: {job: jaxserve, instance: bad, severity: warning}
            exp_annotations: {summary: "bad is still starting. Its log shows the download and the compiling."}
      - {alertname: JaxserveSlowStart, eval_time: 31m}

  - name: One deployment is no crash loop
    interval: 1m
    input_series:
      - {series: 'process_start_time_seconds{job="jaxserve", instance="bad"}', values: 0 60 120 180x40}
      - {series: 'process_start_time_seconds{job="jaxserve", instance="good"}', values: 0 60x42}
    alert_rule_test:
      - {alertname: JaxserveCrashLoop, eval_time: 2m}
      - alertname: JaxserveCrashLoop
        eval_time: 3m
        exp_alerts:
          - exp_labels: {job: jaxserve, instance: bad, severity: critical}
            exp_annotations: {summary: "bad started 3 times in 30 minutes. Its log says why it stopped."}
      - {alertname: JaxserveCrashLoop, eval_time: 40m}

  - name: A counter that goes back to 0 is no restart of the engine
    interval: 1m
    input_series:
      - {series: 'jaxserve_engine_restarts_total{job="jaxserve", instance="bad"}', values: 0 0 1x20}
      - {series: 'jaxserve_engine_restarts_total{job="jaxserve", instance="good"}', values: 2 2 0x20}
    alert_rule_test:
      - {alertname: JaxserveEngineRestarted, eval_time: 1m}
      - alertname: JaxserveEngineRestarted
        eval_time: 2m
        exp_alerts:
          - exp_labels: {job: jaxserve, instance: bad, severity: warning}
            exp_annotations: {summary: "bad lost its engine. Its log has the cause."}
      - {alertname: JaxserveEngineRestarted, eval_time: 20m}

  - name: Errors add up over protocols, and leave out the clients' own
    interval: 1m
    input_series:
      - {series: 'jaxserve_requests_total{job="jaxserve", instance="bad", protocol="grpc", code="OK"}', values: 0+96x20}
      - {series: 'jaxserve_requests_total{job="jaxserve", instance="bad", protocol="grpc", code="INTERNAL"}', values: 0+2x20}
      - {series: 'jaxserve_requests_total{job="jaxserve", instance="bad", protocol="openai", code="UNAVAILABLE"}', values: 0+2x20}
      - {series: 'jaxserve_requests_total{job="jaxserve", instance="good", protocol="grpc", code="INVALID_ARGUMENT"}', values: 0+50x20}
      - {series: 'jaxserve_requests_total{job="jaxserve", instance="good", protocol="grpc", code="CANCELLED"}', values: 0+49x20}
      - {series: 'jaxserve_requests_total{job="jaxserve", instance="good", protocol="grpc", code="INTERNAL"}', values: 0+1x20}
      - {series: 'jaxserve_requests_total{job="jaxserve", instance="idle", protocol="grpc", code="INTERNAL"}', values: 5x20}
    alert_rule_test:
      - {alertname: JaxserveErrors, eval_time: 10m}
      - alertname: JaxserveErrors
        eval_time: 11m
        exp_alerts:
          - exp_labels: {job: jaxserve, instance: bad, severity: critical}
            exp_annotations: {summary: "bad fails 4% of its calls. Its log has a line for each."}

  - name: One refused burst is not a lack of room
    interval: 1m
    input_series:
      - {series: 'jaxserve_requests_total{job="jaxserve", instance="bad", protocol="grpc", code="OK"}', values: 0+97x20}
      - {series: 'jaxserve_requests_total{job="jaxserve", instance="bad", protocol="grpc", code="RESOURCE_EXHAUSTED"}', values: 0+3x20}
      - {series: 'jaxserve_requests_total{job="jaxserve", instance="burst", protocol="grpc", code="OK"}', values: 0+100x20}
      - {series: 'jaxserve_requests_total{job="jaxserve", instance="burst", protocol="grpc", code="RESOURCE_EXHAUSTED"}', values: 0x8 900x11}
    alert_rule_test:
      - {alertname: JaxserveRefusing, eval_time: 10m}
      - alertname: JaxserveRefusing
        eval_time: 11m
        exp_alerts:
          - exp_labels: {job: jaxserve, instance: bad, severity: critical}
            exp_annotations: {summary: "bad has no room for 3% of its calls. Add servers."}

  - name: A queue is held against its own limit
    interval: 1m
    input_series:
      - {series: 'jaxserve_requests_waiting{job="jaxserve", instance="bad"}', values: 81x5 0}
      - {series: 'jaxserve_max_waiting{job="jaxserve", instance="bad"}', values: 100x6}
      - {series: 'jaxserve_requests_waiting{job="jaxserve", instance="good"}', values: 790x6}
      - {series: 'jaxserve_max_waiting{job="jaxserve", instance="good"}', values: 1000x6}
    alert_rule_test:
      - {alertname: JaxserveQueueFilling, eval_time: 4m}
      - alertname: JaxserveQueueFilling
        eval_time: 5m
        exp_alerts:
          - exp_labels: {job: jaxserve, instance: bad, severity: warning}
            exp_annotations: {summary: "bad has 81 waiting, and is near --max-waiting. Add servers."}
      - {alertname: JaxserveQueueFilling, eval_time: 6m}

  - name: 2% of first tokens may not be slow, but 0.5% may
    interval: 1m
    input_series:
      - {series: 'jaxserve_time_to_first_token_seconds_bucket{job="jaxserve", instance="bad", le="5.0"}', values: 0+98x20}
      - {series: 'jaxserve_time_to_first_token_seconds_bucket{job="jaxserve", instance="bad", le="7.0"}', values: 0+100x20}
      - {series: 'jaxserve_time_to_first_token_seconds_bucket{job="jaxserve", instance="bad", le="+Inf"}', values: 0+100x20}
      - {series: 'jaxserve_time_to_first_token_seconds_bucket{job="jaxserve", instance="good", le="5.0"}', values: 0+199x20}
      - {series: 'jaxserve_time_to_first_token_seconds_bucket{job="jaxserve", instance="good", le="7.0"}', values: 0+200x20}
      - {series: 'jaxserve_time_to_first_token_seconds_bucket{job="jaxserve", instance="good", le="+Inf"}', values: 0+200x20}
    alert_rule_test:
      - {alertname: JaxserveSlowFirstToken, eval_time: 10m}
      - alertname: JaxserveSlowFirstToken
        eval_time: 11m
        exp_alerts:
          - exp_labels: {job: jaxserve, instance: bad, severity: warning}
            exp_annotations: {summary: "bad has a p99 TTFT of 6s. Compare it with the queue time."}

  - name: Likewise for the gaps between tokens
    interval: 1m
    input_series:
      - {series: 'jaxserve_inter_token_latency_seconds_bucket{job="jaxserve", instance="bad", le="0.5"}', values: 0+98x20}
      - {series: 'jaxserve_inter_token_latency_seconds_bucket{job="jaxserve", instance="bad", le="0.7"}', values: 0+100x20}
      - {series: 'jaxserve_inter_token_latency_seconds_bucket{job="jaxserve", instance="bad", le="+Inf"}', values: 0+100x20}
      - {series: 'jaxserve_inter_token_latency_seconds_bucket{job="jaxserve", instance="good", le="0.5"}', values: 0+199x20}
      - {series: 'jaxserve_inter_token_latency_seconds_bucket{job="jaxserve", instance="good", le="0.7"}', values: 0+200x20}
      - {series: 'jaxserve_inter_token_latency_seconds_bucket{job="jaxserve", instance="good", le="+Inf"}', values: 0+200x20}
    alert_rule_test:
      - {alertname: JaxserveSlowTokens, eval_time: 10m}
      - alertname: JaxserveSlowTokens
        eval_time: 11m
        exp_alerts:
          - exp_labels: {job: jaxserve, instance: bad, severity: warning}
            exp_annotations: {summary: "bad has a p99 ITL of 600ms. Try --target-tpot-ms."}

  - name: Preemptions are held against all calls
    interval: 1m
    input_series:
      - {series: 'jaxserve_preemptions_total{job="jaxserve", instance="bad"}', values: 0+11x20}
      - {series: 'jaxserve_requests_total{job="jaxserve", instance="bad", protocol="grpc", code="OK"}', values: 0+100x20}
      - {series: 'jaxserve_preemptions_total{job="jaxserve", instance="good"}', values: 0+18x20}
      - {series: 'jaxserve_requests_total{job="jaxserve", instance="good", protocol="grpc", code="OK"}', values: 0+100x20}
      - {series: 'jaxserve_requests_total{job="jaxserve", instance="good", protocol="openai", code="OK"}', values: 0+100x20}
    alert_rule_test:
      - {alertname: JaxservePreempting, eval_time: 10m}
      - alertname: JaxservePreempting
        eval_time: 11m
        exp_alerts:
          - exp_labels: {job: jaxserve, instance: bad, severity: warning}
            exp_annotations: {summary: "bad preempts often. Enlarge the pool, or lower --max-num-seqs."}

  - name: One late compilation is enough
    interval: 1m
    input_series:
      - {series: 'jaxserve_compilations_after_warmup_total{job="jaxserve", instance="bad"}', values: 0 0 1x20}
      - {series: 'jaxserve_compilations_after_warmup_total{job="jaxserve", instance="good"}', values: 0x22}
    alert_rule_test:
      - {alertname: JaxserveCompiling, eval_time: 1m}
      - alertname: JaxserveCompiling
        eval_time: 2m
        exp_alerts:
          - exp_labels: {job: jaxserve, instance: bad, severity: warning}
            exp_annotations: {summary: "bad compiled while serving, which stalls every stream. This is a bug."}
      - {alertname: JaxserveCompiling, eval_time: 20m}

  - name: A few wrong keys are ordinary
    interval: 1m
    input_series:
      - {series: 'jaxserve_unauthenticated_total{job="jaxserve", instance="bad"}', values: 0+600x20}
      - {series: 'jaxserve_unauthenticated_total{job="jaxserve", instance="good"}', values: 0+59x20}
    alert_rule_test:
      - {alertname: JaxserveWrongKeys, eval_time: 10m}
      - alertname: JaxserveWrongKeys
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job: jaxserve, instance: bad, severity: warning}
            exp_annotations: {summary: "bad refuses many keys. A client has an old one, or someone is guessing."}
