"""Clients for external data stores. This package does not import Dagster."""
