"""Writes an evaluation's results as text, JSON and HTML."""
