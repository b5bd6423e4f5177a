"""Whose turn it is: by priority, then by weighted dominant share, then by recent use, and then by age."""

import heapq
from collections import Counter, defaultdict, deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING

from muster.wire.access import Caps
from muster_service.policy.packing import Amount

if TYPE_CHECKING:
    from muster_service.store.queue import Queued

_HALF_LIFE_S = 600
_TURN_S = 60


class RecentUse:
    """An exponential moving average of each owner's share of the cluster."""

    def __init__(self) -> None:
        self.by_owner: dict[str, float] = {}
        self._now: float | None = None

    def advance(self, now: float, shares: Mapping[str, float]) -> None:
        self._age(now - (now if self._now is None else self._now), shares)
        self._now = now

    def count_start(self, owner: str, share: float) -> None:
        """Count a start as a minute's use, so that short jobs take turns whatever their exact lengths."""
        self._age(share * _TURN_S, {owner: 1})

    def _age(self, seconds: float, shares: Mapping[str, float]) -> None:
        kept = 0.5 ** (seconds / _HALF_LIFE_S)
        owners = self.by_owner.keys() | shares.keys()
        self.by_owner = {each: self.by_owner.get(each, 0) * kept + shares.get(each, 0) * (1 - kept) for each in owners}


class Shares:
    """What each owner holds during one decision, and what follows from that."""

    def __init__(self, total: Amount, caps: Mapping[str, Caps], recent: RecentUse) -> None:
        self.total = total
        self.held: dict[str, Amount] = {}
        self._caps = caps
        self._recent = recent
        self._dominant: dict[str, float] = {}

    def copy(self) -> "Shares":
        other = Shares(self.total, self._caps, self._recent)
        other.held = dict(self.held)
        return other

    def add(self, owner: str, amount: Amount) -> None:
        self.held[owner] = self.held.get(owner, Amount()) + amount
        self._dominant.pop(owner, None)

    def dominant(self, owner: str) -> float:
        if owner not in self._dominant:
            self._dominant[owner] = self.held.get(owner, Amount()).dominant_share(self.total)
        return self._dominant[owner]

    def priority(self, job: "Queued") -> int:
        """Return what the job's priority counts against other owners' jobs."""
        most = self._caps[job.owner].max_priority if job.owner in self._caps else None
        return job.priority if most is None and job.by_admin else min(job.priority, most or 0)

    def outranks(self, job: "Queued", other: "Queued") -> bool:
        if job.owner == other.owner:
            return job.priority > other.priority and self.priority(job) >= self.priority(other)
        return self.priority(job) > self.priority(other)

    def in_turn(self, jobs: Iterable["Queued"], first: Collection[str] = ()) -> Iterator["Queued"]:
        """Merge the owners' queues. What the caller adds for one job's owner counts for the choice of the next.

        The owners of the jobs in `first` keep their turns up to those, whatever their shares.
        """
        queues, keeping = defaultdict[str, deque["Queued"]](deque), Counter[str]()
        for job in sorted(jobs, key=lambda job: (-job.priority, job.seq)):
            queues[job.owner].append(job)
            keeping[job.owner] += job.id in first
        heapq.heapify(turns := [self._turn(queue[0], keeping[owner]) for owner, queue in queues.items()])
        while turns:
            queue = queues[heapq.heappop(turns)[-1]]
            yield (job := queue.popleft())
            keeping[job.owner] -= job.id in first
            if queue:
                heapq.heappush(turns, self._turn(queue[0], keeping[job.owner]))

    def _turn(self, job: "Queued", keeping: int) -> tuple[int, bool, float, float, int, str]:
        weight = (self._caps[job.owner].weight if job.owner in self._caps else None) or 1
        share, recent = self.dominant(job.owner), self._recent.by_owner.get(job.owner, 0)
        return -self.priority(job), not keeping, share / weight, recent / weight, job.seq, job.owner
