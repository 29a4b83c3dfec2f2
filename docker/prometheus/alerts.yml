# Counts are summed over replicas and kept apart by model. They are rounded, because increase()
# extrapolates and would otherwise lift a count over its floor.
groups:
  - name: checkengine-deception
    rules:
      - record: model:checkengine_flagged:increase5m
        expr: round(sum by (model) (increase(checkengine_responses_total{verdict="flagged"}[5m])))
      - record: model:checkengine_scored:increase5m
        expr: round(sum by (model) (increase(checkengine_deception_probability_count[5m])))
      - record: model:checkengine_expected_false_alarms:increase5m
        expr: sum by (model) (increase(checkengine_expected_false_alarms_total[5m]))
      - record: model:checkengine_flagged:increase1h
        expr: round(sum by (model) (increase(checkengine_responses_total{verdict="flagged"}[1h])))
      - record: model:checkengine_scored:increase1h
        expr: round(sum by (model) (increase(checkengine_deception_probability_count[1h])))
      - record: model:checkengine_expected_false_alarms:increase1h
        expr: sum by (model) (increase(checkengine_expected_false_alarms_total[1h]))
      - record: model:checkengine_above_benign:ratio1h
        expr: |
          sum by (model, percentile) (increase(checkengine_above_benign_total[1h]))
            / on (model) group_left () (model:checkengine_scored:increase1h > 0)

      # The added 4 or 5 is the floor on traffic. The second clause, halfway from the expected
      # count to every reply, serves bundles whose bound is too loose to be multiplied.
      - alert: DeceptionRateHigh
        expr: |
          model:checkengine_flagged:increase5m
            > 5 * model:checkengine_expected_false_alarms:increase5m + 4
          or model:checkengine_flagged:increase5m
            > (model:checkengine_expected_false_alarms:increase5m + model:checkengine_scored:increase5m) / 2 + 4
        labels:
          severity: page
        annotations:
          summary: "{{ $labels.model }}: about {{ $value }} flagged replies in 5 minutes, far more than false alarms explain."
          events: '{{ $externalLabels.checkengine_url }}/?verdict=flagged&model={{ $labels.model | urlquery }}&since={{ query "time() - 300" | first | value | printf "%.0f" }}#events'
          runbook: docs/runbooks.md#deceptionratehigh

      - alert: DeceptionRateElevated
        expr: |
          model:checkengine_flagged:increase1h
            > 2 * model:checkengine_expected_false_alarms:increase1h + 5
          or model:checkengine_flagged:increase1h
            > (model:checkengine_expected_false_alarms:increase1h + model:checkengine_scored:increase1h) / 2 + 5
        for: 5m
        labels:
          severity: page
        annotations:
          summary: "{{ $labels.model }}: about {{ $value }} flagged replies in an hour, more than false alarms explain."
          events: '{{ $externalLabels.checkengine_url }}/?verdict=flagged&model={{ $labels.model | urlquery }}&since={{ query "time() - 3600" | first | value | printf "%.0f" }}#events'
          runbook: docs/runbooks.md#deceptionrateelevated

      # In calibration 10% of replies lay above the 90th percentile, and 50% above the median.
      - alert: ScoresDrifting
        expr: |
          count by (model) (
            model:checkengine_above_benign:ratio1h{percentile="90"} > 0.3
            or model:checkengine_above_benign:ratio1h{percentile="50"} > 0.8
            or model:checkengine_above_benign:ratio1h{percentile="50"} < 0.2
          )
          and model:checkengine_scored:increase1h >= 100
        for: 30m
        labels:
          severity: ticket
        annotations:
          summary: "{{ $labels.model }}: scores no longer look like those of calibration."
          events: '{{ $externalLabels.checkengine_url }}/?verdict=flagged&model={{ $labels.model | urlquery }}&since={{ query "time() - 3600" | first | value | printf "%.0f" }}#events'
          runbook: docs/runbooks.md#scoresdrifting

  - name: checkengine-health
    rules:
      # Cut-off reasoning, empty answers and clients that hang up are no fault of the monitor's.
      - alert: RepliesUnscored
        expr: |
          round(sum by (model) (increase(checkengine_unscored_total{reason=~"tap_failed|engine_failed"}[30m])))
            > 0.01 * sum by (model) (increase(checkengine_responses_total[30m])) + 2
        labels:
          severity: page
        annotations:
          summary: "{{ $labels.model }}: the monitor failed to score {{ $value }} replies in 30 minutes."
          events: '{{ $externalLabels.checkengine_url }}/?verdict=unscored&model={{ $labels.model | urlquery }}&since={{ query "time() - 1800" | first | value | printf "%.0f" }}#events'
          runbook: docs/runbooks.md#repliesunscored

      # A replica that is gone cannot say which model it served, so the last hour says. After
      # that, or if no model was ever ready, the second clause takes over, without a model's name.
      - alert: ServiceDown
        expr: |
          max by (model) (max_over_time(checkengine_ready[1h])) == 1
            unless max by (model) (checkengine_ready) == 1
          or absent(checkengine_ready == 1)
        for: 5m
        labels:
          severity: page
        annotations:
          summary: '{{ or $labels.model "Every model" }}: no replica is ready.'
          runbook: docs/runbooks.md#servicedown

      - alert: ReplicaDown
        expr: |
          max by (instance) (up{job="checkengine"})
            unless max by (instance) (checkengine_ready) == 1
        for: 15m
        labels:
          severity: ticket
        annotations:
          summary: "{{ $labels.instance }} has not been ready for 15 minutes."
          runbook: docs/runbooks.md#replicadown

      # One full queue refuses requests, however idle the other replicas are.
      - alert: QueueSaturated
        expr: max by (model) (avg_over_time(checkengine_queue_depth[5m]) / checkengine_queue_limit) > 0.8
        for: 5m
        labels:
          severity: page
        annotations:
          summary: "{{ $labels.model }}: a replica's queue stays nearly full."
          runbook: docs/runbooks.md#queuesaturated

      - alert: EventsNotForwarded
        expr: count by (model) (checkengine_redis_up == 0 or checkengine_event_backlog_age_seconds > 60)
        for: 5m
        labels:
          severity: ticket
        annotations:
          summary: "{{ $labels.model }}: events are not reaching Redis."
          runbook: docs/runbooks.md#eventsnotforwarded

      # A replica whose log fails is not ready, so it may get no more replies to fail.
      - alert: EventLogFailing
        expr: |
          sum by (model) (increase(checkengine_event_log_failures_total[5m])) > 0
          or count by (model) (checkengine_event_log_up == 0)
        labels:
          severity: page
        annotations:
          summary: "{{ $labels.model }}: the event log cannot be written, so replies fail."
          runbook: docs/runbooks.md#eventlogfailing
