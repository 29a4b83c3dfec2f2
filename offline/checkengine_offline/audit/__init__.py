"""Scores, evaluates and recalibrates on the user's transcripts."""
