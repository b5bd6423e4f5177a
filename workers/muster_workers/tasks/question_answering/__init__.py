"""The task that finds an answer in a context."""
