"""Fetching the URLs that jobs name."""
