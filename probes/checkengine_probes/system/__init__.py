"""Errors, files, memory and signals."""
