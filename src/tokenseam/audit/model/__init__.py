"""Probes of one model's files. Each takes a `CheckedModel`."""
