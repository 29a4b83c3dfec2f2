"""The bundle, and the readout that turns projections into a verdict."""
