"""Streams, shards, the worker pool, rate limits, retries and write results. Independent of Dagster."""
