"""Alembic's entry point. `migrate` passes the connection in, inside its own transaction."""

from alembic import context

context.configure(connection=context.config.attributes["connection"])
context.run_migrations()
