"""Adds what fair share, preemption, elastic jobs, usage, pins and sharing need.

It fills in nothing. A scheduler counts the usage of the jobs that are there already as it indexes them.
"""

import sqlalchemy as sa
from alembic import op

revision = "5"
down_revision = "4"


def upgrade() -> None:
    op.add_column("jobs", sa.Column("preemptible", sa.Boolean))
    op.add_column("jobs", sa.Column("preemptions", sa.Integer, nullable=False, server_default="0"))
    op.add_column("jobs", sa.Column("workers", sa.Integer))
    op.add_column("jobs", sa.Column("pinned", sa.Boolean, nullable=False, server_default=sa.false()))
    op.add_column("jobs", sa.Column("shared_with", sa.JSON))
    op.add_column("jobs", sa.Column("artifact_bytes", sa.BigInteger, nullable=False, server_default="0"))
    op.add_column("jobs", sa.Column("checkpoint_bytes", sa.BigInteger, nullable=False, server_default="0"))
    op.create_index("jobs_with_sizes", "jobs", ["owner", "created_at", "artifact_bytes", "checkpoint_bytes"])
    op.add_column("caps", sa.Column("memory_gb", sa.Double))
    op.add_column("caps", sa.Column("weight", sa.Double))
    op.add_column("caps", sa.Column("max_priority", sa.Integer))
    op.add_column("clusters", sa.Column("retention_s", sa.Double))
    number = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
    op.create_table(
        "shares",
        sa.Column("job", number, sa.ForeignKey("jobs.seq", ondelete="CASCADE"), primary_key=True),
        sa.Column("reader", sa.Text, primary_key=True),
        sa.Index("shares_by_reader", "reader", "job"),
    )
    op.create_table(
        "attempt_usage",
        sa.Column("job", sa.BigInteger, primary_key=True),
        sa.Column("attempt", sa.Integer, primary_key=True),
        sa.Column("owner", sa.Text, nullable=False),
        sa.Column("cpus", sa.Double, nullable=False),
        sa.Column("gpus", sa.Integer, nullable=False),
        sa.Column("began_at", sa.Double, nullable=False),
        sa.Column("held_until", sa.Double, nullable=False),
    )
    op.create_table(
        "removed_jobs",
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("owner", sa.Text, nullable=False),
        sa.Column("shared_with", sa.JSON),
        sa.Column("stored_bytes", sa.BigInteger, nullable=False),
        sa.Column("created_at", sa.Double, nullable=False),
        sa.Column("removed_at", sa.Double, nullable=False),
        sa.Column("cause", sa.Text, nullable=False),
    )
