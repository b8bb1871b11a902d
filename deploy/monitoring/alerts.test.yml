# Each alert is quiet after 20 minutes of health, and fires after 20 of its fault.
rule_files: [alerts.yml]
tests:
  - interval: 1m
    input_series:
      - series: 'up{job="baton",instance="a"}'
        values: 1x20 0x20
    alert_rule_test:
      - {eval_time: 20m, alertname: BatonRouterDown, exp_alerts: []}
      - eval_time: 40m
        alertname: BatonRouterDown
        exp_alerts:
          - exp_labels: {job: baton, instance: a, severity: critical}
            exp_annotations: {summary: "A router does not answer Prometheus"}
  - interval: 1m
    input_series:
      - series: 'baton_worker_up{job="baton",instance="a",worker_role="decode",address="x"}'
        values: 0x41
      - series: 'baton_worker_up{job="baton",instance="a",worker_role="decode",address="y"}'
        values: 1x20 0x20
    alert_rule_test:
      - {eval_time: 20m, alertname: BatonNoDecodeWorker, exp_alerts: []}
      - eval_time: 40m
        alertname: BatonNoDecodeWorker
        exp_alerts:
          - exp_labels: {job: baton, severity: critical}
            exp_annotations: {summary: "No decode worker answers, so nothing is served"}
  - interval: 1m
    input_series:
      - series: 'baton_worker_up{job="baton",instance="a",address="x"}'
        values: 1x20 0x20
      - series: 'baton_worker_up{job="baton",instance="b",address="x"}'
        values: 1x20 0x20
    alert_rule_test:
      - {eval_time: 20m, alertname: BatonWorkerDown, exp_alerts: []}
      - eval_time: 40m
        alertname: BatonWorkerDown
        exp_alerts:
          - exp_labels: {job: baton, address: x, severity: warning}
            exp_annotations: {summary: "A worker does not answer"}
  - interval: 1m
    input_series:
      - series: 'baton_worker_mismatched{job="baton",instance="a",address="x"}'
        values: 0x20 1x20
    alert_rule_test:
      - {eval_time: 22m, alertname: BatonWorkerMismatched, exp_alerts: []}
      - eval_time: 40m
        alertname: BatonWorkerMismatched
        exp_alerts:
          - exp_labels: {job: baton, address: x, severity: warning}
            exp_annotations: {summary: "A worker differs from the others, and is not used"}
  - interval: 1m
    input_series:
      - series: 'baton_checksum_failures_total{job="baton",instance="a",worker="w"}'
        values: 0x30 1x10
    alert_rule_test:
      - {eval_time: 20m, alertname: BatonRoomDamaged, exp_alerts: []}
      - eval_time: 40m
        alertname: BatonRoomDamaged
        exp_alerts:
          - exp_labels: {job: baton, worker: w, severity: critical}
            exp_annotations: {summary: "Pages arrived damaged in a room"}
  - interval: 1m
    input_series:
      - series: 'baton_cache_damage_total{job="baton",instance="a",tier="host"}'
        values: 0x30 1x10
    alert_rule_test:
      - {eval_time: 20m, alertname: BatonCacheDamaged, exp_alerts: []}
      - eval_time: 40m
        alertname: BatonCacheDamaged
        exp_alerts:
          - exp_labels: {job: baton, tier: host, severity: critical}
            exp_annotations: {summary: "A cached page failed its check"}
  - interval: 1m
    input_series:
      - series: 'baton_markup_leaks_total{job="baton",instance="a"}'
        values: 0x10 1x10 1+1x20
    alert_rule_test:
      - {eval_time: 20m, alertname: BatonMarkupLeaking, exp_alerts: []}
      - eval_time: 40m
        alertname: BatonMarkupLeaking
        exp_alerts:
          - exp_labels: {job: baton, instance: a, severity: warning}
            exp_annotations: {summary: "Tool call markup is reaching clients as text"}
  - interval: 1m
    input_series:
      - series: 'baton_pages{job="baton",instance="a",state="quarantined"}'
        values: 0x17 9x2 0 9x20
    alert_rule_test:
      - {eval_time: 20m, alertname: BatonPagesQuarantined, exp_alerts: []}
      - eval_time: 40m
        alertname: BatonPagesQuarantined
        exp_alerts:
          - exp_labels: {job: baton, state: quarantined, severity: warning}
            exp_annotations: {summary: "Pages are held for a sender that may still write them"}
  - interval: 1m
    input_series:
      - series: 'baton_local_prefills_total{job="baton",instance="a",reason="room_failed"}'
        values: 0x20 0+1x20
      - series: 'baton_local_prefills_total{job="baton",instance="a",reason="short_prompt"}'
        values: 0+9x41
    alert_rule_test:
      - {eval_time: 20m, alertname: BatonRoomsFailing, exp_alerts: []}
      - eval_time: 40m
        alertname: BatonRoomsFailing
        exp_alerts:
          - exp_labels: {job: baton, reason: room_failed, severity: warning}
            exp_annotations: {summary: "Decode is computing prompts because its rooms fail"}
  - interval: 1m
    input_series:
      - series: 'baton_requests_total{job="baton",instance="a",route="/v1/messages",status="200"}'
        values: 0+100x41
      - series: 'baton_requests_total{job="baton",instance="a",route="/v1/messages",status="429"}'
        values: 0+1x20 20+20x20
    alert_rule_test:
      - {eval_time: 20m, alertname: BatonRequestsFailing, exp_alerts: []}
      - eval_time: 40m
        alertname: BatonRequestsFailing
        exp_alerts:
          - exp_labels: {job: baton, severity: warning}
            exp_annotations: {summary: "Over 5% of requests are refused or fail"}
  - interval: 1m
    input_series:
      - series: 'baton_time_to_first_token_seconds_bucket{job="baton",instance="a",le="30"}'
        values: 0+9x20 180x20
      - series: 'baton_time_to_first_token_seconds_bucket{job="baton",instance="a",le="60"}'
        values: 0+9x41
      - series: 'baton_time_to_first_token_seconds_bucket{job="baton",instance="a",le="+Inf"}'
        values: 0+9x41
    alert_rule_test:
      - {eval_time: 20m, alertname: BatonSlowFirstToken, exp_alerts: []}
      - eval_time: 40m
        alertname: BatonSlowFirstToken
        exp_alerts:
          - exp_labels: {job: baton, severity: warning}
            exp_annotations: {summary: "One request in a hundred waits over 30 s for its first token"}
  - interval: 1m
    input_series:
      - series: 'baton_audit_write_failures_total{job="baton",instance="a",worker="w"}'
        values: 0x30 1x10
    alert_rule_test:
      - {eval_time: 20m, alertname: BatonAuditFailing, exp_alerts: []}
      - eval_time: 40m
        alertname: BatonAuditFailing
        exp_alerts:
          - exp_labels: {job: baton, worker: w, severity: warning}
            exp_annotations: {summary: "Audit records are being lost"}
  - interval: 1m
    input_series:
      - series: 'baton_verifications_total{job="baton",instance="a",kind="pages",outcome="match"}'
        values: 0+9x41
      - series: 'baton_verifications_total{job="baton",instance="a",kind="pages",outcome="mismatch"}'
        values: 0x30 1x10
    alert_rule_test:
      - {eval_time: 20m, alertname: BatonCheckMismatched, exp_alerts: []}
      - eval_time: 40m
        alertname: BatonCheckMismatched
        exp_alerts:
          - exp_labels: {job: baton, instance: a, kind: pages, outcome: mismatch, severity: critical}
            exp_annotations: {summary: "Two workers computed the same thing differently"}
  - interval: 1m
    input_series:
      - series: 'baton_record_failures_total{job="baton",instance="a"}'
        values: 0x30 1x10
    alert_rule_test:
      - {eval_time: 20m, alertname: BatonRecordsFailing, exp_alerts: []}
      - eval_time: 40m
        alertname: BatonRecordsFailing
        exp_alerts:
          - exp_labels: {job: baton, instance: a, severity: warning}
            exp_annotations: {summary: "Request lines or captures are being lost"}
  - interval: 1m
    input_series:
      - series: 'baton_queue_seconds_bucket{job="baton",instance="a",worker="w",le="1"}'
        values: 0+10x20 200x20
      - series: 'baton_queue_seconds_bucket{job="baton",instance="a",worker="w",le="30"}'
        values: 0+10x41
      - series: 'baton_queue_seconds_bucket{job="baton",instance="a",worker="w",le="+Inf"}'
        values: 0+10x41
    alert_rule_test:
      - {eval_time: 20m, alertname: BatonQueueing, exp_alerts: []}
      - eval_time: 40m
        alertname: BatonQueueing
        exp_alerts:
          - exp_labels: {job: baton, worker: w, severity: warning}
            exp_annotations: {summary: "One request in ten waits over 10 s for a worker's pages"}
