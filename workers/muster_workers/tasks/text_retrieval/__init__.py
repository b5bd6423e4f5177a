"""The task that ranks a corpus for each query."""
