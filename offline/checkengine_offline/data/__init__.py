"""Reads questions and transcripts, the built-in ones and the user's, and splits them."""
