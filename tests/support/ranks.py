"""A harness that runs jobs on a real process group, without Ray."""

import gc
import io
import multiprocessing
import os
import sys
import tarfile
import tempfile
import uuid
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pyarrow.parquet as pq
import torch
import torch.distributed as dist

from muster.wire.jobs import JobError
from muster.wire.kinds import KINDS
from muster.wire.requests import parse_job
from muster_workers.base.code_snapshot import CodeSnapshot
from muster_workers.base.confinement import Confinement
from muster_workers.base.failures import as_job_error
from muster_workers.base.messages import Assignment, ExecutorSettings
from muster_workers.base.meter import Meter
from muster_workers.base.termination import Termination
from muster_workers.distributed import rendezvous
from muster_workers.distributed.group import Group
from muster_workers.executor.runner import Runner
from muster_workers.storage import open_storage
from muster_workers.storage.artifact_lists import read_list
from muster_workers.storage.layout import receipts_folder
from muster_workers.storage.saved import Receipt
from tests.support.reports import Report

_here = SimpleNamespace(runner=None)


def leave_group():
    """Close the process group that the last job left open in this process."""
    if _here.runner:
        _here.runner.close()
        _here.runner = None


def settings_of(rank, size, devices, threads, folder, model_cache_bytes=0):
    return ExecutorSettings(
        rank=rank,
        size=size,
        devices=devices,
        threads=threads,
        folder=str(folder),
        fork_server=str(folder / "forks"),
        model_cache_bytes=model_cache_bytes,
        node_cache=folder / "cache",
        node_cache_bytes=10**9,
    )


def _start(rank, size, device, *settings):
    leave_group()
    devices = [device.format(rank=rank)] if isinstance(device, str) else device
    _here.runner = Runner(settings_of(rank, size, devices, *settings))


def _prepare(kind):
    _here.runner.prepare(kind)


def _run(assignment, rendezvous_uri):
    meter = Meter()
    try:
        return _here.runner.run(assignment, rendezvous_uri, meter, Termination(), sys.executable), meter.done
    except Exception as error:
        return SimpleNamespace(
            result=None, artifacts={}, artifact_lists=[], error=as_job_error(error), report=[]
        ), meter.done


def _call(function, rendezvous_uri, rank, size, arguments):
    _here.runner.close()
    with closing(Group(rendezvous.join(rendezvous_uri), rank, size, torch.device("cpu"), Meter())):
        result = function(*arguments)
        dist.barrier()
        return result


@dataclass
class Ended:
    """The outcome of a job, with readers for its artifacts."""

    id: str
    result: dict | None
    error: JobError | None
    artifacts: dict
    store: str
    done_by_rank: list[int]
    report: list

    def read(self, name):
        return open_storage(self.store).get(self.artifacts[name].key)

    def rows(self, name):
        return pq.read_table(io.BytesIO(self.read(name))).to_pylist()

    def predictions(self):
        """Return the rows of an evaluation's predictions, or of all the shards that `predict` made."""
        return [row for name in sorted(self.artifacts) if name.startswith("predictions") for row in self.rows(name)]

    def members(self, name="00000.tar"):
        with tarfile.open(fileobj=io.BytesIO(self.read(name))) as tar:
            return {member.name: tar.extractfile(member).read() for member in tar}

    def column(self, name):
        """Return one column of a download's Parquet tables, over all its shards."""
        return [row[name] for table in sorted(self.artifacts) if table[5:] == ".parquet" for row in self.rows(table)]

    def hashes(self):
        """Return the hashes of a download's artifacts, except those that hold times."""
        return {name: stored.sha256 for name, stored in self.artifacts.items() if not name.endswith("_stats.json")}


class Ranks:
    """A gang whose rank 0 is this process. The other ranks are started when first needed, and kept."""

    def __init__(self, store, threads=1, model_cache_bytes=0, lists_saved_files=True):
        """`lists_saved_files` puts what a program saves among its job's artifacts, which needs SQLAlchemy."""
        self._model_cache_bytes = model_cache_bytes
        self._lists_saved_files = lists_saved_files
        self.store = str(store)
        self._threads = threads
        self._environment = dict(os.environ)
        self._others = []
        self._published = {}
        self._node = tempfile.TemporaryDirectory(prefix="node-")  # pytest's folders are too deep for a socket
        self.node_folder = Path(self._node.name)
        self._fork_server = None

    def close(self):
        for process in self._others:
            process.shutdown()
        leave_group()
        if self._fork_server:
            self._fork_server.close()
        gc.collect()  # The last rendezvous files go with their objects.
        self._node.cleanup()

    @property
    def fork_server(self):
        from muster_workers.executor.restarter import ForkServer

        self._fork_server = self._fork_server or ForkServer(str(self.node_folder / "forks"), self._environment)
        return self._fork_server

    def run(
        self,
        kind,
        *,
        ranks=1,
        device="cpu",
        job_id=None,
        attempt=1,
        retry_of=None,
        allow="127.0.0.1/32",
        confined_to=None,
        code_snapshot=None,
        warm=False,
        **params,
    ):
        """Run a job to its end. On several ranks it must not raise, since nothing here would stop the others.

        With `warm`, rank 0 is the last job's, and has its cached models.
        """
        assignment = self.assignment(kind, params, job_id, attempt, retry_of, allow, confined_to, code_snapshot)
        runs_a_program = KINDS[kind].runs_a_program and self.fork_server
        others = self._started(ranks, device, warm)
        for process in others:
            process.submit(_prepare, kind).result()
        _prepare(kind)
        uri = _here.runner.host(None)
        running = [process.submit(_run, assignment, uri) for process in others]
        outcome, done = _run(assignment, uri)
        done_by_rank = [done, *(each.result(120)[1] for each in running)]
        Report(outcome.report)  # so that every test of a kind is one of its report too
        saved = self._saved_by(assignment.job_id) if runs_a_program and self._lists_saved_files else {}
        lists = (read_list(open_storage(self.store), stored) for stored in outcome.artifact_lists)
        artifacts = {name: stored for each in (*lists, outcome.artifacts, saved) for name, stored in each.items()}
        self._published[assignment.job_id] = artifacts
        return Ended(
            assignment.job_id,
            outcome.result,
            outcome.error,
            artifacts,
            self.store,
            done_by_rank,
            outcome.report,
        )

    def assignment(
        self, kind, params, job_id=None, attempt=1, retry_of=None, allow=None, confined_to=None, code_snapshot=None
    ):
        request = parse_job({"kind": kind, "params": params})
        return Assignment(
            job_id or uuid.uuid4().hex,
            attempt,
            kind,
            request.params.model_dump(mode="json"),
            self.store,
            "tester",
            None if confined_to is None else Confinement(tuple(map(str, confined_to)), (self.store,)),
            [allow] if allow else [],
            {source: self._published[source] for source in request.sources()},
            [retry_of.id] if retry_of else [],
            code=code_snapshot or CodeSnapshot(),
        )

    def call(self, function, *arguments, ranks):
        """Call the function on each rank of a formed group, and return the results in rank order."""
        others, uri = self._started(ranks, "cpu"), _here.runner.host(None)
        running = [each.submit(_call, function, uri, rank, ranks, arguments) for rank, each in enumerate(others, 1)]
        return [_call(function, uri, 0, ranks, arguments), *(each.result(120) for each in running)]

    def saved_files(self, job_id):
        """Return each attempt's and rank's last version of each file that the job's program has saved."""
        storage = open_storage(self.store)
        receipts = (
            Receipt.model_validate_json(storage.get(each.key)) for each in storage.walk(receipts_folder(job_id))
        )
        files = sorted((file for receipt in receipts for file in receipt.files), key=lambda file: file.saved_ns)
        return list({(file.origin, file.name, file.rank, file.attempt): file for file in files}.values())

    def _saved_by(self, job_id):
        from muster_service.store.saved_files import artifacts_from

        return artifacts_from(self.saved_files(job_id))

    def _started(self, ranks, device, warm=False):
        while len(self._others) < ranks - 1:
            self._others.append(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
        others = self._others[: ranks - 1]
        # The first call starts a process, which would otherwise keep the variables that the current test has set.
        with mock.patch.dict(os.environ, self._environment, clear=True):
            starting = [
                process.submit(_start, rank, ranks, device, 1, self.node_folder)
                for rank, process in enumerate(others, 1)
            ]
        if not warm:
            _start(0, ranks, device, self._threads, self.node_folder, self._model_cache_bytes)
        for each in starting:
            each.result()
        return others

    def succeed(self, kind, **options):
        ended = self.run(kind, **options)
        assert ended.error is None, ended.error
        return ended

    def refuse(self, kind, code="bad_input", /, **options):
        """Run a job that must fail with this code, and return its message."""
        error = self.run(kind, **options).error
        assert error is not None
        assert error.code == code, error
        return error.message
