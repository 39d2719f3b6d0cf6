"""Comparison of a DynamoDB table with its search index, and repair of the index.

The feed is the live replication process that writes the table's items to the index.
"""
