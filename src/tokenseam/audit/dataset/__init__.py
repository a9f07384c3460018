"""Probes of a data set, as a trainer would learn it."""
