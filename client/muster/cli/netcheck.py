"""`muster netcheck`"""

from typing import Annotated

from typer import Option

from muster.cli.job_command import Keywords, job_command


@job_command
def netcheck(
    ops: Annotated[list[str] | None, Option("--op", help="Such as all_gather; repeat for more. [default: all]")] = None,
    sizes: Annotated[list[int] | None, Option("--size", help="Bytes; repeat for more.")] = None,
    iterations: Annotated[int | None, Option(help="Timed calls of each. [default: 10]")] = None,
    warmup: Annotated[int | None, Option(help="Calls before those. [default: 2]")] = None,
) -> Keywords:
    """Time and verify collectives on a gang.

    \b
    Example:
      muster netcheck -n 8 --op all_reduce --size 1048576 --size 268435456
    """
    return {}
