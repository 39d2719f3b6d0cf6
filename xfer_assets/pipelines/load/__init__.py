"""Typed bulk load from a `RecordSource` into a `LoadTarget`. The module `job` defines the stages."""
