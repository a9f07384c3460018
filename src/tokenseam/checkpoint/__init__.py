"""Finds a model and reads its configs, metadata and weights."""
