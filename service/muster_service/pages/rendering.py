"""Renders the pages' templates, with the security headers that every page gets."""

from importlib.resources import files
from typing import Any

from fastapi.responses import HTMLResponse
from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined

from muster._text.status import (
    amount_and_speed,
    amount_done,
    attempt_text,
    hours_text,
    notification_text,
    readers_text,
    resources_text,
    seconds_run,
)
from muster._text.summary import brief_uri, outcome_of, subject_of
from muster.wire.jobs import JobInfo
from muster_service.reports import page, plot
from muster_workers.base import numbers

_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; img-src data:; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}

_own = files(__package__) / "static"
_reports_style = files("muster_service.reports") / "templates" / "style.css"
STATIC = {
    "pages.css": (_reports_style.read_text() + (_own / "pages.css").read_text(), "text/css"),
    "live.js": ((_own / "live.js").read_text(), "text/javascript"),
}


def _ran_for(job: JobInfo) -> str:
    seconds = seconds_run(job)
    return "" if seconds is None else numbers.short(max(seconds, 0), "seconds")


_templates = Environment(
    loader=ChoiceLoader([PackageLoader(__package__), PackageLoader("muster_service.reports")]),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.globals |= {"plot": plot, "on_jobs_page": True, "redact": str}  # Samples are shown as stored.
_templates.filters |= page.FILTERS | {
    **{each.__name__: each for each in (amount_and_speed, amount_done, notification_text)},
    **{each.__name__: each for each in (attempt_text, hours_text, readers_text, resources_text)},
    **{each.__name__: each for each in (brief_uri, outcome_of, subject_of, page.abridged)},
    "ran_for": _ran_for,
}


def rendered(template: str, status: int = 200, **values: Any) -> HTMLResponse:
    return HTMLResponse(
        _templates.get_template(template).render({"caller": None, "outage": None, "watched": None} | values),
        status,
        _HEADERS,
    )
