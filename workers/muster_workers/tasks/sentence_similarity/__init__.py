"""The task that compares the vectors of two texts."""
