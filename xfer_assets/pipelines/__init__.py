"""One package per pipeline. `load` is the base of MongoLoad and SimpleDbLoad."""
