"""DatastoreImport: `backup` (external) -> `entities`."""
