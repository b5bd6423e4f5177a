"""The task that gives each text or image a vector."""
