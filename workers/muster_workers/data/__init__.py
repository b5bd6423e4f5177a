"""Reading the files that jobs name."""
