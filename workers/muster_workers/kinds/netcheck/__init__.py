"""Times and verifies collectives."""
