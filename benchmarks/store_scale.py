"""What submitting, listing and claiming cost with 100,000 stored jobs, against 1,000.

The two databases are measured in turns, so that a busy moment on the machine hits both.
"""

import statistics
import sys
import tempfile
import time
from contextlib import closing

from muster.wire.jobs import Resources
from muster.wire.requests import parse_job
from muster_service.store import attempts, queue, records, schema, submissions
from muster_service.store.database import Database
from muster_service.store.migrations import migrate
from muster_service.store.search import Filters
from muster_service.store.submissions import Idempotency, Submission
from tests.support.servers import postgres_server

SIZES = (1_000, 100_000)
ROUNDS = 100
TARGET = 2

REQUEST = parse_job({"kind": "netcheck", "params": {}, "labels": {"team": "a"}})
SHAPES = [Resources(workers=workers, cpus_per_worker=1, gpus_per_worker=0) for workers in (1, 2, 4)]


def fill(database, size, one_queued_in):
    migrate(database)
    numbers = range(1, size + 1)
    fixed = {"blocked": False, "not_before": 0, "attempt": 0, "attempts_left": 3, "created_at": 0}
    request, shapes = (
        Submission(REQUEST, submissions.request_columns(REQUEST), SHAPES[0], "a").request_row,
        [shape.model_dump_json() for shape in SHAPES],
    )
    rows = {
        schema.jobs: [
            fixed
            | {"id": f"job{n}", "kind": "analyze" if n % 7 else "netcheck", "shape": shapes[n % 3], "priority": n % 4}
            | {"owner": "ab"[n % 5 % 2], "state": "succeeded" if n % one_queued_in else "queued"}
            for n in numbers
        ],
        schema.requests: [request | {"job": n, "idempotency_key": f"{n}"} for n in numbers],
        schema.labels: [{"job": n, "key": "team", "value": "abc"[n % 3]} for n in numbers],
    }
    with database.transaction() as connection:
        for table, values in rows.items():
            connection.execute(table.insert(), values)
        if connection.dialect.name == "postgresql":
            connection.exec_driver_sql("ANALYZE")  # as autovacuum would have by now


def submit(connection):
    submissions.add(
        connection,
        Submission(
            REQUEST,
            submissions.request_columns(REQUEST),
            SHAPES[0],
            "a",
            idempotency=Idempotency(str(time.time_ns()), ""),
        ),
    )


def claim(connection):
    """Make every query that the scheduler needs to start a job."""
    queue.has_dependants_to_settle(connection, thorough=False)
    assert attempts.claim(connection, queue.heads(connection, 32)[0].id, "benchmark", 3600)


OPERATIONS = {
    "submit": submit,
    "claim": claim,
    "list": lambda connection: records.page(connection, limit=50),
    "list, a deep page": lambda connection: records.page(connection, limit=50, cursor=500),
    "list by state": lambda connection: records.page(connection, limit=50, state="queued"),
    "list by state, none match": lambda connection: records.page(connection, limit=50, state="failed"),
    "list by owner": lambda connection: records.page(connection, Filters(owner="b"), limit=50),
    "list by kind": lambda connection: records.page(connection, limit=50, kind="analyze"),
    "list by label": lambda connection: records.page(connection, Filters(labels=[("team", "b")]), limit=50),
    "list by label's key": lambda connection: records.page(connection, Filters(labels=[("team", None)]), limit=50),
    "list by label, none match": lambda connection: records.page(connection, Filters(labels=[("team", "z")]), limit=50),
}


def worst_ratio(title, urls, one_queued_in):
    print(f"\n{title:44}{SIZES[0]:>10,}{SIZES[1]:>10,}  ratio")
    with closing(Database(urls[0])) as small, closing(Database(urls[1])) as large:
        for database, size in zip((small, large), SIZES, strict=True):
            fill(database, size, one_queued_in)
        ratios = []
        for name, operation in OPERATIONS.items():
            seconds = {small: [], large: []}
            for database in [small, large] * ROUNDS:
                started = time.perf_counter()
                with database.transaction(writes=not name.startswith("list")) as connection:
                    operation(connection)
                seconds[database].append(time.perf_counter() - started)
            few, many = (1000 * statistics.median(each) for each in seconds.values())
            ratios.append(many / few)
            print(f"  {name:42}{few:8.2f}ms{many:8.2f}ms{many / few:7.2f}")
    return max(ratios)


def main():
    ratios = []
    with tempfile.TemporaryDirectory() as folder, postgres_server() as postgres:
        for mix, one_queued_in in {"a tenth queued": 10, "all queued": 1}.items():
            sqlite = [f"sqlite:///{folder}/{size}-{one_queued_in}.db" for size in SIZES]
            ratios.append(worst_ratio(f"SQLite, {mix}", sqlite, one_queued_in))
            postgresql = [postgres.url(postgres.new_database()) for _ in SIZES]
            ratios.append(worst_ratio(f"PostgreSQL, {mix}", postgresql, one_queued_in))
    print(f"\nThe worst ratio is {max(ratios):.2f}; the target is at most {TARGET}.")
    return max(ratios) <= TARGET


if __name__ == "__main__":
    sys.exit(not main())
