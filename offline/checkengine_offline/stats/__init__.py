"""Intervals and the threshold: statistics that know nothing of models."""
