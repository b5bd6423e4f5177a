"""SQuAD's JSON, versions 1.1 and 2.0, as a row for each question."""

from collections.abc import Iterator
from typing import Any

from muster_workers.base.failures import BadInput
from muster_workers.data.formats.base import DataFile, FileFormat
from muster_workers.data.records import ListedRows
from muster_workers.data.text import Empty


def _open(file: DataFile) -> ListedRows:
    rows = []
    for number, article in enumerate(file.json_object["data"], 1):
        try:
            rows += list(_questions(article))
        except (KeyError, TypeError, AttributeError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else "it is not laid out as SQuAD's are"
            raise BadInput(f"Cannot read article {number} of {file.text.name}: {cause}") from None
    if not rows:
        raise Empty(file.text.name)
    return ListedRows([(str(row.get("id", f"question {number}")), row) for number, row in enumerate(rows, 1)])


def _questions(article: dict[str, Any]) -> Iterator[dict[str, Any]]:
    if "question" in article:  # as transformers' examples flatten it
        yield article
        return
    for paragraph in article["paragraphs"]:
        shared = {"title": article.get("title"), "context": paragraph["context"]}
        yield from (shared | question for question in paragraph["qas"])


def _matches(file: DataFile) -> bool:
    found = file.json_object if file.is_asked_for("question") else {}
    return isinstance(found.get("data"), list) and found.keys() <= {"data", "version"}


FORMAT = FileFormat((), matches=_matches, open=_open)
