"""Makes the training rows: one module for each kind."""
