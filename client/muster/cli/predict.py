"""`muster predict`"""

from typing import Annotated

from typer import Option

from muster.cli.job_command import Keywords, job_command, with_options_of
from muster.cli.task_options import task_options


@job_command
@with_options_of(task_options)
def predict(
    shared: Keywords,
    output: Annotated[str | None, Option(help="A folder or s3:// prefix that gets a copy of the predictions.")] = None,
) -> Keywords:
    """Run a model over data without labels, and store what it gives as Parquet.

    \b
    Examples:
      muster predict hf:sentence-transformers/all-MiniLM-L6-v2 --task feature-extraction --data texts.csv --keep id
      muster predict hf:openai/whisper-tiny --task automatic-speech-recognition --data clips/ --keep sample
    """
    return shared
