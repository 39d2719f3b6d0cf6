"""Stored partitions: manifests, atomic commits, leases and verification."""
