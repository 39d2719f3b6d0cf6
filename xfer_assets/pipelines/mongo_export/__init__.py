"""MongoExport: `raw` (BSON) -> `ndjson`, and the restore of an export."""
