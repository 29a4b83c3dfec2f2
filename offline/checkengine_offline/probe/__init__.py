"""Fits, calibrates and packs the served probe."""
