"""The commands that compare evaluations, gate one against another, and rank many."""

from collections.abc import Iterator
from typing import Annotated, Any

from typer import Argument, BadParameter, Exit, Option

import muster
from muster.cli.lazy import display
from muster.cli.options import AsJson, CommandOptions, Detach, Labels, Name, Owner, Parent, Save, Search, Shared

Markdown = Annotated[bool, Option("--markdown", help="Print tables for a pull request.")]
Margin = Annotated[float, Option(min=0, help="How much worse the second may be, in the metric's own units.")]
RequireNoWorse = Annotated[
    bool, Option("--require-no-worse", help="Also exit with 1 if the data cannot rule out that it is worse.")
]


def compare(
    a: Annotated[str, Argument(help="The baseline evaluation's id.")],
    b: Annotated[str, Argument(help="The other evaluation's id. A sweep stands for its best job.")],
    gated: Annotated[
        list[str] | None,
        Option("--fail-if-worse", metavar="METRIC", help="Exit with 1 if B is worse, beyond doubt. Repeat for more."),
    ] = None,
    margin: Margin = 0,
    require_no_worse: RequireNoWorse = False,
    limit: Annotated[int, Option(min=0, help="Flipped samples to list.")] = 20,
    markdown: Markdown = False,
    as_json: AsJson = False,
) -> None:
    """Compare two evaluations, sample by sample.

    Shows how much B differs from A, with 95% intervals and p-values, and which samples flipped.

    \b
    Example:
      muster compare BASELINE NEW --fail-if-worse accuracy --margin 0.01 --markdown
    """
    from muster.cli import rankings

    _check_one_form(markdown, as_json)
    if margin and not (gated or require_no_worse):
        raise BadParameter("--margin needs --fail-if-worse METRIC")
    comparison = muster.Client().compare(a, b, limit=limit)
    metrics = gated or [comparison.main_metric or ""] * require_no_worse
    verdicts = [comparison.verdict(metric, margin=margin, require_no_worse=require_no_worse) for metric in metrics]
    if as_json:
        display.print_json(dict(comparison) | ({"verdicts": verdicts} if verdicts else {}))
    elif markdown:
        print(rankings.comparison_markdown(comparison, verdicts))
    else:
        rankings.print_comparison(comparison, verdicts)
    if not all(each.passed for each in verdicts):
        raise Exit(1)


def gate(
    baseline: Annotated[str, Argument(help="An evaluation's id, or a sweep's. It need not have ended.")],
    candidate: Annotated[str, Argument(help="The same.")],
    metric: Annotated[str | None, Option(help="What to judge by. [default: the main metric]")] = None,
    margin: Margin = 0,
    require_no_worse: RequireNoWorse = False,
    name: Name = None,
    save: Save = None,
    detach: Detach = False,
    as_json: AsJson = False,
) -> None:
    """Run a job that waits for two evaluations, and fails if the candidate is the worse.

    Unlike `compare`, it leaves a report, and other jobs can wait for it.

    \b
    Example:
      muster gate BASELINE SWEEP --metric accuracy --margin 0.01 --require-no-worse
    """
    from muster.cli.following import follow

    def start(client: muster.Client) -> Iterator[tuple[int, "muster.Job[Any]"]]:
        yield 0, client.gate(baseline, candidate, metric, margin=margin, require_no_worse=require_no_worse, name=name)

    follow(start, CommandOptions(False, save, detach, as_json))


def leaderboard(
    metric: Annotated[str | None, Option(help="What to rank by. [default: each task's main metric]")] = None,
    labels: Labels = None,
    search: Search = None,
    parent: Parent = None,
    owner: Owner = None,
    shared: Shared = False,
    limit: Annotated[int, Option(min=1, help="Rows of each table.")] = 20,
    tables: Annotated[int, Option(min=1, help="Tables to show, newest first.")] = 10,
    markdown: Markdown = False,
    as_json: AsJson = False,
) -> None:
    """Rank ended evaluations, among those that saw the same data and were scored alike.

    \b
    Example:
      muster leaderboard --metric macro_f1 --label team=nlp
    """
    from muster.cli import rankings

    _check_one_form(markdown, as_json)
    found = muster.Client().leaderboard(
        metric, label=labels or (), q=search, parent=parent, owner=owner, shared=shared, limit=limit, tables=tables
    )
    if as_json:
        display.print_json({"tables": found})
    elif markdown:
        print(rankings.leaderboard_markdown(found))
    else:
        rankings.print_leaderboard(found)


def _check_one_form(markdown: bool, as_json: bool) -> None:
    if markdown and as_json:
        raise BadParameter("choose --markdown or --json")
