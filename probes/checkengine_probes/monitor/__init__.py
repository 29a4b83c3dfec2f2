"""Joins a model to its probe, and checks the pair at start-up."""
