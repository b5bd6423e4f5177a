"""What travels between clients and the service. Each kind of job has one module."""
