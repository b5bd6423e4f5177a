"""A report, rendered and read back as a browser would."""

from collections import defaultdict
from html.parser import HTMLParser

from muster.wire.jobs import JobInfo
from muster.wire.redaction import redact
from muster_service.reports import page

HOSTILE = "<script>alert(1)</script>\"'><img src=//x onerror=alert(1)>{{ 7 }}"


def a_job(**fields):
    known = {
        "id": "abc",
        "owner": "a",
        "kind": "run",
        "params": {},
        "labels": {},
        "priority": 0,
        "after": [],
        "ranks": [],
    }
    known |= {
        "stall_timeout_s": 1,
        "max_attempts": 1,
        "grace_s": 10,
        "state": "succeeded",
        "attempt": 1,
        "progress": {},
        "created_at": 0,
    }
    resources = {"workers": 1, "cpus_per_worker": 1, "gpus_per_worker": 0}
    required = [name for name, field in JobInfo.model_fields.items() if field.is_required()]
    return JobInfo(**dict.fromkeys(required) | known | {"resources": resources} | fields)


class Report(HTMLParser):
    """A parsed report, which must neither run nor load anything. `rows` and `images` are keyed by section title."""

    def __init__(self, blocks, job=None, log="", hide=redact):
        super().__init__()
        self.rows, self.images, self.text = defaultdict(list), defaultdict(list), ""
        self._title, self._tag, self._in_cell = "", "", False
        self.feed(page.render(job or a_job(), blocks, log, hide).decode())
        assert "could not be made" not in self.text, self.text

    def handle_starttag(self, tag, attributes):
        attributes, self._tag = dict(attributes), tag
        assert tag not in ("script", "link", "iframe", "object", "a", "form")
        assert not [name for name in attributes if name.startswith("on")]
        if "src" in attributes:
            assert attributes["src"].startswith("data:image/")
            self.images[self._title].append(attributes["src"])
        if tag == "tr":
            self.rows[self._title].append([])
        if tag in ("td", "th"):
            self._in_cell = True
            self.rows[self._title][-1].append("")

    def handle_endtag(self, tag):
        self._tag, self._in_cell = "", self._in_cell and tag not in ("td", "th")

    def handle_data(self, data):
        self.text += "" if self._tag == "style" else data
        if self._tag == "h2":
            self._title = data
        if self._in_cell:
            self.rows[self._title][-1][-1] += data.strip()
