"""`xfer demo`: local servers and sample data."""
