"""Takes a model through a task, unit by unit. The kinds `evaluate` and `predict` share it."""
