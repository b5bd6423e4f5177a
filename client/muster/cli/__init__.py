"""The `muster` command."""

import io
import sys

import typer

from muster.cli import access, download, jobs, models, run, serve, submit, uploads
from muster.errors import JobFailed, MusterError
from muster.wire.redaction import redact

app = typer.Typer(
    help="Run model analysis, dataset downloads and distributed evaluation as jobs on Ray.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    serve.serve,
    submit.submit,
    models.analyze,
    models.check,
    download.download,
    submit.evaluate,
    run.run,
    submit.netcheck,
    submit.retry,
    jobs.jobs,
    jobs.show,
    jobs.logs,
    jobs.cancel,
    jobs.get,
    jobs.compare,
    jobs.delete,
    jobs.cluster,
    access.whoami,
):
    app.command()(command)
for name, group in {"uploads": uploads.uploads, "token": access.token, "caps": access.caps}.items():
    app.add_typer(group, name=name)


def main() -> None:
    """Exit with 0 on success, 1 if the job failed, and 2 for bad usage or a request that could not be made."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a job's name may not fit the terminal's encoding
    try:
        app(prog_name="muster")
    except (MusterError, OSError) as error:
        print(f"muster: {redact(str(error))}", file=sys.stderr)
        sys.exit(1 if isinstance(error, JobFailed) else 2)
