telemetry:
  enabled: false

run_monitoring:
  enabled: true
