"""Fetches many files into a dataset."""
