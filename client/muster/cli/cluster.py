"""The commands that show who holds the cluster, and who has used it."""

from datetime import UTC, datetime, timedelta
from typing import Annotated

from typer import Option

import muster
from muster.cli.lazy import display
from muster.cli.options import AsJson, Owner, duration_s


def cluster(as_json: AsJson = False) -> None:
    """Show the nodes, who holds them, why your jobs wait, and the warm gangs."""
    (display.print_json if as_json else display.print_cluster)(muster.Client().cluster())


def usage(
    since: Annotated[str | None, Option(metavar="TIME", help="A date in UTC, or a time ago such as 7d.")] = None,
    until: Annotated[str | None, Option(metavar="TIME", help="The same, for the period's end.")] = None,
    owner: Owner = None,
    as_json: AsJson = False,
) -> None:
    """Show the CPU and GPU time and the stored bytes of your jobs, or for an admin of each owner's.

    \b
    Examples:
      muster usage --since 7d
      muster usage --since 2026-03-01 --until 2026-04-01
    """
    used = muster.Client().usage(_moment(since), _moment(until), owner=owner)
    (display.print_json if as_json else display.print_usage)(used)


def _moment(text: str | None) -> datetime | str | None:
    if text is None or "-" in text:
        return text
    return datetime.now(UTC) - timedelta(seconds=min(duration_s(text), 10**10))
