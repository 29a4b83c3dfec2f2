"""What makes the embedded engine fast on a CPU."""
