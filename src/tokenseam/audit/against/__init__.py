"""Probes that compare a model with its source. Each takes both, as `CheckedModel`s."""
