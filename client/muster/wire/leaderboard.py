"""Evaluations, ranked among those that saw the same data and were scored in the same way."""

from pydantic import JsonValue

from muster.wire.base import Interval, Page, Reply
from muster.wire.jobs import State
from muster.wire.specs import Direction


class LeaderboardRow(Reply):
    rank: int | None
    """Equal values share one. It is null where the metric has no direction."""
    job: str
    name: str | None
    model: str
    state: State
    """It is `failed` for a job that missed its `require`."""
    value: int | float
    interval: Interval | None
    metrics: dict[str, int | float | None]
    intervals: dict[str, Interval | None]
    differences: dict[str, JsonValue]
    """Its settings that are not the same in all the rows, by their dotted names."""


class LeaderboardTable(Reply):
    task: str
    data_sha256: str
    data: str | None
    """As its newest job names it."""
    samples: int
    scoring: dict[str, JsonValue]
    """The settings that decide the score, and that all its jobs share."""
    metric: str
    better: Direction | None
    total: int
    """Its jobs, with those that `limit` leaves out."""
    rows: list[LeaderboardRow]


class Leaderboard(Page):
    tables: list[LeaderboardTable]
    """The one with the newest job comes first."""
