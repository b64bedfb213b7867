# Alert rules for periop's workers, scraped as the job "periop". docs/operating.md describes the metrics.
groups:
  - name: periop
    rules:
      - alert: PeriopRoleDown
        expr: >-
          absent(periop_ready{role="sequencer"} == 1) or absent(periop_ready{role="matcher"} == 1)
          or absent(periop_ready{role="scorer"} == 1)
        for: 1m
        labels: {severity: page}
        annotations:
          summary: A stage has no ready worker, so no scores or alerts are going out. /ready says why.

      - alert: PeriopWorkerNotReady
        expr: periop_ready == 0 or up{job="periop"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} {{ $labels.role }} is down or not ready. /ready says why."

      - alert: PeriopScoresLate
        expr: histogram_quantile(0.9, sum by (le) (rate(periop_input_to_risk_seconds_bucket[5m]))) > 30
        for: 5m
        labels: {severity: page}
        annotations:
          summary: Scores describe inputs over 30 s old. Look at the lag, then at the monitors' clocks.

      - alert: PeriopLagGrowing
        expr: >-
          sum by (role) (periop_lag_records) > 10000
          and sum by (role) (deriv(periop_lag_records[10m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.role }} is falling behind. Add a worker, or bring the archive back."

      # Outside working hours a theatre suite may really be quiet: mute this one then.
      - alert: PeriopFeedSilent
        expr: time() - max by (topic) (periop_last_record_timestamp_seconds{role="sequencer"}) > 900
        labels: {severity: warning}
        annotations:
          summary: "Nothing has come on {{ $labels.topic }} for 15 minutes."

      # The second half catches a reason's first count, which has no earlier sample to rise from.
      - alert: PeriopRecordsUnscored
        expr: >-
          increase(periop_rejects_total{reason=~"expired|log-truncated|too-many-operations|unstorable"}[1h]) > 0
          or (periop_rejects_total{reason=~"expired|log-truncated|too-many-operations|unstorable"}
          unless periop_rejects_total offset 1h)
        labels: {severity: page}
        annotations:
          summary: "Run periop dead-letters list --reason {{ $labels.reason }}"

      - alert: PeriopManyRejects
        expr: >-
          sum by (reason) (rate(periop_rejects_total[10m]))
          / scalar(sum(rate(periop_records_total{role="sequencer"}[10m]))) > 0.01
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Over 1% of inputs are refused as {{ $labels.reason }}."

      - alert: PeriopSamplesUnmatched
        expr: sum by (reason) (periop_unmatched_samples) > 1000
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Samples are waiting for an operation ({{ $labels.reason }}). Are milestones arriving?"

      - alert: PeriopNearOperationLimit
        expr: periop_open_operations > 20000
        labels: {severity: warning}
        annotations:
          summary: At half of --max-open-operations, operations that the HIS has not announced may be refused.
