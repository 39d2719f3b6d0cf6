"""SimpleDbLoad: `files` -> `domain`."""
