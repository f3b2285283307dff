# Every worker reports every table's gauges, hence the max. Counters are each worker's own, hence the sum.
# docs/monitoring.md says what to do about each alert.
groups:
  - name: frazil
    rules:
      - alert: FrazilAbsent
        expr: absent(frazil_info)
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: No worker answers.

      - alert: FrazilConnectorFailed
        expr: max by (connector) (frazil_connector_state{state="failed"}) == 1
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.connector }} or one of its tables waits for an operator. The status page has the cause."

      - alert: FrazilTableStuck
        expr: max by (connector, table) (frazil_table_state{state="stuck"}) == 1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.table }} keeps retrying. The status page has the cause."

      - alert: FrazilNotReady
        expr: frazil_ready == 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: A worker is not ready. Its /readyz says why, if asked with the API's token.

      # Keep this well above the longest commit interval, and above Debezium's heartbeat.interval.ms.
      - alert: FrazilTableStale
        expr: >-
          max by (connector, table) (frazil_table_staleness_seconds) > 900
          unless on (connector) frazil_connector_state{state=~"paused|stopped"} == 1
          unless on (connector, table) frazil_table_state{state="paused"} == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.table }} is more than 15 minutes behind its source. If it has no lag, look at Debezium."

      # This one needs neither source times nor heartbeats. Keep it well above the longest commit interval.
      - alert: FrazilTableBehind
        expr: >-
          max by (connector, table) (frazil_lag_seconds) > 900
          unless on (connector) frazil_connector_state{state=~"paused|stopped"} == 1
          unless on (connector, table) frazil_table_state{state="paused"} == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Records have waited for {{ $labels.table }} for more than 15 minutes."

      - alert: FrazilTopicMissing
        expr: max by (connector) (frazil_missing_topics) > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "Kafka lacks a topic that {{ $labels.connector }} asks for. The status page names it."

      - alert: FrazilDeadLetters
        expr: sum by (table) (increase(frazil_dead_letters_total[15m])) > 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.table }} lacks changes that went to the dead letters. `frazil dead-letters list` has the causes."

      - alert: FrazilReloadFailed
        expr: max by (connector) (frazil_config_reload_failed) == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: A worker refused its changed file, and runs with the old settings. The status page has the cause.

      - alert: FrazilDeleteFilesPileUp
        expr: max by (connector, table) (frazil_delete_files - frazil_data_files) > 100
        for: 1h
        labels: { severity: warning }
        annotations:
          summary: "Maintenance does not keep up with {{ $labels.table }}, and its reads slow down."

      - alert: FrazilMemoryHigh
        expr: frazil_memory_resident_bytes > 1.25 * sum without (connector) (frazil_memory_limit_bytes)
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: A worker holds much more than the memory.limit of its connectors.
