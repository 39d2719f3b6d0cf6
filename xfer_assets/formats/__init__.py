"""Encoding and decoding of file formats. This package performs no I/O and does not import Dagster."""
