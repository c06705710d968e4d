# Prometheus alert rules for bgops. List this file under `rule_files`.
groups:
  - name: bgops
    rules:
      - alert: BgopsNoProgress
        expr: (bgops_progress_age_seconds > 900 or bgops_oldest_due_age_seconds > 900) unless bgops_paused == 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "An operation in {{ $labels.database }} has stood still for {{ $value | humanizeDuration }}"
          description: "bgops list shows what it waits for."

      - alert: BgopsNoRunner
        expr: bgops_runner_seen_age_seconds > 300
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "No runner is working {{ $labels.database }}"
          description: "Start bgops schedule, or see why it cannot connect."

      - alert: BgopsFailed
        expr: bgops_operations{status="failed"} > 0
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: "Failed operations in {{ $labels.database }}: {{ $value }}"
          description: "bgops list shows the errors. Mend the cause, then run bgops retry."

      - alert: BgopsRecurringRefused
        expr: bgops_recurring_refused == 1
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: "The recurring entry {{ $labels.entry }} in {{ $labels.database }} does not run"
          description: "bgops list shows why it was refused."

      # While a database cannot be read it has no other series, so the rules above are silent.
      - alert: BgopsDatabaseDown
        expr: bgops_up == 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "bgops cannot read {{ $labels.database }}"
          description: "bgops metrics prints the reason."
