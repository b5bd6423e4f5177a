"""The torch process group that a job's ranks form."""
