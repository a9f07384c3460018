"""Fits a JSON Schema to what a grammar can enforce."""
