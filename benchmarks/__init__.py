"""Measurements, each beside its peer or baseline in the same run. docs/performance.md holds the figures."""
