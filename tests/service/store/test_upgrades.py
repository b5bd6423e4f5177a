"""Two releases, and two clusters, on one database."""

import json
import shutil
from contextlib import closing
from pathlib import Path

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from muster.wire.access import Caps
from muster.wire.requests import JobChanges
from muster_service.store import caps, changes, clusters, endings, expiry, migrations, schema, shares, usage
from muster_service.store.clusters import Member, Usage
from muster_service.store.database import Database, DatabaseUnavailable
from muster_service.store.migrations import TooNew, migrate
from tests.released import V1
from tests.support.store import Store, at_once


def next_release(folder, statement):
    """This release's migrations, and one more."""
    scripts = shutil.copytree(Path(migrations.__file__).parent, folder / "migrations")
    previous = len(list(scripts.glob("versions/v*.py")))
    header = f"from alembic import op\nrevision, down_revision = 'next', '{previous}'\n"
    (scripts / "versions/next.py").write_text(f"{header}def upgrade(): op.execute({statement!r})")
    return scripts


def test_the_migrations_give_the_schema_and_may_be_repeated(store):
    job = store.add()
    migrate(store.database)
    assert store.get(job).state == "queued"
    assert store.do(lambda connection: compare_metadata(MigrationContext.configure(connection), schema.metadata)) == []


def released_rows(database, folder):
    """Give the database the first release's schema, and the rows of that release's home. Return those."""
    scripts = shutil.copytree(
        Path(migrations.__file__).parent, folder / "old", ignore=shutil.ignore_patterns("v[2-9]_*")
    )
    migrate(database, scripts)
    home, tables = sa.create_engine(f"sqlite:///{shutil.copy(V1 / 'home/muster.db', folder)}"), sa.MetaData()
    with home.connect() as source, database.transaction() as target:
        tables.reflect(source, only=lambda name, _: name not in ("alembic_version", "compatibility"))
        rows = {table.name: source.execute(table.select()).mappings().all() for table in tables.sorted_tables}
        for table in tables.sorted_tables:
            for row in rows[table.name]:
                target.execute(table.insert(), {name: each for name, each in row.items() if each is not None})
    return rows


def test_the_released_home_gains_its_usage_and_can_be_pinned_and_shared(url, tmp_path):
    with closing(Database(url)) as database:
        rows, store = released_rows(database, tmp_path), Store(database)
        migrate(database)
        store.do(endings.index_earlier_jobs), store.do(endings.index_earlier_jobs)
        ran = [(job, json.loads(job["shape"])) for job in rows["jobs"] if job["started_at"]]
        cpu_s = sum(
            (job["finished_at"] - job["started_at"]) * each["workers"] * each["cpus_per_worker"] for job, each in ran
        )
        used = store.do(usage.by_owner, None)
        assert sum(each.cpu_s for each in used) == pytest.approx(cpu_s) != 0
        assert sum(each.stored_bytes for each in used) == sum(
            row["size"] for row in rows["artifacts"] + rows["uploads"]
        )
        for row in rows["jobs"]:
            job = store.do(changes.apply, row["id"], JobChanges(pinned=True, shared_with=["*"]))
            assert (job.result, job.preemptible, job.preemptions) == (
                row["result"],
                job.kind not in ("run", "netcheck"),
                0,
            )
            assert store.do(shares.owner_of, job.id, "anybody") == row["owner"]
        assert store.do(expiry.expired, 0) == []
        assert store.do(caps.list_all) == [Caps(**row) for row in rows["caps"]] != []


def test_a_release_restarts_and_works_on_the_next_ones_schema(store, tmp_path):
    fence = store.claim(before := store.add())
    migrate(store.database, next_release(tmp_path, "ALTER TABLE jobs ADD COLUMN added TEXT"))
    migrate(store.database)
    assert store.publish(fence)
    assert store.publish(store.claim(after := store.add()))
    assert [store.get(job).state for job in (before, after)] == ["succeeded"] * 2
    assert store.do(lambda connection: MigrationContext.configure(connection).get_current_revision()) == "next"


def test_a_schema_that_has_shut_this_release_out_is_refused(store, tmp_path):
    migrate(store.database, next_release(tmp_path, "UPDATE compatibility SET oldest_revision = 'next'"))
    with pytest.raises(TooNew, match="newer Muster"):
        migrate(store.database)


def test_a_migration_gives_way_to_a_long_transaction(postgres, tmp_path):
    with closing(Database(postgres.url(postgres.new_database()))) as database:
        migrate(database)
        scripts = next_release(tmp_path, "ALTER TABLE jobs ADD COLUMN added TEXT")
        with database.transaction() as backup:
            backup.execute(sa.select(schema.jobs))
            with pytest.raises(DatabaseUnavailable, match="lock timeout"):
                migrate(database, scripts)
        migrate(database, scripts)


def test_replicas_that_start_together_migrate_once(postgres):
    url = postgres.url(postgres.new_database())
    assert len(set(at_once(url, 4, lambda store, _: migrate(store.database) or store.add()))) == 4


def test_only_a_live_and_newer_cluster_of_the_same_installation_supersedes(store):
    def heartbeat(name, installation, drain_s, lease_s=60):
        store.do(clusters.heartbeat, Member(name, installation, drain_s), lease_s, Usage())
        store.do(lambda each: each.execute(sa.text("UPDATE clusters SET first_seen = first_seen - 1")))

    def successors():
        return [store.do(clusters.successors_drain_s, name) for name in ("old", "new", "unnamed")]

    heartbeat("old", "ours", 1)
    heartbeat("unnamed", None, 2)
    heartbeat("also unnamed", None, 3)
    heartbeat("foreign", "theirs", 4)
    assert successors() == [None, None, None]
    heartbeat("new", "ours", 5)
    assert successors() == [5, None, None]
    heartbeat("old", "ours", 1, lease_s=-1)
    heartbeat("old", "ours", 1)  # back after an outage, and no younger for it
    assert successors() == [5, None, None]
    heartbeat("new", "ours", 5, lease_s=-1)
    assert successors() == [None, None, None]
