"""Probes of a running server. Each takes a `CheckedServer`."""
