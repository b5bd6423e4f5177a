"""The commands about uploads. A command that submits a job uploads what it needs by itself."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

import muster
from muster.cli.lazy import display
from muster.cli.options import AsJson

uploads = Typer(help="Add, list and delete uploaded files.", no_args_is_help=True)


@uploads.command("add")
def add_upload(path: Annotated[Path, Argument(help="A file or a folder.")]) -> None:
    """Send it to the service, and print its URI."""
    print(muster.Client().upload(path))


@uploads.command("list")
def list_uploads(as_json: AsJson = False) -> None:
    """List your uploads; for an admin, everybody's."""
    (display.print_json if as_json else display.print_uploads)(muster.Client().uploads())


@uploads.command("delete")
def delete_upload(uri: str, owner: Annotated[str | None, Option(help="Whose it is, if not yours.")] = None) -> None:
    """Remove an upload from the store."""
    muster.Client().delete_upload(uri, owner=owner)
    print(f"{uri} deleted")
