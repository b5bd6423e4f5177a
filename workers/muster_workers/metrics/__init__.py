"""Metrics over all samples, and their intervals. The API compares jobs with these, so none imports torch."""
