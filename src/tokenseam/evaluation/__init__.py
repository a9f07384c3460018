"""Runs evaluation tasks on a model."""
