"""The HTTP API. A replica keeps no state of its own, so any number may run, and any may be killed."""
