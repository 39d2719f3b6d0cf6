"""MongoDB: connections, parallel partition reads, and bulk writes."""
