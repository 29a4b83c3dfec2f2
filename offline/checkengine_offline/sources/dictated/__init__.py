"""Sources whose replies are written beforehand, and read by the model as if they were its own."""
