"""What Prometheus scrapes, and the light."""
