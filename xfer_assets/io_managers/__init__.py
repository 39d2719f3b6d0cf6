"""IO managers, which consume streams, commit partitions and report write results."""
