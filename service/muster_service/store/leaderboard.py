"""Reads the leaderboard from the index of scores."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import sqlalchemy as sa

from muster.wire.leaderboard import Leaderboard, LeaderboardRow, LeaderboardTable
from muster.wire.metrics import with_direction
from muster.wire.specs import Direction
from muster_service.store import search
from muster_service.store.schema import evaluations, scores, search_texts

TABLES = 10


def page(
    connection: sa.Connection, filters: search.Filters, metric: str | None, limit: int, cursor: int | None = None
) -> Leaderboard:
    """Return the best `limit` jobs of the next few tables. Without `metric`, each job counts with its main one."""
    name, direction = with_direction(metric or "")
    by_main = [] if name else [scores.c.is_main == sa.true()]
    wanted = [*by_main, search.of_owner(filters, scores.c.job, scores.c.owner)]
    newest = sa.func.max(scores.c.job)
    boards = sa.select(scores.c.board, newest.label("newest"), sa.func.count().label("total"))
    boards = boards.where(
        scores.c.metric == name if name else sa.true(), *wanted, *map(scores.c.job.in_, _matching(filters))
    )
    boards = boards.group_by(scores.c.board).order_by(newest.desc()).limit(TABLES + 1)
    found = connection.execute(boards if cursor is None else boards.having(newest < cursor)).all()
    # A table needs only its first few matches, so it checks row by row. All its rows have one metric.
    wanted += [each.where(each.selected_columns.job == scores.c.job).exists() for each in _matching(filters)]
    tables = [table for each in found[:TABLES] if (table := _table(connection, each, wanted, direction, limit))]
    return Leaderboard(tables=tables, next_cursor=str(found[TABLES - 1].newest) if len(found) > TABLES else None)


def _matching(filters: search.Filters) -> Iterator[sa.Select[int]]:
    """Yield a query of the jobs that each filter lets through, but for the owner's."""
    if filters.parent is not None:
        yield search.jobs_of_sweep(filters.parent)
    yield from (search.jobs_with_label(*label) for label in filters.labels)
    if filters.q:
        yield sa.select(search_texts.c.job).where(search.has_text(search_texts.c.text, filters.q))


def _table(
    connection: sa.Connection,
    board: Any,
    wanted: Sequence[sa.ColumnElement[bool]],
    stated: Direction | None,
    limit: int,
) -> LeaderboardTable | None:
    on_board = scores.c.board == board.board
    of_newest = sa.select(scores.c.metric, evaluations.c.summary).join(evaluations, evaluations.c.job == scores.c.job)
    found = connection.execute(of_newest.where(on_board, scores.c.job == board.newest)).first()
    if found is None:  # It was deleted just now.
        return None
    metric, newest = found
    better = stated or newest["directions"][metric]
    order = (scores.c.value, scores.c.job) if better == "lower" else (scores.c.value.desc(), scores.c.job.desc())
    best = connection.scalars(sa.select(scores.c.job).where(on_board, *wanted).order_by(*order).limit(limit)).all()
    by_job = {
        row.job: row.summary for row in connection.execute(sa.select(evaluations).where(evaluations.c.job.in_(best)))
    }
    summaries = [by_job[job] for job in best if job in by_job]  # One may have been deleted just now.
    ranks: dict[float, int] = {}
    rows = [
        LeaderboardRow(
            **summary,
            rank=ranks.setdefault(summary["metrics"][metric], place) if better else None,
            value=summary["metrics"][metric],
            interval=summary["intervals"].get(metric),
            differences=differences,
        )
        for place, (summary, differences) in enumerate(zip(summaries, _differences(summaries), strict=True), 1)
    ]
    return LeaderboardTable(**newest, metric=metric, better=better, total=board.total, rows=rows)


def _differences(summaries: Sequence[Mapping[str, Any]]) -> Iterator[dict[str, Any]]:
    """Yield each job's params that differ in the table, and what tells it from jobs with the very same params."""
    asked = _differing(each["asked"] for each in summaries)
    keys = [json.dumps([each["model"], each["asked"]], sort_keys=True) for each in summaries]
    alike = defaultdict[str, list[Mapping[str, Any]]](list)
    for key, summary in zip(keys, summaries, strict=True):
        alike[key].append(summary["found"])
    found = {key: _differing(each) for key, each in alike.items()}
    for key, summary in zip(keys, summaries, strict=True):
        yield {name: value for name, value in summary["asked"].items() if name in asked} | {
            name: value for name, value in summary["found"].items() if name in found[key]
        }


def _differing(settings: Iterable[Mapping[str, Any]]) -> set[str]:
    first, *others = list(settings) or [{}]
    return {name for other in others for name in first.keys() | other.keys() if first.get(name) != other.get(name)}
