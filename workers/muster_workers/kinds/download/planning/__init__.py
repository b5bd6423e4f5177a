"""Turns a download's source into shards of rows, on all ranks, before the first file is fetched."""
