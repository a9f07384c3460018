"""Reads users' files of rows: data sets for training, evaluation and generation."""
