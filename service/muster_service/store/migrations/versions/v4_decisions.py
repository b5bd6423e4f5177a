"""Adds sweeps, the indexes for search and the leaderboard, and the outboxes of webhooks and MLflow.

It fills in nothing. A scheduler indexes the jobs that are there already, a few at a time.
"""

import sqlalchemy as sa
from alembic import op

revision = "4"
down_revision = "3"


def upgrade() -> None:
    def job(name: str = "job", *, primary_key: bool = True) -> sa.Column[int]:
        number, key = (
            sa.BigInteger().with_variant(sa.Integer(), "sqlite"),
            sa.ForeignKey("jobs.seq", ondelete="CASCADE"),
        )
        return sa.Column(name, number, key, primary_key=primary_key, nullable=False)

    op.add_column("jobs", sa.Column("parent", sa.Text))
    op.add_column("jobs", sa.Column("notification", sa.JSON))
    op.add_column("jobs", sa.Column("end_is_indexed", sa.Boolean))
    op.add_column("jobs", sa.Column("export_due", sa.Double))
    op.create_index("jobs_to_index", "jobs", ["end_is_indexed", "finished_at"])
    op.create_index("jobs_by_export_due", "jobs", ["export_due"])
    op.create_table(
        "sweep_jobs",
        job("sweep"),
        sa.Column("position", sa.Integer, primary_key=True),
        job(primary_key=False),
        sa.Column("request_sha256", sa.Text, nullable=False),
        sa.Index("sweep_jobs_by_job", "job"),
    )
    op.create_table("search_texts", job(), sa.Column("text", sa.Text, nullable=False))
    op.create_table("evaluations", job(), sa.Column("summary", sa.JSON, nullable=False))
    op.create_table(
        "scores",
        job(),
        sa.Column("metric", sa.Text, primary_key=True),
        sa.Column("owner", sa.Text, nullable=False),
        sa.Column("board", sa.BigInteger, nullable=False),
        sa.Column("is_main", sa.Boolean, nullable=False),
        sa.Column("value", sa.Double, nullable=False),
        sa.Index("scores_by_main", "is_main", "board", "job", "owner"),
        sa.Index("scores_by_metric", "metric", "board", "job", "owner"),
        sa.Index("scores_by_value", "board", "value", "job", "owner", "is_main"),
    )
    op.create_table(
        "webhooks",
        sa.Column("job_id", sa.Text, primary_key=True),
        sa.Column("url", sa.Text, nullable=False),
        sa.Column("secret", sa.Text, nullable=False),
        sa.Column("body", sa.Text),
        sa.Column("due_at", sa.Double),
        sa.Column("tries", sa.Integer, nullable=False),
        sa.Index("webhooks_by_due", "due_at"),
    )
