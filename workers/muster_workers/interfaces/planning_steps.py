"""Planning that the ranks share out in steps. Each step is committed, so a later attempt repeats none that ended."""

import hashlib
import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeVar

from muster_workers.base.iterators import mapped
from muster_workers.interfaces.commits import Partial, PartialT
from muster_workers.interfaces.context import RankContext
from muster_workers.storage import Missing, layout

_DELETED_AT_ONCE = 16


class Step(Partial):
    """All that decides a step's result, beside the params. The result is committed under its hash."""


StepT = TypeVar("StepT", bound=Step)


class PlanningSteps:
    def __init__(self, context: RankContext) -> None:
        self._context = context
        self._storage = context.storage
        self._job_id = context.assignment.job_id
        self._folder = layout.planning_folder(self._job_id)

    def map(
        self, work: Callable[[StepT], PartialT], steps: Sequence[StepT], result_type: type[PartialT], what: str
    ) -> list[PartialT]:
        """Do rank 0's steps, and return their results in order on rank 0. Every rank calls this."""
        group, mine = self._context.group, {}
        steps = group.broadcast(steps)
        for index in group.pull(len(steps)):
            key = f"{self._folder}/{_sha256(what.encode() + _json_of(steps[index]))}.json"
            found = self._find(key, result_type)
            mine[index] = found or work(steps[index])
            if not found:
                self._storage.put(key, _json_of(mine[index]))
            if len(steps) > 1:
                print(f"Planning: {what} {index + 1:,} of {len(steps):,} {'reused' if found else 'done'}\n", end="")
            self._context.meter.beat()
        return list(group.merge(mine).values())

    def spill(self, data: bytes) -> str:
        """Store data for a later step, and return its key."""
        return self._storage.put(f"{self._folder}/{_sha256(data)}", data).key

    def keep(self, data: bytes) -> str:
        """Store data that the plan refers to, and return the hash from which `layout.plan_data_key` makes its key."""
        return self._storage.put(layout.plan_data_key(self._job_id, _sha256(data)), data).sha256

    def clear(self) -> None:
        """Delete the steps. Call this once the plan is stored."""
        keys = [each.key for each in self._storage.walk(self._folder)]
        if keys and not self._context.is_superseded():
            for _ in mapped(self._storage.delete, keys, _DELETED_AT_ONCE):
                self._context.meter.beat()
            self._storage.delete_folder(self._folder)

    def _find(self, key: str, result_type: type[PartialT]) -> PartialT | None:
        if self._context.assignment.attempt > 1:
            with suppress(Missing):
                return result_type.model_validate(json.loads(self._storage.get(key)))
        return None


def _json_of(model: Partial) -> bytes:
    return json.dumps(model.model_dump(mode="json")).encode()  # pydantic's own refuses a path that is not UTF-8


def _sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
