"""Fetches a list of URLs into WebDataset shards."""
