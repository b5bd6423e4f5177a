"""The job store. SQL is the only truth about jobs.

Each operation is a function of a connection, run in one transaction by `Database.read` or `Database.write`.
"""
