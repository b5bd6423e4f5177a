"""Counts a model's operations and parameters."""
