"""Runs a user's own script or function, in a process beside each rank."""
