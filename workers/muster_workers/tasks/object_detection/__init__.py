"""The task that finds the objects in an image."""
