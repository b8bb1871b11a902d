# docs/operations.md says what to do for each. Every router repeats its workers' series, hence
# `max without (instance)`.
groups:
  - name: baton
    rules:
      - alert: BatonRouterDown
        expr: >-
          up{job="baton"} == 0
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "A router does not answer Prometheus"}
      - alert: BatonNoDecodeWorker
        expr: >-
          max by (job) (baton_worker_up{worker_role="decode"}) == 0
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "No decode worker answers, so nothing is served"}
      - alert: BatonWorkerDown
        expr: >-
          max without (instance) (baton_worker_up) == 0
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "A worker does not answer"}
      - alert: BatonWorkerMismatched
        expr: >-
          max without (instance) (baton_worker_mismatched) == 1
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "A worker differs from the others, and is not used"}
      - alert: BatonRoomDamaged
        expr: >-
          max without (instance) (increase(baton_checksum_failures_total[15m])) > 0
        labels: {severity: critical}
        annotations: {summary: "Pages arrived damaged in a room"}
      - alert: BatonCacheDamaged
        expr: >-
          max without (instance) (increase(baton_cache_damage_total[15m])) > 0
        labels: {severity: critical}
        annotations: {summary: "A cached page failed its check"}
      - alert: BatonCheckMismatched
        expr: >-
          increase(baton_verifications_total{outcome="mismatch"}[15m]) > 0
        labels: {severity: critical}
        annotations: {summary: "Two workers computed the same thing differently"}
      - alert: BatonMarkupLeaking
        expr: >-
          increase(baton_markup_leaks_total[15m]) > 3
        labels: {severity: warning}
        annotations: {summary: "Tool call markup is reaching clients as text"}
      - alert: BatonPagesQuarantined
        expr: >-
          max without (instance) (baton_pages{state="quarantined"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "Pages are held for a sender that may still write them"}
      - alert: BatonRoomsFailing
        expr: >-
          max without (instance) (increase(baton_local_prefills_total{reason="room_failed"}[15m])) > 5
        labels: {severity: warning}
        annotations: {summary: "Decode is computing prompts because its rooms fail"}
      - alert: BatonRequestsFailing
        expr: >-
          sum by (job) (rate(baton_requests_total{route=~"/v1/.*|/generate",status=~"429|5.."}[5m]))
          / sum by (job) (rate(baton_requests_total{route=~"/v1/.*|/generate"}[5m])) > 0.05
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "Over 5% of requests are refused or fail"}
      - alert: BatonSlowFirstToken
        expr: >-
          histogram_quantile(0.99, sum by (job, le) (rate(baton_time_to_first_token_seconds_bucket[5m]))) > 30
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "One request in a hundred waits over 30 s for its first token"}
      - alert: BatonQueueing
        expr: >-
          histogram_quantile(0.9, max by (job, worker, le) (rate(baton_queue_seconds_bucket[5m]))) > 10
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "One request in ten waits over 10 s for a worker's pages"}
      - alert: BatonAuditFailing
        expr: >-
          max without (instance) (increase(baton_audit_write_failures_total[15m])) > 0
        labels: {severity: warning}
        annotations: {summary: "Audit records are being lost"}
      - alert: BatonRecordsFailing
        expr: >-
          increase(baton_record_failures_total[15m]) > 0
        labels: {severity: warning}
        annotations: {summary: "Request lines or captures are being lost"}
