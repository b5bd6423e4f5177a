"""`muster evaluate`"""

from typing import Annotated

from typer import Option

from muster.cli.job_command import Keywords, job_command, with_options_of
from muster.cli.task_options import given, task_options


@job_command
@with_options_of(task_options)
def evaluate(
    shared: Keywords,
    target_extract: Annotated[str | None, Option(help="One that finds the right answer in a label.")] = None,
    metrics: Annotated[list[str] | None, Option("--metric", help="Of generated text. Repeat for more.")] = None,
    metrics_entrypoint: Annotated[str | None, Option(help="MODULE:FUNCTION that computes its metrics.")] = None,
) -> Keywords:
    """Score a model on data.

    \b
    Examples:
      muster evaluate timm:resnet50.a1_in1k --task image-classification --data job://ID -n 4
      muster evaluate hf:openai-community/gpt2 --task language-modeling --data book.txt
      muster evaluate hf:google/flan-t5-small --task text-generation --data quiz.csv --metric f1
    """
    scoring = {"target_extract": target_extract, "metrics": metrics}
    return shared | dict.fromkeys(scoring) | {"task_args": (shared["task_args"] or {}) | given(scoring) or None}
