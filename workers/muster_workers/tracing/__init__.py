"""Watches one pass through a model, on shapes alone where that is possible. `analyze` and `check` both rest on it."""
