"""Launchers of the local servers that the demo needs."""
