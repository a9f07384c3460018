"""Vocabulary files, each run by its own library."""
