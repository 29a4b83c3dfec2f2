"""Runs the model under study, and keeps what it wrote and its activations."""
