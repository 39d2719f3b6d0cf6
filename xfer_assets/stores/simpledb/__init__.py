"""Amazon SimpleDB: domains and concurrent batch writes."""
