"""Gangs of Ray actors. Nothing else in this package imports Ray, and nothing here imports torch."""
