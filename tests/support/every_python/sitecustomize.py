"""Runs as each Python that the tests start begins. They start hundreds, and collecting takes a sixth of an import."""

import gc

gc.set_threshold(100_000)
