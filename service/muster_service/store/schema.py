"""The tables, as the newest migration leaves them. Times are seconds since 1970, on the database's clock."""

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    Double,
    ForeignKey,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    false,
    true,
)

from muster.wire.jobs import State

ACTIVE = (State.STARTING, State.RUNNING)
UNENDED = (State.QUEUED, *ACTIVE)
UNSUCCESSFUL = (State.FAILED, State.CANCELLED)

metadata = MetaData()

_Number = BigInteger().with_variant(Integer(), "sqlite")  # SQLite autoincrements only an INTEGER
_Json = JSON(none_as_null=True)


def _job_column(name: str = "job", *, primary_key: bool = True) -> Column[int]:
    return Column(name, _Number, ForeignKey("jobs.seq", ondelete="CASCADE"), primary_key=primary_key, nullable=False)


jobs = Table(
    "jobs",
    metadata,
    Column("seq", _Number, primary_key=True),
    Column("id", Text, nullable=False, unique=True),
    Column("owner", Text, nullable=False),
    Column("kind", Text, nullable=False),
    Column("name", Text),
    Column("state", Text, nullable=False),
    Column("priority", Integer, nullable=False),
    Column("shape", Text, nullable=False),  # `Resources` as JSON; equal shapes are equal texts
    Column("blocked", Boolean, nullable=False),  # whether a parent has not succeeded yet
    # Also the time at which it became ready, if that was after its submit.
    Column("not_before", Double, nullable=False),
    Column("attempt", Integer, nullable=False),  # the fencing token; 0 until first claimed
    Column("attempts_left", Integer, nullable=False),  # a preemption raises `attempt`, but uses up none of these
    Column("scheduler", Text),
    Column("lease_until", Double),
    Column("timeout_s", Double),
    Column("deadline", Double),  # set from the first claim until the end
    Column("waiting_reason", Text),
    Column("progress", _Json),
    Column("ranks", _Json),
    Column("gang", Text),
    Column("dashboard_url", Text),
    Column("result", _Json),
    Column("error", _Json),
    Column("created_at", Double, nullable=False),
    Column("started_at", Double),
    Column("finished_at", Double),
    Column("files_due", Double),  # when any scheduler may store the result, log and report that an ended job lacks
    Column("parent", Text),  # the id of the sweep that made it
    Column("notification", _Json),
    Column("end_is_indexed", Boolean),  # null for a job from an earlier release, of which nothing is indexed yet
    Column("export_due", Double),  # when any scheduler may send it to MLflow; null before its end, and once it is there
    Column("preemptible", Boolean),  # null for its kind's default
    Column("preemptions", Integer, nullable=False, server_default="0"),
    Column("workers", Integer),  # of an elastic job's latest attempt
    Column("pinned", Boolean, nullable=False, server_default=false()),
    Column("shared_with", _Json),  # for showing; `shares` decides
    Column("artifact_bytes", BigInteger, nullable=False, server_default="0"),
    Column("checkpoint_bytes", BigInteger, nullable=False, server_default="0"),
    sqlite_autoincrement=True,
)
Index("jobs_by_state", jobs.c.state, jobs.c.seq)
Index("jobs_by_kind", jobs.c.kind, jobs.c.seq)
Index("jobs_by_state_and_kind", jobs.c.state, jobs.c.kind, jobs.c.seq)
Index("jobs_by_owner", jobs.c.owner, jobs.c.seq)
Index("jobs_by_owner_and_state", jobs.c.owner, jobs.c.state, jobs.c.seq)
Index("jobs_by_deadline", jobs.c.deadline)
Index("jobs_by_files_due", jobs.c.files_due)
Index("jobs_by_end", jobs.c.finished_at)
Index("jobs_to_index", jobs.c.end_is_indexed, jobs.c.finished_at)
Index("jobs_by_export_due", jobs.c.export_due)
Index("jobs_with_sizes", jobs.c.owner, jobs.c.created_at, jobs.c.artifact_bytes, jobs.c.checkpoint_bytes)
Index("jobs_in_queue", jobs.c.state, jobs.c.blocked, jobs.c.shape, jobs.c.owner, jobs.c.priority.desc(), jobs.c.seq)

# Requests are kept out of `jobs`, since a request may be large and every heartbeat rewrites the job's row.
requests = Table(
    "requests",
    metadata,
    _job_column(),
    Column("request", _Json, nullable=False),  # the redacted request, which is the only one that a listing reads
    Column("request_bytes", Integer, nullable=False),
    Column("secret_request", _Json),  # the unredacted request, if it differs
    Column("confined", Boolean, nullable=False),
    Column("earlier_jobs", _Json, nullable=False),  # the ids that it is a retry of, newest first
    Column("idempotency_key", Text, unique=True),  # stored as OWNER:KEY
    Column("body_sha256", Text),
    Column("dependents", _Json),  # the ids of the jobs that were retried together with it
    Column("code", LargeBinary),  # a packed `CodeSnapshot`, or for a sweep several
)

labels = Table(
    "labels",
    metadata,
    _job_column(),
    Column("key", Text, primary_key=True),
    Column("value", Text, nullable=False),
    Index("labels_by_key", "key", "job"),
    Index("labels_by_value", "key", "value", "job"),
)

dependencies = Table(
    "dependencies",
    metadata,
    _job_column(),
    _job_column("parent"),
    # It is false where the job reads only the checkpoints of a parent that had already ended, or is a sweep of which
    # only some jobs need the parent.
    Column("needs_success", Boolean, nullable=False, server_default=true()),
    Index("dependencies_by_parent", "parent"),
)

# A retry of a sweep shares the jobs that had succeeded, so a job may be in several.
sweep_jobs = Table(
    "sweep_jobs",
    metadata,
    _job_column("sweep"),
    Column("position", Integer, primary_key=True),
    _job_column(primary_key=False),
    Column("request_sha256", Text, nullable=False),
    Index("sweep_jobs_by_job", "job"),
)

shares = Table(
    "shares",
    metadata,
    _job_column(),
    Column("reader", Text, primary_key=True),  # an owner, or *
    Index("shares_by_reader", "reader", "job"),
)

# A row outlives its job.
attempt_usage = Table(
    "attempt_usage",
    metadata,
    Column("job", BigInteger, primary_key=True),
    Column("attempt", Integer, primary_key=True),
    Column("owner", Text, nullable=False),
    Column("cpus", Double, nullable=False),
    Column("gpus", Integer, nullable=False),
    Column("began_at", Double, nullable=False),
    Column("held_until", Double, nullable=False),  # it moves on with each renewal of the lease
)

removed_jobs = Table(
    "removed_jobs",
    metadata,
    Column("id", Text, primary_key=True),
    Column("owner", Text, nullable=False),
    Column("shared_with", _Json),
    Column("stored_bytes", BigInteger, nullable=False),
    Column("created_at", Double, nullable=False),
    Column("removed_at", Double, nullable=False),
    Column("cause", Text, nullable=False),
)

search_texts = Table("search_texts", metadata, _job_column(), Column("text", Text, nullable=False))

evaluations = Table("evaluations", metadata, _job_column(), Column("summary", JSON, nullable=False))

scores = Table(
    "scores",
    metadata,
    _job_column(),
    Column("metric", Text, primary_key=True),
    Column("owner", Text, nullable=False),
    Column("board", BigInteger, nullable=False),  # a hash, which is equal for values that may be ranked together
    Column("is_main", Boolean, nullable=False),
    Column("value", Double, nullable=False),
    # Each holds all that its query reads.
    Index("scores_by_main", "is_main", "board", "job", "owner"),
    Index("scores_by_metric", "metric", "board", "job", "owner"),
    Index("scores_by_value", "board", "value", "job", "owner", "is_main"),
)

# A row outlives a job that is deleted before its webhook has been called.
webhooks = Table(
    "webhooks",
    metadata,
    Column("job_id", Text, primary_key=True),
    Column("url", Text, nullable=False),
    Column("secret", Text, nullable=False),
    Column("body", Text),  # this and `due_at` are set when the job ends
    Column("due_at", Double),
    Column("tries", Integer, nullable=False),
    Index("webhooks_by_due", "due_at"),
)

artifacts = Table(
    "artifacts",
    metadata,
    _job_column(),
    Column("name", Text().with_variant(Text(collation="C"), "postgresql"), primary_key=True),
    Column("key", Text, nullable=False),
    Column("size", BigInteger, nullable=False),
    Column("sha256", Text, nullable=False),
)

saved_files = Table(
    "saved_files",
    metadata,
    _job_column(),
    Column("origin", Text, primary_key=True),
    Column("name", Text, primary_key=True),
    Column("rank", Integer, primary_key=True),
    Column("attempt", Integer, primary_key=True),
    Column("saved_ns", BigInteger, nullable=False),
    Column("stored", _Json),
)

logs = Table(
    "logs",
    metadata,
    Column("seq", _Number, primary_key=True),
    _job_column(primary_key=False),
    Column("attempt", Integer, nullable=False),
    Column("rank", Integer, nullable=False),
    Column("lines", Text, nullable=False),
    Index("logs_by_job", "job", "seq"),
)

deletions = Table(
    "deletions",
    metadata,
    Column("id", Text, primary_key=True),
    Column("deleted_at", Double, nullable=False),
)

tokens = Table(
    "tokens",
    metadata,
    Column("id", Text, primary_key=True),
    Column("sha256", Text, nullable=False, unique=True),
    Column("owner", Text, nullable=False),
    Column("scopes", _Json, nullable=False),
    Column("name", Text),
    Column("created_at", Double, nullable=False),
    Column("revoked_at", Double),
)

tickets = Table(
    "tickets",
    metadata,
    Column("digest", Text, primary_key=True),
    Column("purpose", Text, nullable=False),
    Column("token_id", Text, nullable=False),  # empty for MUSTER_TOKEN
    Column("expires_at", Double, nullable=False),
    Index("tickets_by_expiry", "expires_at"),
)

caps = Table(
    "caps",
    metadata,
    Column("owner", Text, primary_key=True),
    Column("cpus", Double),
    Column("gpus", Integer),
    Column("queued_jobs", Integer),
    Column("memory_gb", Double),
    Column("weight", Double),
    Column("max_priority", Integer),
)

uploads = Table(
    "uploads",
    metadata,
    Column("owner", Text, primary_key=True),
    Column("sha256", Text, primary_key=True),
    Column("name", Text, nullable=False),  # the name under which it was last uploaded
    Column("size", BigInteger, nullable=False),
    Column("complete", Boolean, nullable=False),
    Column("used_at", Double, nullable=False),
)

job_uploads = Table("job_uploads", metadata, _job_column(), Column("sha256", Text, primary_key=True))

clusters = Table(
    "clusters",
    metadata,
    Column("name", Text, primary_key=True),
    Column("installation", Text),
    Column("drain_s", Double, nullable=False),
    Column("first_seen", Double, nullable=False),
    Column("alive_until", Double, nullable=False),
    Column("usage", _Json),
    Column("retention_s", Double),
)

counter_rows = Table(
    "tallies",
    metadata,
    Column("seq", _Number, primary_key=True),
    Column("name", Text, nullable=False),
    Column("kind", Text, nullable=False),
    Column("label", Text, nullable=False),
    Column("amount", Double, nullable=False),
)

# The oldest revision whose release can still use this database. A migration that only adds leaves it alone.
compatibility = Table("compatibility", metadata, Column("oldest_revision", Text, primary_key=True))
