# Dagster instance configuration for a multi-host deployment. Copy it to $DAGSTER_HOME on each host.
telemetry:
  enabled: false

storage:
  postgres:
    postgres_url:
      env: DAGSTER_POSTGRES_URL  # postgresql+psycopg2://user:password@host/dagster

run_monitoring:
  enabled: true
