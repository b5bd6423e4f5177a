"""The commands about tokens, signing in and caps."""

import math
import sys
from contextlib import suppress
from typing import Annotated, Any

from typer import Argument, BadParameter, Option, Typer

import muster
from muster.cli.lazy import display
from muster.cli.options import AsJson, JobId

token = Typer(help="Create, list and revoke tokens. Needs the admin scope.", no_args_is_help=True)
caps = Typer(help="Set an owner's caps and fair share. Needs the admin scope.", no_args_is_help=True)

Owner = Annotated[str, Argument(help="A person or a team, in lower case.")]


@token.command("create")
def create_token(
    owner: Owner,
    scopes: Annotated[
        list[str] | None,
        Option(
            "--scope",
            "--scopes",
            help="read, submit, code or admin; repeat, or join with commas. [default: read,submit]",
        ),
    ] = None,
    name: Annotated[str | None, Option(help="What the token is for.")] = None,
    as_json: AsJson = False,
) -> None:
    """Make a token and print its secret, this once. The code scope means trust in the whole cluster.

    \b
    Example:
      muster token create vision --scope read,submit,code
    """
    wanted = [scope.strip() for text in scopes or ["read,submit"] for scope in text.split(",")]
    made = muster.Client().admin.create_token(owner, wanted, name=name)
    if as_json:
        display.print_json(made)
    else:
        print(
            f"Token {made.id} for {owner} ({', '.join(made.scopes)}). Its secret is not shown again:", file=sys.stderr
        )
        print(made.secret)


@token.command("list")
def list_tokens(as_json: AsJson = False) -> None:
    """List tokens, without their secrets."""
    (display.print_json if as_json else display.print_tokens)(muster.Client().admin.tokens())


@token.command("revoke")
def revoke_token(token_id: Annotated[str, Argument(metavar="ID")]) -> None:
    """End a token. Its owner's jobs go on."""
    muster.Client().admin.revoke_token(token_id)
    print(f"{token_id} revoked")


def _cap_option(what: str) -> Any:
    return Option(metavar="NUMBER|none", help=what)


@caps.command("set")
def set_caps(
    owner: Owner,
    cpus: Annotated[str | None, _cap_option("Over all the owner's running jobs.")] = None,
    gpus: Annotated[str | None, _cap_option("Over all the owner's running jobs.")] = None,
    memory_gb: Annotated[str | None, _cap_option("That the owner's running jobs reserve.")] = None,
    queued_jobs: Annotated[str | None, _cap_option("That may wait at once.")] = None,
    weight: Annotated[str | None, _cap_option("The owner's share of a busy cluster. [default: 1]")] = None,
    max_priority: Annotated[str | None, _cap_option("The most that counts against other owners. [default: 0]")] = None,
    as_json: AsJson = False,
) -> None:
    """Change the caps that are named, and keep the owner's others. The value none restores the default.

    \b
    Examples:
      muster caps set vision --gpus 8 --queued-jobs 500
      muster caps set vision --weight 2 --max-priority 10
      muster caps set vision --gpus none
    """
    given = {"cpus": cpus, "gpus": gpus, "memory_gb": memory_gb, "queued_jobs": queued_jobs}
    given |= {"weight": weight, "max_priority": max_priority}
    named: dict[str, Any] = {name: _cap(text) for name, text in given.items() if text is not None}
    if not named:
        raise BadParameter(f"name a cap, as in --gpus 8; to lift all: muster caps clear {owner}")
    made = muster.Client().admin.set_caps(owner, **named)
    if as_json:
        display.print_json(made)
    else:
        display.print_caps([made])


def _cap(text: str) -> float | None:
    with suppress(ValueError):
        if math.isfinite(number := float(text)):
            return number
    if text.lower() != "none":
        raise BadParameter(f"{text!r} is neither a number nor none")
    return None


@caps.command("clear")
def clear_caps(owner: Owner) -> None:
    """Lift all of an owner's caps."""
    muster.Client().admin.set_caps(owner)
    print(f"{owner} has no caps")


@caps.command("list")
def list_caps(as_json: AsJson = False) -> None:
    """List the owners that have caps."""
    (display.print_json if as_json else display.print_caps)(muster.Client().admin.caps())


def open_page(
    job_id: JobId = "",
    browser: Annotated[bool, Option(help="Open the link here, besides printing it.")] = True,
) -> None:
    """Open the jobs page, or one job's, signed in as this token. The link works once, within five minutes.

    \b
    Examples:
      muster open
      muster open JOB --no-browser
    """
    import webbrowser

    client = muster.Client()
    link = client.sign_in_link(client.job(job_id) if job_id else None)
    print(link, flush=True)
    if not (browser and webbrowser.open(link)):
        print("Open that link in a browser. It works once, within five minutes.", file=sys.stderr)


def whoami(as_json: AsJson = False) -> None:
    """Show this token's owner, scopes, caps and paths."""
    (display.print_json if as_json else display.print_identity)(muster.Client().whoami())
