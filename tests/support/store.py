"""The job store, called as the API and the scheduler do."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from muster.wire.jobs import Progress, RankInfo, Resources
from muster.wire.requests import parse_job
from muster_service.store import attempts, heartbeats, queue, records, submissions
from muster_service.store.counters import Cause
from muster_service.store.database import Database
from muster_service.store.submissions import LostRace, Submission
from muster_workers.base.messages import Outcome
from muster_workers.storage import Stored
from tests.support.waiting import until

RANKS = [RankInfo(rank=0, node="n", pid=1, address="127.0.0.1")]


def submission(workers=1, idempotency=None, kind="netcheck", owner="a", **fields):
    request = parse_job({"kind": kind, "params": {}} | fields)
    resources = Resources(workers=workers, cpus_per_worker=1, gpus_per_worker=0)
    return Submission(request, submissions.request_columns(request), resources, owner, idempotency=idempotency)


class Store:
    def __init__(self, database):
        self.database = database
        self._cursors = {}

    def do(self, operation, *args, **kwargs):
        with self.database.transaction() as connection:
            return operation(connection, *args, **kwargs)

    def add(self, workers=1, idempotency=None, kind="netcheck", owner="a", **fields):
        made = submission(workers, idempotency, kind, owner, **fields)
        try:
            return self.do(submissions.add, made).id
        except LostRace:
            return self.do(submissions.add, made).id

    def get(self, job_id):
        return self.do(records.get, job_id)

    def claim(self, job_id, scheduler="one", lease_s=60):
        return until(lambda: self.do(attempts.claim, job_id, scheduler, lease_s)).fence

    def heartbeat(self, fence, texts=()):
        lines = attempts.Lines(texts, self._cursors.get(fence, 0))
        progress = Progress(done=1, total=2, unit="rows").model_dump()
        changes = {"state": "running", "ranks": [rank.model_dump() for rank in RANKS], "progress": progress}
        answer = self.beat(fence, lines, changes)
        self._cursors[fence] = answer.cursor or lines.cursor
        return answer.standing == "held"

    def beat(self, fence, lines=None, changes=None, lease_s=60):
        beat = heartbeats.Beat(fence, changes or {}, lines or attempts.Lines())
        return self.do(heartbeats.record, [beat], lease_s)[fence]

    def publish(self, fence, name="a", error=None):
        outcome = Outcome({"from": name}, {name: Stored(key=name, size=1, sha256="0")}, error)
        return self.do(attempts.publish, fence, outcome, Progress())

    def interrupt(self, fence, cause=Cause.HANDED_BACK):
        return self.do(attempts.requeue_interrupted, fence, attempts.Interruption(cause, "It was asked to"))

    def heads(self, per_subqueue=10):
        while self.do(queue.has_dependants_to_settle, thorough=False):
            self.do(queue.settle_dependants)
        return [job.id for job in self.do(queue.heads, per_subqueue)]


def at_once(url, count, action):
    """Run `action` in `count` threads, each with its own connections, as separate replicas and schedulers have."""

    def call(number):
        with closing(Database(url)) as database:
            return action(Store(database), number)

    with ThreadPoolExecutor(count) as threads:
        return list(threads.map(call, range(count)))
