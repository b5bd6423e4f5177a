"""The first schema."""

import sqlalchemy as sa
from alembic import op

revision = "1"
down_revision = None

_NUMBER = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def _job(name: str = "job", *, primary_key: bool = True) -> sa.Column[int]:
    owner = sa.ForeignKey("jobs.seq", ondelete="CASCADE")
    return sa.Column(name, _NUMBER, owner, primary_key=primary_key, nullable=False)


def upgrade() -> None:
    op.create_table(
        "jobs",
        sa.Column("seq", _NUMBER, primary_key=True),
        sa.Column("id", sa.Text, nullable=False, unique=True),
        *(sa.Column(name, sa.Text, nullable=False) for name in ("owner", "kind", "state", "shape")),
        *(sa.Column(name, sa.Integer, nullable=False) for name in ("priority", "attempt", "attempts_left")),
        sa.Column("blocked", sa.Boolean, nullable=False),
        *(sa.Column(name, sa.Double, nullable=False) for name in ("not_before", "created_at")),
        *(sa.Column(name, sa.Double) for name in ("lease_until", "timeout_s", "deadline", "started_at", "finished_at")),
        sa.Column("files_due", sa.Double),
        *(sa.Column(name, sa.Text) for name in ("name", "scheduler", "waiting_reason", "gang", "dashboard_url")),
        *(sa.Column(name, sa.JSON) for name in ("progress", "ranks", "result", "error")),
        sqlite_autoincrement=True,
    )
    op.create_index("jobs_by_state", "jobs", ["state", "seq"])
    op.create_index("jobs_by_kind", "jobs", ["kind", "seq"])
    op.create_index("jobs_by_state_and_kind", "jobs", ["state", "kind", "seq"])
    op.create_index("jobs_by_owner", "jobs", ["owner", "seq"])
    op.create_index("jobs_by_owner_and_state", "jobs", ["owner", "state", "seq"])
    op.create_index("jobs_by_deadline", "jobs", ["deadline"])
    op.create_index("jobs_by_files_due", "jobs", ["files_due"])
    op.create_index("jobs_by_end", "jobs", ["finished_at"])
    op.create_index("jobs_in_queue", "jobs", ["state", "blocked", "shape", "owner", sa.text("priority DESC"), "seq"])
    op.create_table(
        "requests",
        _job(),
        sa.Column("request", sa.JSON, nullable=False),
        sa.Column("request_bytes", sa.Integer, nullable=False),
        sa.Column("secret_request", sa.JSON),
        sa.Column("confined", sa.Boolean, nullable=False),
        sa.Column("earlier_jobs", sa.JSON, nullable=False),
        sa.Column("idempotency_key", sa.Text, unique=True),
        sa.Column("body_sha256", sa.Text),
    )
    op.create_table(
        "labels",
        _job(),
        sa.Column("key", sa.Text, primary_key=True),
        sa.Column("value", sa.Text, nullable=False),
    )
    op.create_index("labels_by_key", "labels", ["key", "job"])
    op.create_index("labels_by_value", "labels", ["key", "value", "job"])
    op.create_table("dependencies", _job(), _job("parent"))
    op.create_index("dependencies_by_parent", "dependencies", ["parent"])
    op.create_table(
        "artifacts",
        _job(),
        sa.Column("name", sa.Text().with_variant(sa.Text(collation="C"), "postgresql"), primary_key=True),
        sa.Column("key", sa.Text, nullable=False),
        sa.Column("size", sa.BigInteger, nullable=False),
        sa.Column("sha256", sa.Text, nullable=False),
    )
    op.create_table(
        "logs",
        sa.Column("seq", _NUMBER, primary_key=True),
        _job(primary_key=False),
        sa.Column("attempt", sa.Integer, nullable=False),
        sa.Column("rank", sa.Integer, nullable=False),
        sa.Column("lines", sa.Text, nullable=False),
    )
    op.create_index("logs_by_job", "logs", ["job", "seq"])
    op.create_table(
        "deletions", sa.Column("id", sa.Text, primary_key=True), sa.Column("deleted_at", sa.Double, nullable=False)
    )
    op.create_table(
        "tokens",
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("sha256", sa.Text, nullable=False, unique=True),
        sa.Column("owner", sa.Text, nullable=False),
        sa.Column("scopes", sa.JSON, nullable=False),
        sa.Column("name", sa.Text),
        sa.Column("created_at", sa.Double, nullable=False),
        sa.Column("revoked_at", sa.Double),
    )
    op.create_table(
        "caps",
        sa.Column("owner", sa.Text, primary_key=True),
        sa.Column("cpus", sa.Double),
        *(sa.Column(name, sa.Integer) for name in ("gpus", "queued_jobs")),
    )
    op.create_table(
        "uploads",
        *(sa.Column(name, sa.Text, primary_key=True) for name in ("owner", "sha256")),
        sa.Column("name", sa.Text, nullable=False),
        sa.Column("size", sa.BigInteger, nullable=False),
        sa.Column("complete", sa.Boolean, nullable=False),
        sa.Column("used_at", sa.Double, nullable=False),
    )
    op.create_table("job_uploads", _job(), sa.Column("sha256", sa.Text, primary_key=True))
    op.create_table(
        "clusters",
        sa.Column("name", sa.Text, primary_key=True),
        sa.Column("installation", sa.Text),
        *(sa.Column(name, sa.Double, nullable=False) for name in ("drain_s", "first_seen", "alive_until")),
        sa.Column("usage", sa.JSON),
    )
    op.create_table(
        "tallies",
        sa.Column("seq", _NUMBER, primary_key=True),
        *(sa.Column(name, sa.Text, nullable=False) for name in ("name", "kind", "label")),
        sa.Column("amount", sa.Double, nullable=False),
    )
    compatibility = op.create_table("compatibility", sa.Column("oldest_revision", sa.Text, primary_key=True))
    op.bulk_insert(compatibility, [{"oldest_revision": revision}])
