"""The `muster` command.

Modules that declare commands import little at their top, so that help and completion answer at once.
"""

import io
import sys
from typing import Annotated

import typer

from muster.cli import (
    access,
    analyze,
    check,
    cluster,
    deciding,
    download,
    evaluate,
    jobs,
    keeping,
    netcheck,
    predict,
    run,
    samples,
    serve,
    submit,
    uploads,
)
from muster.cli.task_options import TaskCommand
from muster.errors import JobFailed, MusterError
from muster.wire.redaction import redact

app = typer.Typer(
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["--help", "-h"], "max_content_width": 120},
)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        print(version("muster-jobs"))
        raise typer.Exit


@app.callback()
def _muster(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Run model analysis, dataset downloads and distributed evaluation as jobs on Ray.

    \b
    Examples:
      muster serve &
      muster analyze torchvision:resnet50
      muster download urls.csv --local

    It talks to MUSTER_URL with MUSTER_TOKEN, or else to the service on this machine. The exit status is 0 for success,
    1 if the job or a gate failed, 2 for bad usage or a refused request, and 130 after Ctrl-C.
    """


for command in (
    serve.serve,
    submit.submit,
    analyze.analyze,
    check.check,
    download.download,
    evaluate.evaluate,
    predict.predict,
    run.run,
    netcheck.netcheck,
    submit.sweep,
    submit.retry,
    jobs.jobs,
    jobs.show,
    jobs.logs,
    jobs.cancel,
    jobs.get,
    jobs.checkpoints,
    samples.samples,
    deciding.compare,
    deciding.gate,
    deciding.leaderboard,
    keeping.edit,
    keeping.share,
    keeping.unshare,
    keeping.pin,
    keeping.unpin,
    keeping.delete,
    cluster.cluster,
    cluster.usage,
    access.whoami,
):
    app.command(cls=TaskCommand if command in (evaluate.evaluate, predict.predict) else None)(command)
app.command("open")(access.open_page)
for name, group in {"uploads": uploads.uploads, "token": access.token, "caps": access.caps}.items():
    app.add_typer(group, name=name)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a job's name may not fit the terminal's encoding
    try:
        app(prog_name="muster")
    except (MusterError, OSError) as error:
        print(f"muster: {redact(str(error))}", file=sys.stderr)
        sys.exit(1 if isinstance(error, JobFailed) else 2)
