"""Renders a job and its blocks as one HTML file, which has no script and loads nothing."""

import json
import re
from base64 import b64encode
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined, pass_context
from jinja2.runtime import Context
from markupsafe import Markup, escape

from muster._text.status import seconds_run
from muster._text.summary import title_of
from muster.wire.jobs import JobInfo
from muster.wire.samples import Texts
from muster_service.reports import plot
from muster_workers.base import numbers
from muster_workers.base.blocks import Block, Text

NAME = "report.html"
POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"

_LOG_LINES = 200
_LOG_CHARACTERS = 50_000
_LONGEST_LIST = 20
_LONGEST_TEXT = 2000
_LONGEST_WORD = 18
_BREAKS = re.compile(r"(?<=[/=._:])(?=[^\W\d]{2})")


@pass_context
def _redacted(context: Context, value: Any) -> Any:
    return context["redact"](value) if type(value) is str else value


def _data_url(data: bytes, media_type: str) -> Markup:
    return Markup(f"data:{media_type};base64,{b64encode(data).decode()}")


def _verbatim(text: str) -> Markup:
    """Escape a text, also where a browser would turn a carriage return into a line feed or drop a NUL."""
    return escape(text).replace("\r", Markup("&#13;")).replace("\0", "\N{SYMBOL FOR NULL}")


@pass_context
def _wrapped(context: Context, text: str) -> Markup:
    """Let a long name break after its slashes and dots, so that it need not break within a word."""

    def parts_of(word: str) -> list[str]:
        return _BREAKS.split(word) if len(word) > _LONGEST_WORD else [word]

    return Markup(" ").join(Markup("<wbr>").join(parts_of(word)) for word in context["redact"](text).split(" "))


def _as_list(value: Texts | None) -> list[str | None]:
    return [value] if isinstance(value, str) else value or []


FILTERS = {
    **{each.__name__: each for each in (numbers.exact, numbers.percent, numbers.short, numbers.with_interval)},
    "as_list": _as_list,
    "data_url": _data_url,
    "title_of": title_of,
    "verbatim": _verbatim,
    "wrapped": _wrapped,
}
"""Those that the templates of a report need."""

_templates = Environment(
    loader=PackageLoader(__package__),
    autoescape=True,
    undefined=StrictUndefined,
    finalize=_redacted,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_templates.filters |= FILTERS
_templates.globals |= {"plot": plot, "policy": Markup(POLICY)}


def render(job: JobInfo, blocks: Sequence[Block], log: str, redact: Callable[[str], str]) -> bytes:
    template, seconds = _templates.get_template(NAME), seconds_run(job)
    page = template.render(job=job, seconds=seconds, blocks=blocks, appendix=_appendix(job, log), redact=redact)
    return page.lstrip().encode(errors="replace")


def abridged(value: Any) -> str:
    """Return the value as JSON, with long lists, mappings and texts cut short."""
    return json.dumps(_cut(value), indent=2, ensure_ascii=False)


def _appendix(job: JobInfo, log: str) -> Iterator[Block]:
    if job.error and job.error.traceback:
        yield Text("Traceback", job.error.traceback)
    yield Text(
        "Params", abridged({name: value for name, value in job.params.items() if value is not None}), folded=True
    )
    tail = "".join(log[-_LOG_CHARACTERS:].splitlines(keepends=True)[-_LOG_LINES:])
    note = "Its end. logs.txt has all of it." if tail != log else ""
    yield Text("Log", tail, folded=job.result is not None and job.kind != "run", note=note)


def _cut(value: Any) -> Any:
    if isinstance(value, dict):
        more = {"...": f"{len(value) - 5 * _LONGEST_LIST:,} more"} if len(value) > 5 * _LONGEST_LIST else {}
        return {name: _cut(value[name]) for name in list(value)[: 5 * _LONGEST_LIST]} | more
    if isinstance(value, list):
        more_items = [f"... {len(value) - _LONGEST_LIST:,} more"] if len(value) > _LONGEST_LIST else []
        return [*map(_cut, value[:_LONGEST_LIST]), *more_items]
    return f"{value[:_LONGEST_TEXT]}..." if isinstance(value, str) and len(value) > _LONGEST_TEXT else value
