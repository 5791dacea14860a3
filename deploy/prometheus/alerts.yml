groups:
  - name: llama-gateway
    rules:
      - alert: GatewayDown
        expr: up{job="llama-gateway"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer scrapes."

      - alert: ModelFailed
        # A failed model is tried again now and then, so the state comes and goes.
        expr: avg_over_time(gateway_engine_state{state="failed"}[5m]) > 0.5
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.model }} cannot start. `llama-gateway status` gives the cause."

      - alert: EngineRestarting
        expr: sum by (instance, model) (increase(gateway_engine_restarts_total[15m])) > 3
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} restarted more than three times in 15 minutes."

      - alert: RequestsFailing
        expr: >-
          sum by (instance, model) (rate(gateway_requests_total{status=~"5.."}[10m]))
          / sum by (instance, model) (rate(gateway_requests_total[10m])) > 0.05
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "More than 5% of the requests for {{ $labels.model }} fail."

      - alert: QueueSlow
        expr: >-
          histogram_quantile(0.95, sum by (instance, model, le)
          (rate(gateway_queue_wait_seconds_bucket[10m]))) > 60
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Requests for {{ $labels.model }} wait more than a minute for a slot."
