"""Finds a model's files, loads them and reads its residual stream."""
