"""Shared Dagster integration: base component, YAML loading, asset checks, backfills and distributed steps."""
