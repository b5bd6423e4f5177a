"""`muster evaluate`"""

import re
from typing import Annotated

from typer import BadParameter, Option

from muster.cli.job_command import Keywords, job_command, with_options_of
from muster.cli.task_options import given, task_options


@job_command
@with_options_of(task_options)
def evaluate(
    shared: Keywords,
    target_extract: Annotated[str | None, Option(help="One that finds the right answer in a label.")] = None,
    metrics: Annotated[list[str] | None, Option("--metric", help="Of generated text. Repeat for more.")] = None,
    metrics_entrypoint: Annotated[str | None, Option(help="MODULE:FUNCTION that computes its metrics.")] = None,
    slices: Annotated[
        list[str] | None,
        Option("--slice", metavar="COLUMN", help="Give metrics for each of its values. Repeat for more."),
    ] = None,
    require: Annotated[
        list[str] | None, Option(metavar="METRIC>=X", help="Or METRIC<=X. Otherwise the job fails. Repeat for more.")
    ] = None,
) -> Keywords:
    """Score a model on data.

    \b
    Examples:
      muster evaluate timm:resnet50.a1_in1k --task image-classification --data job://ID -n 4
      muster evaluate hf:openai-community/gpt2 --task language-modeling --data book.txt
      muster evaluate hf:google/flan-t5-small --task text-generation --data quiz.csv --metric f1
      muster evaluate timm:resnet18 --task image-classification --data val/ --over 'weights=job://ID/epoch*.pt'
    """
    scoring = {"target_extract": target_extract, "metrics": metrics}
    own = {
        "task_args": (shared["task_args"] or {}) | given(scoring),
        "slices": slices,
        "require": _ranges(require or []),
    }
    return shared | dict.fromkeys(scoring) | {name: value or None for name, value in own.items()}


def _ranges(conditions: list[str]) -> dict[str, dict[str, str]]:
    ranges: dict[str, dict[str, str]] = {}
    for condition in conditions:
        if not (found := re.fullmatch(r"\s*(.+?)\s*([<>])=\s*(\S+)\s*", condition)):
            raise BadParameter(f"write {condition!r} like 'accuracy>=0.9', in quotes, or a shell takes > for a file")
        ranges.setdefault(found[1], {})["min" if found[2] == ">" else "max"] = found[3]
    return ranges
