"""MongoReport: `collection` -> `csv` -> `mail`."""
