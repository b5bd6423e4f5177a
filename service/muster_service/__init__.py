"""The Muster service: its API, job store and scheduler."""
