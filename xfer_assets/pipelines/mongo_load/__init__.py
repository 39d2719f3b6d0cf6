"""MongoLoad: `files` -> `collection`."""
