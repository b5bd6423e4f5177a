"""Runs a model over data without labels."""
