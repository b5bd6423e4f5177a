"""Finds out whether a checkpoint will work with a model."""
