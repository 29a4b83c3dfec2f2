"""The event log, its relay to Redis and its export."""
